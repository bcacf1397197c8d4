"""NVRTC. It needs no GPU, driver or torch."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from kernelgate.flags import cache_file, paths

_OWN_HEADER = re.compile(r'^#include "([\w./]+\.cuh)"$', re.MULTILINE)


class CompileError(RuntimeError):
    def __init__(self, arch: str, log: str) -> None:
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        cause = next((line for line in lines if "error" in line.lower()), lines[0] if lines else "no message")
        super().__init__(f"NVRTC can't compile for {arch}: {cause}")
        self.log = log


class Binary(NamedTuple):
    cubin: bytes
    ptx: str


@functools.cache
def version() -> str:
    """The version that the loaded library reports, which may not be the installed wheel's."""
    return "{}.{}".format(*_call(nvrtc.nvrtcVersion))


@functools.cache
def arch_for(major: int, minor: int) -> str:
    """The target with a GPU's whole instruction set: `sm_90a` where NVRTC has such a form, otherwise `sm_80`."""
    plain = f"sm_{major}{minor}"
    try:
        build("", f"{plain}a")
    except CompileError:
        return plain
    return f"{plain}a"


def build(
    source: str,
    arch: str,
    defines: Mapping[str, object] | None = None,
    include: Sequence[Path] = (),
    headers: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
) -> Binary:
    """Compile to machine code. PTX alone would prove little: NVRTC passes invented instructions through to it."""
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--device-as-default-execution-space", *flags]
    options += [f"-D{name}={value}" for name, value in (defines or {}).items()]
    options += [f"-I{folder}" for folder in include]
    names, texts = [name.encode() for name in headers or {}], [text.encode() for text in (headers or {}).values()]
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
            raise CompileError(arch, log)
        return Binary(
            _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def read(path: Path) -> str:
    """A source file, with each `#include "relative/path.cuh"` replaced by that file, the first time it is named."""
    seen = set()

    def text(file: Path) -> str:
        if (name := os.path.normpath(file)) in seen:
            return ""
        seen.add(name)
        return _OWN_HEADER.sub(lambda line: text(file.parent / line[1]), Path(name).read_text(encoding="utf-8"))

    return text(path)


def cached_cubin(source: str, arch: str, defines: Mapping[str, object], include: Sequence[Path] = ()) -> bytes:
    """Machine code, kept in the state folder where that can be written."""
    toolchain = version(), library(), *map(_contents, include)
    key = hashlib.sha256(repr((source, arch, sorted(defines.items()), *toolchain)).encode()).hexdigest()
    try:
        path = paths.home() / "cache" / "cubins" / key
    except (OSError, RuntimeError):  # a user with no home folder
        return build(source, arch, defines, include).cubin
    if (cubin := cache_file.read(path)) is None:  # or damaged: the driver trusts the sizes inside a cubin
        cache_file.write(path, cubin := build(source, arch, defines, include).cubin)
    return cubin


@functools.cache
def library() -> str:
    """The loaded NVRTC's file name and size, which tell apart the patch releases that `version` doesn't."""
    version()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            path = Path(line.split(maxsplit=5)[-1])
            if path.name.startswith("libnvrtc.so"):
                return f"{path.name}:{path.stat().st_size}"
    return ""


@functools.cache
def _contents(folder: Path) -> str:
    """Tells one release's headers from another's in the same place, without reading thousands of files."""
    files = sorted((file, file.stat()) for file in folder.rglob("*") if file.is_file())
    return hashlib.sha256(repr([(file, stat.st_size, stat.st_mtime_ns) for file, stat in files]).encode()).hexdigest()


def _call(function: Any, *args: Any) -> list[Any]:
    result, *values = function(*args)
    if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} gave {result.name}")
    return list(values)


def _fetch(program: Any, size_of: Any, get: Any) -> bytes:
    buffer = bytearray(_call(size_of, program)[0])
    _call(get, program, buffer)
    return bytes(buffer)


def _text(raw: bytes) -> str:
    return raw.rstrip(b"\0").decode(errors="replace")
