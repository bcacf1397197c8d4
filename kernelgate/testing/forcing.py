"""Forcing a variant for one test, and seeing whether it really ran."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from kernelgate.flags import lookup
from kernelgate.flags.ops import Op, Variant
from kernelgate.flags.overrides import BASELINE
from kernelgate.flags.packages import Installed


class Forced:
    def __init__(self, name: str) -> None:
        self.name, self.ran, self.declined = name, False, False

    def watched(self, variant: Variant) -> Variant:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.ran = True
            return variant.call(*args, **kwargs)

        def accepts(*args: Any, **kwargs: Any) -> bool:
            if variant.accepts is None or variant.accepts(*args, **kwargs):
                return True
            self.declined = True
            return False

        return variant._replace(call=call, accepts=accepts)


@contextlib.contextmanager
def force(op: Op[..., Any], name: str) -> Iterator[Forced]:
    """An override alone proves nothing: a call that the variant doesn't accept gets the baseline, with no word."""
    forced = Forced(name)
    with contextlib.ExitStack() as held:
        if name != BASELINE:
            held.callback(op.variants.__setitem__, name, op.variants[name])
            op.variants[name] = forced.watched(op.variants[name])
        held.enter_context(lookup.override({op.name: name}))
        _forget_graphs()
        held.callback(_forget_graphs)
        yield forced


def missing_packages(op: Op[..., Any], name: str) -> list[str]:
    if not (packages := (*op.spec.packages, *op.variants[name].packages)):
        return []
    installed = Installed()
    return [package for package in packages if installed.version(package) is None]


def _forget_graphs() -> None:
    """A compiled graph keeps the choice that it was built with, which may be another test's."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()
