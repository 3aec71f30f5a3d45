"""The ways in which a rank can fail, and telling them apart."""

import errno
import faulthandler
import linecache
import re
import signal
import time
import traceback
from collections.abc import Iterator
from typing import Self

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Optimisation
from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_api.recovery.omissions import GRADIENT_CULPRITS
from mptj_trainer.ranks.channel import without_secrets
from mptj_trainer.ranks.cuda_errors import Kind, kind_of
from mptj_trainer.stores.failures import StorageFullError, is_full

HARDWARE_CURE = "Have the machine's hardware checked; for a GPU, with `dcgmi diag`."
_FULL_CURE = "Free or add space, or lower output.keepCheckpoints; earlier checkpoints are intact."
_HOST_MEMORY = re.compile(r"can't allocate memory|std::bad_alloc")
_OUT_OF_MEMORY = re.compile("out of memory", re.IGNORECASE)
_PINNING = re.compile(r'\bpin_memory\b|\b_?pinned|HostRegister|"cpu".*non_blocking', re.DOTALL)
_TRANSPORT = re.compile(r"gloo|NCCL|Dist(Network|Store|Backend)Error|TCPStore", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"by peer|Broken pipe|Connection (refused|was likely closed)|remote process|was aborted"
    r"|timed? ?out|Failed to recv|connectFullMesh",
    re.IGNORECASE,
)
_REASONS = {
    Kind.NODE: Reason.GPU_FAULT,
    Kind.OLD_DRIVER: Reason.GPU_FAULT,
    Kind.START: Reason.GPU_FAULT,
    Kind.DEVICE_MEMORY: Reason.OUT_OF_MEMORY,
    Kind.HOST_MEMORY: Reason.OUT_OF_MEMORY,
}
_PREFACES = {
    Kind.OLD_DRIVER: (
        "The node's NVIDIA driver is too old for the image's CUDA. Upgrade the driver, or use an "
        "image with an older CUDA build of torch. "
    ),
    Kind.NO_KERNEL: "The image has no code for this GPU. Use one with a torch that supports it. ",
    Kind.HOST_MEMORY: "The host ran out of memory. ",
}
# By an error's words, its class and the files that it passed through; the most specific first.
_SIGNS = {
    Optimisation.WARM_FORK: r"in forked subprocess",
    Optimisation.CUDNN_ATTENTION: r"cuDNN|CUDNN_|cudnn_attention",
    Optimisation.FLEX_ATTENTION: r"flex_attention|FlexAttention|_inductor/kernel/flex",
    Optimisation.FP8_ALL_GATHER: r"float8/fsdp_utils|fsdp_(pre|post)_all_gather|WeightWithDynamic",
    Optimisation.FP8_EXPERTS: r"scaled_grouped_mm|model/fp8/(experts|grouped)\.py",
    # Besides the allocator, only Inductor's launcher calls the driver and not the runtime.
    Optimisation.EXPANDABLE_SEGMENTS: (
        r"expandable_segments|(?s:\A(?!.*_inductor/runtime).*CUDA driver error)"
    ),
    Optimisation.COMPILE: r"torch[./]_inductor|torch\._dynamo|_aot_autograd|\btriton[./]",
}


class GpuFaultError(Exception):
    """This worker's GPUs are missing or broken."""


class WrongResultError(Exception):
    """This rank's device computes wrongly."""


class StragglerError(Exception):
    """This worker is much slower than its peers."""


class CutOffError(Exception):
    """The links to some workers are broken. Only the operator can tell at which end."""

    def __init__(self, message: str, places: list[int]) -> None:
        super().__init__(message)
        self.places = places


class PeerAtFaultError(Exception):
    """Another rank has failed, and its error says why the round ends."""


class DivergedError(Exception):
    """The run can't go on in the precision in force."""


class GradientsDivergedError(DivergedError):
    """Only the gradients are not finite, and no loss scale explains that. A kernel may be wrong."""


class CollectiveFailedError(Exception):
    """A collective failed in the background, so nothing computed since can be trusted."""


class ForgedValueError(Exception):
    """The rendezvous store holds what no worker of this round has put there."""

    def __init__(self, key: str) -> None:
        super().__init__(
            f"The rendezvous store's {key} is not as this round's workers wrote it, and was not "
            "used. Something else can reach the lead's ports. Close them to other pods, with a "
            "network plugin that enforces NetworkPolicies."
        )


class RankDiedError(Exception):
    """A rank's process ended before it could raise anything."""

    def __init__(self, message: str, signal_name: str | None = None) -> None:
        super().__init__(message)
        self.signal_name = signal_name

    @classmethod
    def with_exit_code(cls, rank: int, code: int) -> Self:
        if code >= 0:
            return cls(f"Rank {rank} exited with code {code}.")
        name = signal.Signals(-code).name
        return cls(f"Rank {rank} was killed by {name}.", name)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _text(error: BaseException) -> str:
    return str(error) if isinstance(error, RankDiedError) else f"{type(error).__name__}: {error}"


def _was_pinning(error: BaseException) -> bool:
    """Whether the failed call pinned host memory. CUDA has one error code for both memories."""
    calls = [
        linecache.getline(frame.filename, number)
        for frame in traceback.extract_tb(error.__traceback__)[-1:]
        for number in range(frame.lineno or 0, (frame.end_lineno or 0) + 1)
    ]
    return bool(_PINNING.search("".join(calls)))


def _full_storage(error: BaseException) -> StorageFullError | None:
    return next((cause for cause in _chain(error) if isinstance(cause, StorageFullError)), None)


def _kind(error: BaseException) -> Kind | None:
    for cause in _chain(error):
        text = _text(cause)
        refused = isinstance(cause, OSError) and cause.errno == errno.ENOMEM
        if refused or isinstance(cause, MemoryError) or _HOST_MEMORY.search(text):
            return Kind.HOST_MEMORY
        kind = kind_of(text) or (Kind.DEVICE_MEMORY if _OUT_OF_MEMORY.search(text) else None)
        if kind is Kind.DEVICE_MEMORY and "CUDA error" in text and _was_pinning(cause):
            return Kind.HOST_MEMORY
        if kind:
            return kind
    return None


def classify(error: BaseException) -> tuple[Reason, str, bool]:
    """Return an error's reason, its message, and whether it only echoes a peer's failure."""
    for known, reason, echo in (
        (BadInputError, Reason.BAD_INPUT, False),
        (GpuFaultError, Reason.GPU_FAULT, False),
        (WrongResultError, Reason.WRONG_RESULT, False),
        (StragglerError, Reason.STRAGGLER, False),
        (CutOffError, Reason.UNREACHABLE, True),
        (PeerAtFaultError, Reason.CRASHED, True),
        (DivergedError, Reason.DIVERGED, False),
        (CollectiveFailedError, Reason.CRASHED, True),
        (ForgedValueError, Reason.CRASHED, False),
    ):
        if isinstance(error, known):
            return reason, str(error), echo
    if full := _full_storage(error):
        message = f"The disk is full (writing {full.filename}). {_FULL_CURE}"
        return Reason.STORAGE_FULL, message, False
    if any(map(is_full, _chain(error))):
        cure = "Free space there, or give /tmp and HF_HOME a larger disk."
        return Reason.STORAGE_FULL, f"The disk for temporary files is full ({error}). {cure}", False
    kind = _kind(error) or Kind.CALL
    text = _PREFACES.get(kind, "") + _text(error)
    echo = kind is Kind.CALL and bool(_TRANSPORT.search(text) and _PEER_GONE.search(text))
    return _REASONS.get(kind, Reason.CRASHED), text, echo


def _optimisations_behind(error: BaseException, kind: Kind | None) -> list[Optimisation]:
    """Return the optimisations that an error seems to come from, whether in use or not."""
    if kind is Kind.START:
        return [Optimisation.WARM_FORK]
    if kind not in (None, Kind.CALL, Kind.NO_KERNEL, Kind.OLD_DRIVER):
        return []
    signs = []
    for cause in _chain(error):
        signs += [type(cause).__module__, str(cause)]
        signs += [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
    return [name for name, sign in _SIGNS.items() if re.search(sign, "\n".join(signs))]


def ending_for(error: BaseException, round_number: int) -> Ending:
    """Return the ending for an error. The agent keeps only the culprits that were in use."""
    reason, message, echo = classify(error)
    kind = _kind(error)
    unexpected = reason in (Reason.CRASHED, Reason.GPU_FAULT) and not echo
    culprits: list[str] = [*_optimisations_behind(error, kind)] if unexpected else []
    if isinstance(error, GradientsDivergedError):
        culprits = [*GRADIENT_CULPRITS]
    return Ending(
        round=round_number,
        reason=reason,
        message=without_secrets(message),
        time=time.time(),
        echo=echo,
        host_memory=kind is Kind.HOST_MEMORY,
        own_disk=(reason is Reason.STORAGE_FULL and not _full_storage(error)) or None,
        old_driver=(reason is Reason.GPU_FAULT and kind is Kind.OLD_DRIVER) or None,
        signal=error.signal_name if isinstance(error, RankDiedError) else None,
        bad_peer_access=kind is Kind.PEER_ACCESS or None,
        possible_culprits=culprits,
        unreachable=error.places if isinstance(error, CutOffError) else [],
    )


def reset_signals() -> None:
    """Undo the signal handlers that a rank inherits from torchrun."""
    # torchrun's would not interrupt a collective, and a script would inherit what is ignored.
    for caught in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(caught, signal.SIG_DFL)
    # Printing a running thread's stack can crash, and the rank then dies of the wrong signal.
    faulthandler.enable(file=2, all_threads=False)
