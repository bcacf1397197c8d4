"""TMA descriptors, to pass to a kernel by value. Shapes are in torch's order, outermost first."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from kernelgate.cuda.kernel import DriverError

_BYTES = 128
_UINT16 = 1  # CU_TENSOR_MAP_DATA_TYPE_UINT16


def tiled_16bit(tensor: torch.Tensor, swizzle: int = 0, *, promotion: int = 0, tile: Sequence[int] = ()) -> Any:
    """For a tensor of 16-bit elements. By default its one tile is the whole tensor."""
    return tiled(tensor, _UINT16, tensor.shape, tile or tensor.shape, swizzle, promotion)


def tiled(
    tensor: torch.Tensor, dtype: int, shape: Sequence[int], tile: Sequence[int], swizzle: int = 0, promotion: int = 0
) -> Any:
    """`shape` and `tile` count elements of `dtype`, which for a packed type aren't the tensor's own.

    It calls the driver itself because cuda-bindings takes only the enumerators that it was built with.
    """
    strides = [stride * tensor.element_size() for stride in tensor.stride()[:-1]]
    return encode(tensor.data_ptr(), dtype, shape, strides, tile, swizzle, promotion)


def encode(
    address: int,
    dtype: int,
    shape: Sequence[int],
    strides: Sequence[int],
    tile: Sequence[int],
    swizzle: int,
    promotion: int,
) -> Any:
    """`strides` are in bytes, and leave out the last dimension's. The thread must have a current context."""
    rank = len(shape)
    space = ctypes.create_string_buffer(2 * _BYTES)
    descriptor = (ctypes.c_char * _BYTES).from_buffer(space, -ctypes.addressof(space) % _BYTES)
    code = _driver().cuTensorMapEncodeTiled(
        descriptor,
        dtype,
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*reversed(shape)),
        (ctypes.c_uint64 * rank)(*reversed(strides)),
        (ctypes.c_uint32 * rank)(*reversed(tile)),
        (ctypes.c_uint32 * rank)(*[1] * rank),  # element strides
        0,  # no interleaving
        swizzle,
        promotion,
        0,  # zeros out of bounds
    )
    if code:
        raise DriverError("cuTensorMapEncodeTiled", code)
    return descriptor


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
