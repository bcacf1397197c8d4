"""An input as the kernels see it, and its results."""

import torch

from kernelgate.kernels._launch import VECTOR_BYTES


def as_rows(x: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    """The tensor, copied unless its rows are dense and evenly spaced; and their count, width and stride."""
    cols = x.shape[-1]
    if x.is_contiguous():
        return x, x.numel() // cols, cols, cols
    x = x.reshape(-1, cols)
    if x.stride(1) != 1:
        x = x.contiguous()
    return x, len(x), cols, x.stride(0)


def is_aligned(x: torch.Tensor, cols: int, stride: int) -> bool:
    """Whether every row is made of whole vectors."""
    return (x.data_ptr() | (cols | stride) * x.itemsize) % VECTOR_BYTES == 0


def results(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
