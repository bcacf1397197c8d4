"""The stack's own CUDA headers, and what they declare."""

import contextlib
import functools
import re
import sys
from pathlib import Path
from typing import NamedTuple

from kernelgate.cuda import compiler
from kernelgate.status import Unanswerable

# cuda.h wants two C headers, and NVRTC has none.
_C_LIBRARY = {
    "stdlib.h": "",
    "stdint.h": "typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;"
    "typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;"
    "typedef unsigned long uint64_t;",
}


class Part(NamedTuple):
    """The headers that one wheel brings."""

    wheel: str
    marker: str  # a header that every release of it has
    places: tuple[str, ...]  # under site-packages/nvidia, for CUDA 13 and for CUDA 12
    library: str  # pathfinder's name for the folder that holds them in a system toolkit
    pattern: str  # what an #include of one of them looks like

    def folder(self) -> Path | None:
        wheels = (Path(entry, "nvidia", place).absolute() for entry in sys.path for place in self.places)
        if found := next((path for path in wheels if (path / self.marker).is_file()), None):
            return found
        system = _system_folder(self.library)
        return system if system and (system / self.marker).is_file() else None

    def missing(self, header: str) -> Unanswerable:
        return Unanswerable(f"{header} isn't installed in this stack (the {self.wheel} package has it)")


_RUNTIME = Part(
    "nvidia-cuda-runtime",
    "cuda.h",
    ("cu13/include", "cuda_runtime/include"),
    "cudart",
    r"(cuda\w*|mma|cuComplex|math_constants|\w+_types|cooperative_groups(/.+)?)\.h",
)
_PARTS = (
    _RUNTIME,
    Part("nvidia-cuda-crt", "crt/host_defines.h", ("cu13/include", "cuda_nvcc/include"), "cudart", r"crt/.+"),
    Part(
        "nvidia-cuda-cccl",
        "cuda/atomic",
        ("cu13/include/cccl", "cuda_cccl/include"),
        "cccl",
        r"(cuda|nv|cub|thrust)/.+",
    ),
)


def folder() -> Path:
    """Where cuda.h is."""
    if (found := _RUNTIME.folder()) is None:
        raise _RUNTIME.missing("cuda.h")
    return found


def folders() -> list[Path]:
    """The include folders of the runtime's, crt's and cccl's headers, as far as the stack has them."""
    return list(dict.fromkeys(found for part in _PARTS if (found := part.folder())))


def blame_missing_wheel(error: compiler.CompileError) -> None:
    """Raise `Unanswerable` if a compile failed only because a wheel of headers isn't installed."""
    if wanted := re.search(r'(?:cannot|could not) open source file "([^"]+)"', error.log):
        for part in _PARTS:
            if re.fullmatch(part.pattern, wanted[1]) and part.folder() is None:
                raise part.missing(wanted[1]) from error


@functools.cache
def constants(prefix: str, include: Path) -> dict[str, int]:
    """The integer constants in cuda.h that start with `prefix`, with their values.

    The text only suggests names. The compiler decides, since some are only in a comment or a dead #if.
    """
    words = set(re.findall(rf"\b{re.escape(prefix)}\w*", (include / "cuda.h").read_text(errors="replace")))
    _ptx("", include)  # a header that doesn't compile at all mustn't look like one that declares nothing
    found = {}
    for word in sorted(words):
        try:
            ptx = _ptx(f"__device__ long long value = (long long)({word}) * 2 + 1;", include)
        except compiler.CompileError:
            continue
        # Made odd because PTX leaves out an initial value of zero.
        if value := re.search(r"\bvalue = (-?\d+);", ptx):
            found[word] = int(value[1]) // 2
    return found


def declares(name: str, include: Path) -> bool:
    """Whether cuda.h has a macro, function, type or enumerator of this name."""
    _ptx("", include)
    try:
        _ptx(f"#ifndef {name}\nnamespace look {{ using ::{name}; }}\n#endif", include)
    except compiler.CompileError:
        return False
    return True


def _ptx(code: str, include: Path) -> str:
    source = f"#include <cuda.h>\n{code}"
    return compiler.build(source, "sm_80", include=[include], headers=_C_LIBRARY).ptx


@functools.cache
def _system_folder(library: str) -> Path | None:
    # pathfinder is optional, and its older releases lack the function or don't know the name.
    with contextlib.suppress(ImportError, AttributeError, RuntimeError):
        from cuda import pathfinder

        if found := pathfinder.find_nvidia_header_directory(library):
            return Path(found)
    return None
