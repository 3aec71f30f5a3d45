"""Making text from users' files safe to print."""

_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
}


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that no terminal obeys them."""
    return text.translate(_CONTROLS)
