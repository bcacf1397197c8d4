"""Which tensors the kernels of `copy` and `transpose` take. torch.compile traces all of this."""

import torch

from kernelgate.kernels._launch import VECTOR_BYTES, holds_gpu_floats

SIDE_BYTES = 256  # of a square tile: memory is slower for shorter pieces of a row
FITTED_WARP_BYTES = 1024  # so that a full SM has 64 KiB in flight
THIN = 64  # with a side shorter than this, a square tile is mostly empty


def is_movable(x: torch.Tensor) -> bool:
    return holds_gpu_floats(x) and x.numel() > 0


def seems_aligned(x: torch.Tensor) -> bool:
    """A traced tensor has no address, so the launchers ask again."""
    return torch.compiler.is_dynamo_compiling() or x.data_ptr() % VECTOR_BYTES == 0


def are_matrices(x: torch.Tensor) -> bool:
    """With a side of one, a transpose is a copy, and torch knows it."""
    return is_movable(x) and x.ndim >= 2 and x.shape[-2] > 1 and x.shape[-1] > 1 and x.is_contiguous()


def is_thin(x: torch.Tensor) -> bool:
    return x.shape[-2] < THIN or x.shape[-1] < THIN


def is_even(x: torch.Tensor) -> bool:
    """Whether every row of the input and of the output starts on a vector."""
    per_vector = VECTOR_BYTES // x.dtype.itemsize
    return x.shape[-2] % per_vector == 0 and x.shape[-1] % per_vector == 0 and seems_aligned(x)


def suits_tma(x: torch.Tensor) -> bool:
    """Last tiles overlap their neighbours, which must waste little. Coordinates have 31 bits."""
    side = SIDE_BYTES // x.dtype.itemsize
    rows, cols = x.shape[-2], x.shape[-1]
    fills = (rows >= 4 * side or rows % side == 0) and (cols >= 4 * side or cols % side == 0)
    return fills and x.numel() < 2**31 * side and is_even(x)


def suits_fitted(x: torch.Tensor) -> bool:
    """There must be work for a whole warp, and offsets within a matrix have 32 bits."""
    return is_thin(x) and x.numel() * x.dtype.itemsize >= FITTED_WARP_BYTES and x.shape[-2] * x.shape[-1] < 2**32
