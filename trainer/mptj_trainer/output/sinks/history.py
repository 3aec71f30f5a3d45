"""`history.jsonl`: a line for each logged step, with no repeats or gaps after a resume."""

import json
import os
import threading
from typing import IO

from mptj_api.protocol import Progress
from mptj_trainer.stores.folders import Folder

FILE = "history.jsonl"
VERSION = 1
UPLOAD_SECONDS = 30
"""An object can't be appended to, so the whole history is put this often, and at checkpoints."""


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (KeyError, TypeError, ValueError):
        return None  # Torn by a crash.


class History:
    """The lead's. Safe to use from the thread that commits checkpoints."""

    def __init__(self, output: Folder, resumed_step: int) -> None:
        """Drop the lines of the steps that will be done again."""
        self._output = output
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        found = output.read(FILE).splitlines(keepends=True) if output.exists(FILE) else []
        kept = [line for line in found if 0 < (_step_of(line) or 0) <= resumed_step]
        self.last_step = _step_of(kept[-1]) if kept else 0
        evaluated = next((line for line in reversed(kept) if b'"eval_loss"' in line), b"{}")
        self.eval_loss_found: float | None = json.loads(evaluated).get("eval_loss")
        self._text = bytearray(b"".join(kept))
        # On a disk this makes a new file: a lost round that still has the old one open harms none.
        output.write(FILE, bytes(self._text))
        self._file: IO[bytes] | None = None
        if output.local_path:
            self._file = (output.local_path / FILE).open("ab")

    @property
    def appends(self) -> bool:
        """Whether lines can be read as soon as they are added."""
        return self._file is not None

    def add(self, progress: Progress, *, evaluated: bool, world_size: int, precision: str) -> None:
        """Numbers that are not finite are null."""
        fields = {
            "step": progress.step,
            "loss": progress.loss,
            **({"eval_loss": progress.eval_loss} if evaluated else {}),
            "grad_norm": progress.grad_norm,
            "learning_rate": progress.learning_rate,
            "loss_scale": progress.loss_scale,
            "skipped_steps": progress.skips.model_dump(by_alias=False),
            "grad_underflow_ratio": progress.grad_underflow_ratio,
            "tokens": progress.tokens,
            "tokens_per_second": progress.tokens_per_second,
            "mfu": progress.mfu,
            "world_size": world_size,
            "precision": precision,
            "version": VERSION,
        }
        line = json.dumps(fields).encode() + b"\n"
        with self._lock:
            self.last_step = progress.step
            if self._file:
                self._file.write(line)
                self._file.flush()
            else:
                self._text += line

    def flush(self) -> None:
        """Make every line so far durable. Check the fence first."""
        if self._file:
            os.fsync(self._file.fileno())
            return
        with self._flushing:
            with self._lock:
                text = bytes(self._text)
            self._output.write(FILE, text)
