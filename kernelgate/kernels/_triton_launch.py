"""Launching a Triton kernel again and again, on tensors that differ only in their addresses."""

from collections.abc import Callable
from typing import Any

import torch
import triton


class Launch:
    """A kernel with all its arguments but the leading tensors. Only the first launch has the JIT look them over.

    It specialises on their dtypes and alignments, which must stay the same. The current GPU must be theirs.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int, int], *rest: object, **options: object) -> None:
        self._kernel, self._grid, self._rest, self._options = kernel, grid, rest, options
        self._compiled: Callable[..., None] | None = None

    def run(self, *tensors: Any) -> None:
        if self._compiled is not None:
            self._compiled(*tensors, *self._rest, stream=torch._C._cuda_getCurrentRawStream(tensors[0].get_device()))
        elif isinstance(
            compiled := self._kernel[self._grid](*tensors, *self._rest, **self._options), triton.compiler.CompiledKernel
        ):
            self._compiled = compiled[self._grid]
