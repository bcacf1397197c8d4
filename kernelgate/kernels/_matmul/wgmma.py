"""Launching wgmma.cu."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda import tensor_map
from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, allocator
from kernelgate.kernels._matmul.plan import LINE, WGMMA_STAGING, Plan, Tile, is_worth_keeping

SOURCE = Path(__file__).with_name("wgmma.cu")
_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}
_SWIZZLE_128B, _PROMOTE_128B = 3, 2
_PROBLEM = struct.Struct("13i2Q2q40x256s256s128s")
_Problem = ctypes.c_char * _PROBLEM.size
_FIX_UP_THREADS = 128  # each has four sums

_Shape = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]  # dtype, shape, strides
_Matrix = tuple[int, *_Shape]  # with its address


class Form(NamedTuple):
    """What is compiled in."""

    tile: Tile
    a: torch.dtype
    b: torch.dtype
    out: torch.dtype
    a_across: bool
    b_across: bool
    staged: bool
    split: bool

    def defines(self) -> dict[str, object]:
        tile = self.tile
        return {
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "CLUSTER_M": tile.cluster_m,
            "CLUSTER_N": tile.cluster_n,
            "A_TYPE": _TYPES[self.a],
            "B_TYPE": _TYPES[self.b],
            "OUT_TYPE": _TYPES[self.out],
            "STAGES": tile.stages,
            "EIGHT_BIT": int(self.a.itemsize == 1),
            "OUT_BYTES": self.out.itemsize,
            **{name.upper(): int(getattr(self, name)) for name in ("a_across", "b_across", "staged", "split")},
        }


@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    """All of a product but its addresses. It is hashed by identity, which is quick."""

    plan: Plan
    device: int
    a: _Shape
    b: _Shape
    out: _Shape
    new_partials: Callable[[], torch.Tensor] | None

    def launch(self, a: int, b: int, out: int) -> None:
        partials = self.new_partials() if self.new_partials else None
        for start in _launches(self, a, b, out, 0 if partials is None else partials.data_ptr()):
            start()


def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, plan: Plan) -> None:
    """TMA can reach `a` and `b`."""
    _layout(plan, a.get_device(), _shape(a), _shape(b), _shape(out)).launch(a.data_ptr(), b.data_ptr(), out.data_ptr())


def planned(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, plan: Plan) -> Callable[..., torch.Tensor]:
    """`launch` into a new matrix, for aligned matrices like these, with the op's signature."""
    shape = a.shape[0], b.shape[1]
    start = _layout(plan, a.get_device(), _shape(a), _shape(b), (dtype, shape, (shape[1], 1))).launch
    new = allocator(a.get_device(), shape, dtype)

    def product(a: torch.Tensor, b: torch.Tensor, out: None = None, **_: object) -> torch.Tensor:
        result = new()
        start(a.data_ptr(), b.data_ptr(), result.data_ptr())
        return result

    return product


def _shape(matrix: torch.Tensor) -> _Shape:
    return matrix.dtype, matrix.shape, matrix.stride()


@functools.lru_cache(maxsize=PLANS)
def _layout(plan: Plan, device: int, a: _Shape, b: _Shape, out: _Shape) -> _Layout:
    new_partials = allocator(device, (plan.partial_sums,), torch.float32) if plan.split else None
    return _Layout(plan, device, a, b, out, new_partials)


def clusters_at_once(device: int, size: int, shared: int) -> int:
    """Of blocks that have an SM each."""
    tile = Tile(64, 64, 64, 4, 2)  # any will do
    form = Form(tile, torch.bfloat16, torch.bfloat16, torch.bfloat16, False, False, True, False)
    return _kernel(form, "matmul_wgmma", device).clusters_at_once(_threads(tile), size, shared)


@functools.cache
def _kernel(form: Form, name: str, device: int) -> Kernel:
    return _cuda.load(SOURCE, name, device, **form.defines())


def _threads(tile: Tile) -> int:
    return 32 * tile.warps + 128


@functools.lru_cache(maxsize=PLANS)  # a model's loop sees the same addresses again and again
def _launches(layout: _Layout, a_at: int, b_at: int, address: int, partials: int) -> list[Callable[..., None]]:
    plan, tile, device = layout.plan, layout.plan.tile, layout.device
    dtype, (m, n), (row_stride, col_stride) = layout.out
    a = a_at, *layout.a
    b = b_at, layout.b[0], layout.b[1][::-1], layout.b[2][::-1]  # from here on, K is each operand's second dimension
    by_rows = col_stride == 1 and row_stride >= n
    staged = by_rows and dtype.itemsize == 2 and not (address % 16 or n % 8 or row_stride % 8)
    paired = by_rows and not (address % (2 * dtype.itemsize) or n % 2 or row_stride % 2)
    form = Form(tile, a[1], b[1], dtype, a[3][1] != 1, b[3][1] != 1, staged, plan.split > 0)
    main = _kernel(form, "matmul_wgmma", device)
    once = _is_read_once(a, plan.tiles_n, plan, device), _is_read_once(b, plan.tiles_m, plan, device)
    with main.current():
        packed = _PROBLEM.pack(
            *(m, n, plan.steps, plan.tiles_m, plan.tiles_n, plan.group, plan.whole, plan.split, plan.sharers),
            *(paired, *once, not (any(once) and _leaves_gaps(plan, device))),
            *(address, partials, row_stride, col_stride),
            _operand_maps(a, tile.m, tile.cluster_n),
            _operand_maps(b, tile.n, tile.cluster_m),
            _map(address, 2, m, n, row_stride, (16, 64)) if staged else b"",
        )
    problem, cluster = _Problem.from_buffer_copy(packed), tile.cluster_m * tile.cluster_n
    shared = tile.shared_bytes(WGMMA_STAGING * tile.m)
    blocks, together = plan.workers * cluster, cluster if cluster > 1 else 0
    launches = [main.bound(blocks, _threads(tile), problem, cluster=together, shared=shared, early=True)]
    if plan.split:
        blocks = plan.split * cluster * tile.m * tile.n // (4 * _FIX_UP_THREADS)
        launches.append(_kernel(form, "matmul_fix_up", device).bound(blocks, _FIX_UP_THREADS, problem, early=True))
    return launches


def _is_read_once(matrix: _Matrix, readers: int, plan: Plan, device: int) -> bool:
    """Whether all who read an operand do so at the same time, and it is too large to be worth keeping in L2."""
    _, dtype, (size, k), _ = matrix
    at_once = readers == 1 or plan.tiles_m * plan.tiles_n <= plan.workers
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return at_once and not is_worth_keeping(size * k * dtype.itemsize, l2_bytes)


def _leaves_gaps(plan: Plan, device: int) -> bool:
    """Whether the idle SMs would hold a part of a second such kernel, if that were let in early.

    It would then lie unevenly on the GPU, which slows a kernel that is bound by memory.
    """
    blocks = plan.workers * plan.tile.cluster_m * plan.tile.cluster_n
    return not plan.split and 0.5 < blocks / torch.cuda.get_device_properties(device).multi_processor_count < 0.9


def _operand_maps(matrix: _Matrix, extent: int, sharers: int) -> bytes:
    """The map for whole boxes, and the one for the box at the edge."""
    address, dtype, (size, k), (stride, k_stride) = matrix
    if k_stride == 1:
        lines, step = extent // sharers, LINE // dtype.itemsize
        shape, boxes = (size, k, stride), ((lines, step), (size % lines or lines, step))
    else:  # a box's width is a multiple of 16 bytes
        shape, boxes = (k, size, k_stride), ((64 // sharers, 64), (64 // sharers, -(-size // 8) % 8 * 8 or 64))
    return b"".join(_map(address, dtype.itemsize, *shape, box) for box in boxes)


@functools.lru_cache(maxsize=4096)
def _map(address: int, itemsize: int, rows: int, cols: int, pitch: int, box: tuple[int, int]) -> bytes:
    unsigned = itemsize - 1  # CU_TENSOR_MAP_DATA_TYPE_UINT8 or UINT16
    return bytes(
        tensor_map.encode(address, unsigned, (rows, cols), [pitch * itemsize], box, _SWIZZLE_128B, _PROMOTE_128B)
    )
