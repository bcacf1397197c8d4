"""What really loaded in this process. Metadata can say one version while the loader finds another."""

import ctypes
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any


def versions(torch: Any, *, on_gpu: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Each library's own word on its version, and why the others couldn't be asked. A stack needn't have them all."""
    readers: dict[str, Callable[[], object]] = {"torch": lambda: torch.__version__, "triton": _triton}
    if on_gpu:
        readers |= {
            "sms": lambda: torch.cuda.get_device_properties(0).multi_processor_count,
            "ptxas": _ptxas,
            "nvrtc": _nvrtc,
            "headers": _headers,
            "cudart": lambda: _dotted(_integer("libcudart", "cudaRuntimeGetVersion"), 1000, 10)[:-2],
            "cublas": lambda: ".".join(str(_integer("libcublas", "cublasGetProperty", part)) for part in range(3)),
            "cudnn": lambda: _dotted(_library("libcudnn").cudnnGetVersion(), 10000, 100),
            "nccl": lambda: _dotted(_integer("libnccl", "ncclGetVersion"), 10000, 100),
        }
    return _ask(readers)


def toolchain(name: str) -> dict[str, str]:
    """What a compile with no GPU depends on."""
    return _ask({"triton": _triton, "ptxas": _ptxas} if name == "triton" else {"nvrtc": _nvrtc, "headers": _headers})[0]


def mapped() -> set[Path]:
    """The shared libraries in this process."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return set(map(Path, {line.split(maxsplit=5)[-1] for line in lines if ".so" in line}))


def _ask(readers: dict[str, Callable[[], object]]) -> tuple[dict[str, str], dict[str, str]]:
    found, failed = {}, {}
    for name, read in readers.items():
        try:
            found[name] = str(read())
        except Exception as error:
            failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:400]
    return found, failed


def _triton() -> str:
    import triton

    return str(triton.__version__)


def _ptxas() -> str:
    import triton

    output = subprocess.run([triton.knobs.nvidia.ptxas.path, "--version"], capture_output=True, text=True, check=True)
    return str(re.findall(r"V(\d+(?:\.\d+)+)", output.stdout)[0])


def _nvrtc() -> str:
    from kernelgate.cuda import compiler

    return compiler.version()


def _headers() -> str:
    from kernelgate.cuda import headers

    return _dotted(headers.constants("CUDA_VERSION", headers.folder())["CUDA_VERSION"], 1000, 10)[:-2]


def _library(name: str) -> ctypes.CDLL:
    """The copy of a library that this process has already mapped."""
    return ctypes.CDLL(str(min(path for path in mapped() if re.match(rf"{name}(-\w+)?\.so", path.name))))


def _integer(library: str, function: str, *args: int) -> int:
    value = ctypes.c_int()
    if getattr(_library(library), function)(*args, ctypes.byref(value)):
        raise RuntimeError(f"{function} failed")
    return value.value


def _dotted(number: int, major: int, minor: int) -> str:
    return f"{number // major}.{number % major // minor}.{number % minor}"
