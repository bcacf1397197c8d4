"""The tiles that each kind of kernel may use on a GPU, as its shared memory and registers allow."""

import functools
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import torch

from kernelgate.kernels._matmul.plan import LINE, WGMMA_STAGING, Tile
from kernelgate.kernels._matmul.selector import Gpu, Option

# m, n, and the cluster's blocks along each. The others that wgmma.cu can do gained under 1% on 609 shapes.
WGMMA_TILES = (
    *((128, 256, 2, 1), (128, 256, 1, 1), (128, 192, 2, 1), (128, 192, 1, 1)),
    *((128, 128, 2, 1), (128, 128, 1, 2), (128, 128, 2, 2), (64, 192, 1, 1)),
    *((64, 128, 2, 1), (64, 128, 1, 2), (64, 128, 4, 1), (64, 64, 2, 1), (64, 64, 1, 2), (64, 64, 1, 1)),
)
_WGMMA_STAGES = 12  # at most
# m, n, warps, and the most stages
_TRITON_TILES = ((128, 256, 8, 4), (128, 128, 4, 3), (64, 128, 4, 4), (64, 64, 4, 4), (16, 128, 4, 4))
_SPARE_REGISTERS = 100  # what a thread of a Triton kernel needs besides its sums
_RESERVED = 1024  # bytes of shared memory that the driver keeps for each block
# The one figure that CUDA doesn't tell. A wrong one costs a little speed, and nothing else.
_MATRIX_PACES, _USUAL_MATRIX_PACE, _FP32_PACE = {9: 2048, 10: 4096}, 1024, 128
_UNDER_LOAD = 1.13  # the clock drops when the tensor cores are busy


class Family(Enum):
    STRIDED = auto()
    TMA = auto()
    SPECIALIZED = auto()
    WGMMA = auto()


@functools.cache
def gpu_at(device: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    clock = getattr(found, "clock_rate", 0)  # torch 2.9 doesn't give the clocks, so there the two are taken as alike
    transfers = 2 * found.memory_clock_rate / clock if clock else 2
    return Gpu(
        sms=found.multi_processor_count,
        shared_per_block=found.shared_memory_per_block_optin,
        shared_per_sm=found.shared_memory_per_multiprocessor,
        registers=found.regs_per_multiprocessor,
        l2_bytes=found.L2_cache_size,
        memory_pace=transfers * getattr(found, "memory_bus_width", 64 * found.multi_processor_count) / 8,
        matrix_pace=_MATRIX_PACES.get(found.major, _USUAL_MATRIX_PACE),
    )


@functools.cache
def options(family: Family, device: int, itemsize: int, exact_fp32: bool = False) -> list[Option]:
    if family is Family.WGMMA:
        return wgmma_options(device, itemsize, WGMMA_TILES)
    return triton_options(family, gpu_at(device), itemsize, exact_fp32)


def wgmma_options(device: int, itemsize: int, shapes: Iterable[tuple[int, int, int, int]]) -> list[Option]:
    from kernelgate.kernels._matmul.wgmma import clusters_at_once

    gpu, found = gpu_at(device), []
    for m, n, cluster_m, cluster_n in shapes:
        if itemsize == 1 and n > 192:  # FP8 keeps two sets of sums
            continue
        stages = min(_WGMMA_STAGES, (gpu.shared_per_block - WGMMA_STAGING * m) // ((m + n) * LINE + 16))
        size = cluster_m * cluster_n
        workers = clusters_at_once(device, size, gpu.shared_per_block) if size > 1 else gpu.sms
        if workers:
            tile = Tile(m, n, LINE // itemsize, m // 16, stages, cluster_m, cluster_n)
            found.append(Option(tile, workers, _cycles(tile, gpu, False)))
    return found


def triton_options(family: Family, gpu: Gpu, itemsize: int, exact_fp32: bool = False) -> list[Option]:
    found, least = [], 0
    for m, n, warps, stages in _TRITON_TILES[: 2 if family is Family.SPECIALIZED else None]:
        if itemsize != 2:  # FP8 keeps two sets of sums, and fp32 its operands too
            warps *= 1 + (m == 128)
            if n == 256:
                continue
        # Half a tile of output, or all of it. Four bytes would be needed for fp32, which takes the strided kernel.
        staging = {Family.STRIDED: 0, Family.TMA: m * n, Family.SPECIALIZED: 2 * m * n}[family] + _RESERVED
        tile = Tile(m, n, LINE // itemsize, 4 if family is Family.SPECIALIZED else warps, stages)
        while tile.stages > (3 if n == 256 else 2) and tile.shared_bytes(staging) > gpu.shared_per_block:
            tile = tile._replace(stages=tile.stages - 1)
        if (least := tile.shared_bytes(staging)) <= gpu.shared_per_block:
            registers = m * n + 32 * warps * _SPARE_REGISTERS
            resident = max(1, min(gpu.shared_per_sm // (least + _RESERVED), gpu.registers // registers))
            found.append(Option(tile, gpu.sms * resident, _cycles(tile, gpu, exact_fp32)))
    if not found:
        raise RuntimeError(f"this matmul needs {least} B of shared memory, and the GPU has {gpu.shared_per_block}")
    return found


def _cycles(tile: Tile, gpu: Gpu, exact_fp32: bool) -> float:
    """Tensor cores take the same time over a line of any type."""
    if exact_fp32:
        return tile.m * tile.n * tile.k / _FP32_PACE
    return _UNDER_LOAD * tile.m * tile.n * (LINE // 2) / gpu.matrix_pace
