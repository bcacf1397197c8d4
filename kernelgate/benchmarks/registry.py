"""What a benchmark of the stack is, and the list of them."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

# Takes one sample, in microseconds, and leaves the device idle.
Sampler = Callable[[], float]
# Given the torch.device, it does the work once and checks the answer. It gives a sampler for each variant.
Setup = Callable[[Any], Mapping[str, Sampler]]

F = TypeVar("F", bound=Setup)


@dataclass(frozen=True)
class Benchmark:
    name: str
    setup: Setup
    case: str
    variants: tuple[str, ...]  # one, or the ordinary way and then the one of interest
    gpus: int  # the fewest that it needs
    slow: bool  # a sample takes seconds, so few are taken
    work: Mapping[str, int]  # the bytes or flops in one sample


_benchmarks: dict[str, Benchmark] = {}


def benchmark(
    name: str,
    *,
    case: str,
    variants: tuple[str, ...],
    gpus: int = 1,
    slow: bool = False,
    work: Mapping[str, int] | None = None,
) -> Callable[[F], F]:
    """A benchmark's module is imported in stacks that lack torch or CUDA, so its setup imports those itself."""

    def register(setup: F) -> F:
        _benchmarks[name] = Benchmark(name, setup, case, variants, gpus, slow, work or {})
        return setup

    return register


@functools.cache
def known() -> dict[str, Benchmark]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _benchmarks
