"""What a script finds around it, besides all that torchrun gives."""

from pathlib import Path

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment


def local_path(uri: str) -> str:
    """Where a claim is mounted. Any other URI as it is."""
    claim = uris.split_claim(uri)
    return str(Path(uris.mount_path(claim[0]), claim[1])) if claim else uri


def prepare(assignment: Assignment, round_number: int) -> dict[str, str]:
    """Make the output folder, and return the script's variables."""
    spec, gpu = assignment.any_spec(), assignment.gpu
    if not uris.scheme(output := local_path(spec.output.uri)):
        output = str(Path(output).absolute())
        try:
            Path(output).mkdir(parents=True, exist_ok=True)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise BadInputError(
                f"The folder {output} can't be made: {error.strerror}. Mend output.uri, or let the "
                "pod's user write there."
            ) from error
    return {
        "MPTJ_OUTPUT": output,
        "MPTJ_PRECISION": spec.precision.mode_on(has_fp8=gpu is None or gpu.fp8) or "",
        "MPTJ_ROUND": str(round_number),
    }
