"""Which tensors the kernels of `copy` and `transpose` take. torch.compile traces all of this."""

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
VECTOR_BYTES = 16
SIDE_BYTES = 256  # of a square tile: memory is slower for shorter pieces of a row
FITTED_WARP_BYTES = 1024  # so that a full SM has 64 KiB in flight
THIN = 64  # with a side shorter than this, a square tile is mostly empty


def is_plain(x: object) -> bool:
    """An ordinary tensor on a GPU, outside the modes in which only torch knows what to do."""
    return (
        isinstance(x, torch.Tensor)
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.is_cuda
        and x.dtype in DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel() > 0
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def seems_aligned(x: torch.Tensor) -> bool:
    """A traced tensor has no address, so the launchers ask again."""
    return torch.compiler.is_dynamo_compiling() or x.data_ptr() % VECTOR_BYTES == 0


def are_matrices(x: torch.Tensor) -> bool:
    """With a side of one, a transpose is a copy, and torch knows it."""
    return is_plain(x) and x.ndim >= 2 and x.shape[-2] > 1 and x.shape[-1] > 1 and x.is_contiguous()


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
