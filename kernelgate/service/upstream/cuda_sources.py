"""The watchlist's sources as they are for the CUDA that is installed.

NVIDIA's wheels have a name for each major release, and PyTorch has an index for each minor one. What is installed is
noted in the state folder, so that reading the sources starts no process.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from kernelgate.flags import paths
from kernelgate.service.config.watchlist import Loaded, Source, Watchlist

_BUILD_FOLDER = re.compile(r"(?<=[^/]/)cu\d{2,}(?=/|$)")


class Cuda(BaseModel):
    build: str | None = None  # as PyTorch names it: cu132
    wheels: dict[str, str] = {}  # NVIDIA's, with their versions
    ended: str | None = None  # the build, if its nightlies have stopped


def bear_on(watchlist: Watchlist) -> bool:
    """Whether any of its sources depends on the installed CUDA."""
    return any(source.follow_cuda or _is_nvidias(source) for source in watchlist.sources.values())


def family(package: str) -> str:
    """A package's name without its CUDA release."""
    return re.sub(r"-cu\d+$", "", package)


def note(loaded: Loaded, home: Path, cuda: Cuda) -> None:
    if cuda != noted(loaded, home):
        paths.write_atomically(_path(loaded, home), cuda.model_dump_json().encode())


def followed(loaded: Loaded, home: Path) -> Loaded:
    """Each `follow_cuda` index becomes the installed CUDA's, and NVIDIA's wheels are watched by their installed names.

    Those come beside the watchlist's own, which go on showing what the newest CUDA adds. So, untried, does the index
    as it was written, once the installed CUDA's nightlies have stopped.
    """
    if not bear_on(watchlist := loaded.watchlist):
        return loaded
    cuda, sources = noted(loaded, home), dict(watchlist.sources)
    for name, source in watchlist.sources.items():
        if source.follow_cuda and cuda.build and (folders := _BUILD_FOLDER.findall(source.url or "")):
            sources[name] = source.model_copy(update={"url": _BUILD_FOLDER.sub(cuda.build, source.url or "")})
            written = folders[-1]
            if cuda.ended == cuda.build and int(written[2:]) > int(cuda.build[2:]):
                sources.setdefault(f"{name}-{written}", source.model_copy(update={"follow_cuda": False, "try_": False}))
        for other, beside in _under_installed_names(watchlist, name, cuda):
            sources.setdefault(other, beside)
    return loaded._replace(watchlist=watchlist.model_copy(update={"sources": sources}))


def _under_installed_names(watchlist: Watchlist, name: str, cuda: Cuda) -> Iterator[tuple[str, Source]]:
    if not _is_nvidias(source := watchlist.sources[name]):
        return
    for package, version in cuda.wheels.items():
        if family(package) == family(watchlist.package_of(name)) and not watchlist.sources_of(package, "index"):
            suffix = package.removeprefix(family(package)) or f"-cu{(cuda.build or '')[2:-1]}"
            since = re.match(r"\d+(\.\d+)?", version)
            yield name + suffix, source.model_copy(update={"package": package, "since": since and since[0]})


def _is_nvidias(source: Source) -> bool:
    return source.kind == "index" and (source.package or "").lower().startswith("nvidia")


def noted(loaded: Loaded, home: Path) -> Cuda:
    with contextlib.suppress(OSError, ValueError):
        return Cuda.model_validate_json(_path(loaded, home).read_bytes())
    return Cuda()


def _path(loaded: Loaded, home: Path) -> Path:
    """Projects that share a state folder may each have their own stack."""
    return home / "cache" / "cuda" / f"{hashlib.sha256(os.fsencode(loaded.path)).hexdigest()[:16]}.json"
