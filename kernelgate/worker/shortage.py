"""Errors that come of what the machine lacks just now, and say nothing about the code under test."""

_SIGNS = {
    "memory": ("out of memory", "OUT_OF_MEMORY", "can't allocate memory", "ALLOC_FAILED"),
    "disk space": ("No space left on device", "Disk quota exceeded"),
}


def behind(error: BaseException) -> str | None:
    """What ran out, if anything did."""
    if isinstance(error, MemoryError):
        return "memory"
    return next((what for what, signs in _SIGNS.items() if any(sign in str(error) for sign in signs)), None)
