"""Each kernel's tile, grid and arguments for a shape. Nothing here needs a GPU."""

import math
import struct
from typing import NamedTuple

from kernelgate.kernels._launch import VECTOR_BYTES
from kernelgate.kernels._transpose.shapes import FITTED_WARP_BYTES, SIDE_BYTES

_THREADS = 256
_SCALAR_SIDE = 64  # 16 loads in flight for each thread
_STAGES, _RUN = 3, 4  # short runs, since blocks that live long drift apart and scatter their accesses
_SECTOR_BYTES = 32
_SHIFTED_COLS = 128  # enough that a vector more in each row is little
_FITTED_WARPS, _MOST_WARPS = 8, 32

_SHAPE, _FIT = struct.Struct("3q2I"), struct.Struct("8I")  # as in tile.cuh and fitted.cu


class Plan(NamedTuple):
    kernel: str
    defines: dict[str, int]
    blocks: int
    threads: int
    shared: int
    arguments: tuple[bytes, ...]  # those after the input and the output


def plan(variant: str, batch: int, rows: int, cols: int, itemsize: int) -> Plan:
    if variant == "fitted":
        return _fitted(batch, rows, cols, itemsize)
    height = width = SIDE_BYTES // itemsize
    vector, overhang, run, shared = VECTOR_BYTES // itemsize, 0, 1, 0
    if variant == "scalar":
        height = width = _SCALAR_SIDE
        kernel, defines = "tiled", {"ACCESS": 1, "SWIZZLED": 0}
    elif variant in ("padded", "swizzled"):
        kernel, defines = "tiled", {"ACCESS": vector, "SWIZZLED": int(variant == "swizzled")}
    elif variant == "cp_async":
        run, shared = _RUN, _STAGES * height * width * itemsize
        kernel, defines = "pipelined", {"ACCESS": vector, "SWIZZLED": 1, "STAGES": _STAGES, "RUN": run}
    elif variant == "shifted":
        width, sector = _SHIFTED_COLS, _SECTOR_BYTES // itemsize
        overhang = sector - math.gcd(rows, sector)  # the furthest that a column moves up
        kernel, defines = "shifted", {"SECTOR": sector}
    else:
        kernel, defines = "tma", {"SWIZZLE": int(variant.removeprefix("tma_").removesuffix("b"))}
    down, across = _parts(rows + overhang, height), _parts(cols, width)
    defines |= {"BYTES": itemsize, "ROWS": height, "COLS": width, "THREADS": _THREADS}
    shape = _SHAPE.pack(batch, rows, cols, down, across)
    return Plan(kernel, defines, _parts(batch * down * across, run), _THREADS, shared, (shape,))


def fit(batch: int, rows: int, cols: int, itemsize: int) -> tuple[int, int, int]:
    """A tile's matrices, height and width. It spans the shorter side."""
    per_warp = FITTED_WARP_BYTES // itemsize
    usual, most = _FITTED_WARPS * per_warp, _MOST_WARPS * per_warp
    if rows * cols <= most:
        return min(batch, max(1, usual // (rows * cols))), rows, cols
    short, long = sorted((rows, cols))
    length = usual // short
    if long < 8 * length:  # in equal parts, or the last would overlap too much of the work
        length = _parts(long, _parts(long, length))
    else:  # whole sectors
        length -= length % (_SECTOR_BYTES // itemsize)
    return (1, length, cols) if rows > cols else (1, rows, length)


def divisor(value: int) -> tuple[int, int, int]:
    """For numbers under 2¹⁵, whose product with the inverse then fits 32 bits."""
    shift = 15 + value.bit_length()
    return value, _parts(1 << shift, value), shift


def _fitted(batch: int, rows: int, cols: int, itemsize: int) -> Plan:
    matrices, height, width = fit(batch, rows, cols, itemsize)
    down, across, pitch = _parts(rows, height), _parts(cols, width), width | 1
    defines = {
        "BYTES": itemsize,
        "EACH": FITTED_WARP_BYTES // 32 // itemsize,
        "WHOLE_ROWS": int(width == cols),
        "WHOLE_COLS": int(height == rows),
    }
    warps = _parts(matrices * height * width * itemsize, FITTED_WARP_BYTES)
    shape = _SHAPE.pack(batch, rows, cols, down, across)
    arguments = shape, _FIT.pack(*divisor(height), *divisor(width), matrices, pitch)
    blocks = _parts(batch, matrices) * down * across
    return Plan("fitted", defines, blocks, 32 * warps, matrices * height * pitch * itemsize, arguments)


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)
