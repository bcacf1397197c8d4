"""Cooperative groups, through the stack's own headers."""

from typing import Any

from kernelgate.probes import cluster, support
from kernelgate.probes.cuda_code import Program
from kernelgate.probes.registry import Outcome, compiles, probe
from kernelgate.status import Status

_THREADS = 64
_TILE = 16  # as in groups.cu

_TILE_REDUCE = Program("groups.cu", "tile_reduce", "shfl.sync")
_GRID_SYNC = Program("groups.cu", "grid_sync", "atom.add")
_CLUSTER_SYNC = Program("groups.cu", "cluster_sync", "barrier.cluster")


@probe("groups.tile_reduce")
def tile_reduce() -> Outcome:
    torch = support.torch_on_gpu()
    kernel, ptx = _TILE_REDUCE.load()
    given = torch.randn(32, _TILE, device="cuda")
    sums = torch.full_like(given, torch.nan)
    kernel.launch(given.numel() // _THREADS, _THREADS, given, sums)
    right = support.close(sums, given.double().sum(1, keepdim=True), 1e-5)
    return _TILE_REDUCE.judge(ptx, right, f"every thread in a tile of {_TILE} got the tile's sum")


@probe("groups.grid_sync")
def grid_sync() -> Outcome:
    torch = support.torch_on_gpu()
    kernel, ptx = _GRID_SYNC.load()
    from kernelgate.cuda.kernel import DriverError, launch_attribute

    blocks = 2 * torch.cuda.get_device_properties(0).multi_processor_count
    try:
        right = _reverses(kernel, launch_attribute("COOPERATIVE", "cooperative", 1), 1, blocks)
    except DriverError as error:
        if error.name not in ("CUDA_ERROR_NOT_SUPPORTED", "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"):
            raise
        return support.unsupported("driver", f"for a cooperative launch of two blocks to an SM, {error}")
    return _GRID_SYNC.judge(ptx, right, "all the blocks of a cooperative launch swapped values across a barrier")


@probe("groups.cluster_sync")
def cluster_sync() -> Outcome:
    cluster.ROLL_CALL.load()  # the header just leaves clusters out on a GPU without them; this gives the reason
    kernel, ptx = _CLUSTER_SYNC.load()
    from kernelgate.cuda.kernel import launch_attribute

    right = _reverses(kernel, launch_attribute("CLUSTER_DIMENSION", "clusterDim", {"x": 2, "y": 1, "z": 1}), 3, 2)
    return _CLUSTER_SYNC.judge(ptx, right, "the blocks of a cluster group swapped values across a barrier")


@compiles("groups.tile_reduce", "nvrtc")
def tile_reduce_compiles(arch: str) -> Outcome:
    return _TILE_REDUCE.assemble(arch)


@compiles("groups.grid_sync", "nvrtc")
def grid_sync_compiles(arch: str) -> Outcome:
    return _GRID_SYNC.assemble(arch, caveat="only a launch can tell whether the driver allows a cooperative one")


@compiles("groups.cluster_sync", "nvrtc")
def cluster_sync_compiles(arch: str) -> Outcome:
    clusters = cluster.ROLL_CALL.assemble(arch)
    return _CLUSTER_SYNC.assemble(arch) if clusters.status == Status.COMPILES else clusters


def _reverses(kernel: Any, attribute: Any, groups: int, blocks_each: int) -> bool:
    torch = support.torch_on_gpu()
    given = torch.randint(2**31 - 1, (groups, blocks_each * _THREADS), dtype=torch.int32, device="cuda")
    staged, result = torch.full_like(given, -1), torch.full_like(given, -1)
    kernel.launch_with([attribute], groups * blocks_each, _THREADS, given, staged, result)
    return bool(result.equal(given.flip(1)))
