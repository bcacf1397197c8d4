"""The driver's plain allocator against the stream-ordered one."""

import functools
from collections.abc import Callable
from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark
from kernelgate.status import Unanswerable

_SIZES = (1 << 20, 4 << 10, 16 << 20, 64 << 10, 3 << 20, 16 << 10, 8 << 20, 256 << 10)


@benchmark("stack.allocator", case="8 blocks, 4 KiB to 16 MiB", variants=("plain", "stream_ordered"))
def setup(device: Any) -> dict[str, Sampler]:
    sampling.need("cuda.bindings.driver", "cuda-bindings")
    import torch
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import call

    stream = torch.cuda.current_stream(device)
    data = [torch.randint(256, (size,), dtype=torch.uint8, device=device) for size in _SIZES]
    handle, pool = driver.CUstream(stream.cuda_stream), _pool(stream.device_index)
    allocators: dict[str, tuple[Callable[[int], Any], Callable[[Any], object]]] = {
        "plain": (lambda size: call(driver.cuMemAlloc, size), lambda block: call(driver.cuMemFree, block)),
        "stream_ordered": (
            lambda size: call(driver.cuMemAllocFromPoolAsync, size, pool, handle),
            lambda block: call(driver.cuMemFreeAsync, block, handle),
        ),
    }
    for name, (allocate, free) in allocators.items():
        blocks, back = [allocate(size) for size in _SIZES], [torch.zeros_like(tensor) for tensor in data]
        for block, tensor in zip(blocks, data, strict=True):
            call(driver.cuMemcpyDtoDAsync, block, tensor.data_ptr(), tensor.nbytes, handle)
        for block, tensor in zip(blocks, back, strict=True):
            call(driver.cuMemcpyDtoDAsync, tensor.data_ptr(), block, tensor.nbytes, handle)
        right = all(map(torch.equal, data, back))
        for block in blocks:
            free(block)
        sampling.require(right, f"blocks from the {name} allocator didn't keep their data")
    return {
        name: sampling.wall(functools.partial(_cycle, *allocator), stream.synchronize)
        for name, allocator in allocators.items()
    }


def _cycle(allocate: Callable[[int], Any], free: Callable[[Any], object]) -> None:
    for block in [allocate(size) for size in _SIZES]:
        free(block)


def _pool(index: int) -> Any:
    """A pool that keeps its memory. By default one gives it back at every synchronisation."""
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import call

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    if not call(driver.cuDeviceGetAttribute, attribute, index):
        raise Unanswerable("the driver has no memory pools for this GPU")
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
    pool = call(driver.cuMemPoolCreate, properties)
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(2**64 - 1))
    return pool
