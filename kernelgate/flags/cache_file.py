"""A file in a cache, with a checksum: a damaged one reads as missing."""

import contextlib
import hashlib
from pathlib import Path

from kernelgate.flags.paths import write_atomically

_DIGEST_BYTES = 32


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == _digest(path, content) else None


def write(path: Path, content: bytes) -> None:
    """A full or read-only disk costs the next call its speed, not this one its answer."""
    with contextlib.suppress(OSError):
        write_atomically(path, _digest(path, content) + content)


def _digest(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()
