"""For your own tests, with the pytest plug-in that installing kernelgate brings."""

from typing import Any

import pytest

from kernelgate.flags.ops import Op

__all__ = ["each_variant"]


def each_variant(op: Op[..., Any], *, device: object = None) -> pytest.MarkDecorator:
    """Run a test once with an op's baseline, and once with each variant forced.

    A variant is skipped unless its features are on at `device`. A test that takes `variant` gets the name.
    """
    if not isinstance(op, Op):
        raise TypeError(f"each_variant takes an op, as in @each_variant(softmax), and not {op!r}")
    # Given by position, an op would be taken for the test that the mark decorates.
    return pytest.mark.kernelgate_each_variant(op=op, device=device)
