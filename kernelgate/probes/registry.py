"""Finding the probe for a feature's name."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TypeVar

from kernelgate.status import Status

Toolchain = Literal["nvrtc", "triton"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Probe:
    pattern: str
    function: Callable[..., Outcome]
    members: Callable[[], Iterable[str]] | None = None
    packages: tuple[str, ...] = ()
    toolchain: Toolchain | None = None  # for a probe that only compiles

    def run(self, name: str, *args: str) -> Outcome:
        prefix, star, _ = self.pattern.partition("*")
        return self.function(name.removeprefix(prefix), *args) if star else self.function(*args)


F = TypeVar("F", bound=Callable[..., Outcome])
_probes: list[Probe] = []


def probe(
    pattern: str, *, members: Callable[[], Iterable[str]] | None = None, packages: Iterable[str] = ()
) -> Callable[[F], F]:
    """Register the probe of a feature. For a pattern that ends in `*`, it is given the rest of the name.

    `members` lists the endings that the stack has. `packages` names distributions that the answer depends on.
    A family's module is imported in stacks that lack torch, Triton or CUDA, so its probes import those themselves.
    """

    def register(function: F) -> F:
        _probes.append(Probe(pattern, function, members, tuple(packages)))
        return function

    return register


def compiles(pattern: str, toolchain: Toolchain) -> Callable[[F], F]:
    """Register the form of a probe that needs no GPU and no torch. Its last argument is a target such as `sm_100a`."""

    def register(function: F) -> F:
        _probes.append(Probe(pattern, function, toolchain=toolchain))
        return function

    return register


def find(name: str, *, compile_only: bool = False) -> Probe | None:
    kind = (probe for probe in _loaded() if bool(probe.toolchain) == compile_only)
    return next((probe for probe in kind if fnmatchcase(name, probe.pattern)), None)


def expand(pattern: str) -> list[str]:
    """The names of the built-in features that match a pattern on this stack."""
    names = []
    for probe in _loaded():
        prefix, star, _ = probe.pattern.partition("*")
        if not star:
            names.append(prefix)
        elif probe.members and (prefix.startswith(fixed := pattern.partition("*")[0]) or fixed.startswith(prefix)):
            names += [prefix + ending for ending in probe.members()]
    return [name for name in dict.fromkeys(names) if fnmatchcase(name, pattern)]


@functools.cache
def _loaded() -> list[Probe]:
    """A module whose name ends in `_kernels` holds what a probe launches, and may import Triton or torch."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not module.name.endswith("_kernels"):
            importlib.import_module(f"{__package__}.{module.name}")
    return _probes
