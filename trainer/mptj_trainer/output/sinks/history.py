"""`history.jsonl`: a line for each logged step, with no repeats or gaps after a resume."""

import json
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

from mptj_api.protocol.figures import Progress, Widths
from mptj_trainer.output.sinks import history_files
from mptj_trainer.output.sinks.history_files import FILE, BucketTail, CutLines, DiskTail
from mptj_trainer.stores.folders import Folder

VERSION = 1
UPLOAD_SECONDS = 30
"""Lines are made durable this often, and at checkpoints."""
_APPEND_SECONDS = 1
"""How long training waits for a disk to take a line."""


class History:
    """The lead's. A thread of its own writes, so storage that is away holds up no step."""

    def __init__(
        self, output: Folder, resumed_step: int, carried: str = "", cut: CutLines | None = None
    ) -> None:
        """Drop the lines of the steps that will be done again."""
        self._output = output
        self.found = history_files.join(output, resumed_step, carried, cut)
        self.last_step = self.found.last_step
        on_disk = output.local_path
        self._tail = DiskTail(output, on_disk / FILE) if on_disk else BucketTail(output)
        self._lines: list[bytes] = []
        self._undurable: list[bytes] = []
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="history")
        self._writing: Future[None] | None = None
        self._durable_at = time.monotonic()

    def undurable(self) -> str:
        """The lines that a crash could lose, for a snapshot to carry."""
        with self._lock:
            return b"".join(self._undurable).decode()

    def add(
        self,
        progress: Progress,
        *,
        evaluated: bool,
        layout: Widths,
        precision: str,
        named_losses: Mapping[str, float | None] | None = None,
    ) -> None:
        """Numbers that are not finite are null."""
        loads = progress.layers.expert_loads if progress.layers else {}
        worst = [{"expert_load": load, "expert_load_layer": name} for name, load in loads.items()]
        fields = {
            "step": progress.step,
            "epoch": progress.epoch,
            "time": round(time.time(), 3),
            "loss": progress.loss,
            **({"eval_loss": progress.eval_loss} if evaluated else {}),
            **({"eval_losses": named_losses} if named_losses else {}),
            "grad_norm": progress.grad_norm,
            "learning_rate": progress.learning_rate,
            "loss_scale": progress.loss_scale,
            "skipped_steps": progress.skips.model_dump(by_alias=False),
            "grad_underflow_ratio": progress.grad_underflow_ratio,
            **(worst[0] if worst else {}),
            "tokens": progress.tokens,
            "tokens_per_second": progress.tokens_per_second,
            "mfu": progress.mfu,
            "world_size": layout.data * layout.context,
            "layout": layout.to_dict(),
            "precision": precision,
            "version": VERSION,
        }
        with self._lock:
            self.last_step = progress.step
            self._lines.append(json.dumps(fields).encode() + b"\n")
            self._undurable.append(self._lines[-1])
        if self._writing and not self._writing.done():
            return
        # A failure is not raised here: the next checkpoint's flush repeats the write.
        due = time.monotonic() - self._durable_at >= UPLOAD_SECONDS
        due |= progress.best_step == progress.step  # Its checkpoint may be ahead of this line.
        self._writing = self._writer.submit(self._store, durably=due)
        if isinstance(self._tail, DiskTail) and not due:
            wait([self._writing], _APPEND_SECONDS)

    def flush(self) -> None:
        """Make every line so far durable. Any thread may call this."""
        self._writer.submit(self._store, durably=True).result()

    def close(self) -> None:
        """Leave the whole history in one file."""
        self.flush()
        if isinstance(self._tail, BucketTail) and self._tail.has_parts:
            history_files.join(self._output, self.last_step)

    def _store(self, *, durably: bool) -> None:
        with self._lock:
            lines, self._lines, so_far = self._lines, [], len(self._undurable)
        if durably:
            self._durable_at = time.monotonic()
        self._tail.store(b"".join(lines), durably=durably)
        if durably:
            with self._lock:
                del self._undurable[:so_far]
