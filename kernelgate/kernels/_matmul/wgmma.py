"""Launching wgmma.cu."""

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda import tensor_map
from kernelgate.cuda.kernel import Arguments, Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import new_matrix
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

_Matrix = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]  # address, dtype, shape, strides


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


def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, plan: Plan) -> None:
    """TMA can reach `a` and `b`."""
    partials = new_matrix(out, 1, plan.partial_sums, torch.float32) if plan.split else None
    for start in _launches(
        plan,
        a.get_device(),
        (a.data_ptr(), a.dtype, a.shape, a.stride()),
        (b.data_ptr(), b.dtype, b.shape, b.stride()),
        (out.data_ptr(), out.dtype, out.shape, out.stride()),
        0 if partials is None else partials.data_ptr(),
    ):
        start()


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


@functools.lru_cache(maxsize=4096)  # a model's loop sees the same addresses again and again
def _launches(plan: Plan, device: int, a: _Matrix, b: _Matrix, out: _Matrix, partials: int) -> list[Callable[[], None]]:
    tile = plan.tile
    address, dtype, (m, n), (row_stride, col_stride) = out
    b = (b[0], b[1], b[2][::-1], b[3][::-1])  # from here on, K is each operand's second dimension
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
    problem, cluster = Arguments(_Problem.from_buffer_copy(packed)), tile.cluster_m * tile.cluster_n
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
