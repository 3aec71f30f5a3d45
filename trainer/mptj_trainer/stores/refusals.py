"""Storage's refusals that no retry will mend, as errors for the user. Other errors pass through."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_trainer.stores.folders import Folder

_NOT_A_PLACE_TO_WRITE = (errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def _is_denied(error: Exception) -> bool:
    # By name, so that files on a disk never pay for importing botocore.
    return isinstance(error, PermissionError) or type(error).__name__ == "NoCredentialsError"


@contextmanager
def reading(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_denied(error):
            raise
        cure = "Check its permissions, and the credentials in env or envFrom."
        raise BadInputError(uris.redact(f"{uri}: can't be read ({error}). {cure}")) from None


@contextmanager
def writing(output: Folder) -> Iterator[None]:
    """Around the first use of a folder."""
    try:
        yield
    except Exception as error:
        misplaced = getattr(error, "errno", None) in _NOT_A_PLACE_TO_WRITE
        if not (_is_denied(error) or misplaced or isinstance(error, FileNotFoundError)):
            raise
        raise BadInputError(
            f"Can't write to {output.uri}: {error}. Check that the bucket or volume exists, and "
            "that the workers' credentials or user may write there."
        ) from error
