"""Streaming a file to S3 over several connections. An s3fs file sends one part at a time."""

import io
import math
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

PART_BYTES = 32 * 2**20
PARTS_IN_FLIGHT = 8
_PLANNED_PARTS = 9_900
"""S3 takes 10,000. The rest is for a file that is a little larger than was said."""


def part_bytes(file_bytes: int) -> int:
    """The size of every part but the last: some stores take no others."""
    return max(PART_BYTES, math.ceil(file_bytes / _PLANNED_PARTS))


class S3Upload(io.RawIOBase):
    """An object that appears at `commit`. A write waits while too many parts are in flight."""

    def __init__(self, filesystem: Any, path: str, about_bytes: int) -> None:
        self._filesystem = filesystem
        self._bucket, self._key, _ = filesystem.split_path(path)
        self._part_bytes = part_bytes(about_bytes)
        self._buffer = io.BytesIO()
        self._upload_id: str | None = None
        self._parts: list[Future[dict[str, Any]]] = []
        self._in_flight: set[Future[dict[str, Any]]] = set()
        self._senders = ThreadPoolExecutor(PARTS_IN_FLIGHT, thread_name_prefix="upload")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        while rest:
            if self._buffer.tell() == self._part_bytes:
                self._send_buffer()
            taken = self._buffer.write(rest[: self._part_bytes - self._buffer.tell()])
            rest = rest[taken:]
        return len(whole)

    def commit(self) -> None:
        if self._upload_id is None:
            self._call("put_object", Body=self._buffer.getvalue())
            return
        self._send_buffer()
        self._senders.shutdown()
        parts = {"Parts": [part.result() for part in self._parts]}
        self._call("complete_multipart_upload", UploadId=self._upload_id, MultipartUpload=parts)

    def discard(self) -> None:
        self._senders.shutdown()  # A part that lands after the abort may be kept, and charged for.
        if self._upload_id is not None:
            self._call("abort_multipart_upload", UploadId=self._upload_id)

    def _send_buffer(self) -> None:
        if self._upload_id is None:
            self._upload_id = self._call("create_multipart_upload")["UploadId"]
        patience = None if len(self._in_flight) == PARTS_IN_FLIGHT else 0
        sent, self._in_flight = wait(self._in_flight, patience, FIRST_COMPLETED)
        for part in sent:
            part.result()  # Send no more after a failure.
        # As bytes: s3fs tries again with the same body, and a file would be at its end by then.
        body, self._buffer = self._buffer.getvalue(), io.BytesIO()
        self._parts.append(self._senders.submit(self._send, len(self._parts) + 1, body))
        self._in_flight.add(self._parts[-1])

    def _send(self, number: int, body: bytes) -> dict[str, Any]:
        reply = self._call("upload_part", UploadId=self._upload_id, PartNumber=number, Body=body)
        receipt = {name: reply[name] for name in ("ETag", "ChecksumSHA256") if name in reply}
        return {"PartNumber": number, **receipt}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._filesystem.call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)
