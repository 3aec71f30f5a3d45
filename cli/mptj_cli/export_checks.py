"""What `mptj export` refuses before it imports torch, which is slow and may not be installed."""

import shlex
from pathlib import Path

from mptj_api.errors import BadInputError


def refuse_gguf(target: str) -> None:
    """Give the recipe for a GGUF file, rather than write a folder with that file's name."""
    if not target.lower().endswith(".gguf"):
        return
    file = Path(target).name if "://" in target else target  # The converter reads no bucket.
    folder = shlex.quote(f"{file[: -len('.gguf')]}-hf")
    raise BadInputError(
        "`mptj export` writes a transformers folder, not a GGUF file, and has written nothing. "
        f"Run it again with `--to {folder}`, and convert that folder with llama.cpp "
        "(https://github.com/ggml-org/llama.cpp):\n"
        f"  python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {shlex.quote(file)}"
    )
