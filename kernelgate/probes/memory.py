"""Asynchronous copies, barriers in shared memory, and keeping a buffer in L2."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kernelgate.probes import support
from kernelgate.probes.cuda_code import Program
from kernelgate.probes.registry import Outcome, compiles, probe
from kernelgate.status import Status

_THREADS, _LAPS, _STEPS = 64, 32, 256  # as in memory.cu
_LINE = 32  # integers in a cache line
# A hit in L2 takes about half as long as a miss, and two buffers that both miss differ by a few percent.
_HIT_RATIO = 0.85
_ATTEMPTS = 3

_CP_ASYNC = Program("memory.cu", "cp_async", "cp.async.cg.shared.global")
_MBARRIER = Program("memory.cu", "mbarrier", "mbarrier.arrive", "mbarrier.test_wait")
_COPY = Program("memory.cu", "copy")
_CHASE = Program("memory.cu", "chase")


@probe("memory.cp_async")
def cp_async() -> Outcome:
    return _reverses(_CP_ASYNC, "cp.async copied from global to shared memory")


@probe("memory.mbarrier")
def mbarrier() -> Outcome:
    return _reverses(_MBARRIER, "a warp waited at an mbarrier for another's late writes")


@compiles("memory.cp_async", "nvrtc")
def cp_async_compiles(arch: str) -> Outcome:
    return _CP_ASYNC.assemble(arch)


@compiles("memory.mbarrier", "nvrtc")
def mbarrier_compiles(arch: str) -> Outcome:
    return _MBARRIER.assemble(arch)


@probe("memory.l2_persistence")
def l2_persistence() -> Outcome:
    """Read twin buffers, one through a persisting window, flood L2, and see which is still there.

    Latency is counted in cycles within one kernel, and the twins swap roles, so neither clocks nor addresses decide.
    """
    (copy, _), (chase, _) = _COPY.load(), _CHASE.load()
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import DriverError, call

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE
    if not (room := call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, 0))):
        return support.unsupported("hardware", "this GPU can set none of its L2 aside for persisting data")
    with copy.current(), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_set_aside(room))
        except DriverError as error:
            return support.unsupported("driver", f"for the size of the persisting part of L2, {error}")
        for _ in range(_ATTEMPTS):  # another process's work can empty the cache, but can't fake a hit
            if (outcome := _persists(copy, chase)).status != Status.EMULATED:
                break
    return outcome


def judge_persistence(latencies: list[tuple[float, float]]) -> Outcome:
    """Each pair is the cycles of a load from the buffer that had the window, and from its twin."""
    inside, outside = max(latencies, key=lambda pair: pair[0] / pair[1])
    details = {"cycles_in_window": round(inside), "cycles_outside": round(outside)}
    if inside > _HIT_RATIO * outside:
        reason = "a persisting window was accepted, but its buffer was evicted from L2 like any other"
        return Outcome(Status.EMULATED, reason, details)
    return Outcome(
        Status.SUPPORTED, "a buffer in a persisting window outlasted a flood of L2, unlike its twin", details
    )


def _reverses(program: Program, what: str) -> Outcome:
    torch = support.torch_on_gpu()
    kernel, ptx = program.load()
    given = torch.randint(2**31 - 1, (_THREADS, 4), dtype=torch.int32, device="cuda")
    result = torch.full_like(given, -1)
    kernel.launch(1, _THREADS, given, result)
    return program.judge(ptx, result.equal(given.flip(0)), what)


@contextlib.contextmanager
def _set_aside(size: int) -> Iterator[None]:
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import call

    limit = driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
    before = call(driver.cuCtxGetLimit, limit)
    call(driver.cuCtxSetLimit, limit, size)
    try:
        yield
    finally:
        call(driver.cuCtxSynchronize)
        call(driver.cuCtxResetPersistingL2Cache)
        call(driver.cuCtxSetLimit, limit, before)


def _persists(copy: Any, chase: Any) -> Outcome:
    torch = support.torch_on_gpu()
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import call

    chain, lap_ends = _chain(torch)
    twins = chain.cuda().repeat(2, 1)
    flood = torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size, device="cuda")  # four times its size
    latencies = []
    for kept, plain in (twins, twins.unbind()[::-1]):
        copies = torch.full_like(twins, -1)
        ends = torch.full((2, _LAPS), -1, dtype=torch.int32, device="cuda")
        cycles = torch.zeros(2, _LAPS, dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()
        call(driver.cuCtxResetPersistingL2Cache)
        flood.add_(1)
        copy.launch_with([_window(kept)], len(kept) // _THREADS, _THREADS, kept, copies[0])
        copy.launch(len(plain) // _THREADS, _THREADS, plain, copies[1])
        flood.add_(1)
        flood.sum()  # leaves clean lines, so that no load below waits for a write
        chase.launch(1, 1, kept, plain, ends, cycles)
        if not copies.equal(twins) or ends.tolist() != [lap_ends] * 2:
            return Outcome(Status.WRONG, "with a persisting window, loads gave the wrong values")
        inside, outside = (cycles.cpu().median(1).values / _STEPS).tolist()
        latencies.append((inside, outside))
    return judge_persistence(latencies)


def _chain(torch: Any) -> tuple[Any, list[int]]:
    """A buffer that leads from index 0 through each of its lines once, in random order, and where each lap ends."""
    order = torch.cat([torch.zeros(1, dtype=torch.int64), 1 + torch.randperm(_LAPS * _STEPS - 1)]) * _LINE
    following = order.roll(-1).int()
    chain = torch.zeros(len(order) * _LINE, dtype=torch.int32)
    chain[order] = following
    return chain, following[_STEPS - 1 :: _STEPS].tolist()


def _window(buffer: Any) -> Any:
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import launch_attribute

    window = {
        "base_ptr": buffer.data_ptr(),
        "num_bytes": buffer.nbytes,
        "hitRatio": 1.0,
        "hitProp": driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING,
        "missProp": driver.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING,
    }
    return launch_attribute("ACCESS_POLICY_WINDOW", "accessPolicyWindow", window)
