"""An input as the kernels see it, and its results."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelgate.kernels._launch import VECTOR_BYTES, allocator

Launch = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Rows(NamedTuple):
    outer: torch.Size  # the dimensions before the last
    cols: int
    stride: int
    in_vectors: bool  # every row is made of whole, aligned vectors
    dtype: torch.dtype
    device: int

    @property
    def number(self) -> int:
        return self.outer.numel()

    def allocators(self, k: int) -> list[Callable[[], torch.Tensor]]:
        return [allocator(self.device, (*self.outer, k), dtype) for dtype in (self.dtype, torch.int64)]


def as_rows(x: torch.Tensor) -> tuple[torch.Tensor, Rows]:
    """The tensor is copied unless its rows are dense and evenly spaced."""
    outer, cols = x.shape[:-1], x.shape[-1]
    stride = cols
    if not x.is_contiguous():
        x = x.reshape(-1, cols)
        x = x if x.stride(1) == 1 else x.contiguous()
        stride = x.stride(0)
    in_vectors = (x.data_ptr() | (cols | stride) * x.itemsize) % VECTOR_BYTES == 0
    return x, Rows(outer, cols, stride, in_vectors, x.dtype, x.get_device())


def results(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
