"""Whether a path in a worker's pod outlives the pod."""

import posixpath

from mptj_api import names
from mptj_operator.config import Json

_ENDING_WITH_THE_POD = {"emptyDir", "ephemeral"}


def ends_with_pod(pod: Json, path: str) -> bool:
    """Whether the trainer's path lies on no volume, or on one that is deleted with the pod."""
    try:
        spec = pod["spec"]
        trainer = next(each for each in spec["containers"] if each["name"] == names.CONTAINER)
        absolute = posixpath.normpath(posixpath.join(trainer.get("workingDir", "/"), path))
        mounts = {posixpath.normpath(m["mountPath"]): m["name"] for m in trainer["volumeMounts"]}
        around = [mount for mount in mounts if f"{absolute}/".startswith(f"{mount}/")]
        if not around:
            return True
        volume = next(each for each in spec["volumes"] if each["name"] == mounts[max(around)])
        # A volume that names no source is an emptyDir.
        return not volume.keys() - {"name", *_ENDING_WITH_THE_POD}
    except (AttributeError, KeyError, StopIteration, TypeError):
        return False  # The API server refuses such a podTemplate, and says why.
