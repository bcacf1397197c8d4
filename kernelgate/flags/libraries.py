"""Whether the libraries that a stack loads are the ones that its packages bring."""

import re
from collections.abc import Mapping

_WHEELS = {
    "torch": "torch",
    "triton": "triton",
    "nvrtc": "nvidia-cuda-nvrtc",
    "cudart": "nvidia-cuda-runtime",
    "headers": "nvidia-cuda-runtime",
    "cublas": "nvidia-cublas",
    "cudnn": "nvidia-cudnn",
    "nccl": "nvidia-nccl",
}


def wheels(library: str, packages: Mapping[str, str]) -> list[str]:
    """The versions of those packages that are expected to bring a library."""
    return [version for name, version in packages.items() if re.fullmatch(rf"{_WHEELS[library]}(-cu\d+)?", name)]


def mismatches(packages: Mapping[str, str], loaded: Mapping[str, str]) -> list[str]:
    found = []
    for library, wheel in _WHEELS.items():
        installed = wheels(library, packages)
        if installed and library in loaded and not any(_agree(version, loaded[library]) for version in installed):
            found.append(f"{library} {loaded[library]} is loaded, but {wheel} {' and '.join(installed)} is installed")
    return found


def _agree(installed: str, loaded: str) -> bool:
    """A library often reports fewer parts of its version than its wheel has."""
    parts = (re.findall(r"\d+", version.partition("+")[0]) for version in (installed, loaded))
    return all(int(left) == int(right) for left, right in zip(*parts, strict=False))
