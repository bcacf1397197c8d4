"""What the benchmarks share: finding what they need, and taking a steady sample."""

import contextlib
import importlib
import statistics
import time
from collections.abc import Callable, Iterator

from kernelgate.benchmarks.registry import Sampler
from kernelgate.status import Unanswerable

_SECONDS = 0.008
_HEAD_START_CYCLES = 8_000_000  # about 4 ms


def need(module: str, package: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise Unanswerable(f"{package} isn't installed in this stack") from error


def require(right: object, otherwise: str) -> None:
    """Like assert, but PYTHONOPTIMIZE doesn't remove it."""
    if not right:
        raise AssertionError(otherwise)


def wall(work: Callable[[], object], wait: Callable[[], object], calls: int = 1) -> Sampler:
    """The median wall time of a call, from as many runs of `calls` in a row as fit in a few milliseconds."""

    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) * 1e6 / calls

    def sample() -> float:
        work()  # another process has just had the device
        wait()
        deadline, times = time.perf_counter() + _SECONDS, [once()]
        while time.perf_counter() < deadline:
            times.append(once())
        return statistics.median(times)

    return sample


def on_gpu(work: Callable[[], object], calls: int) -> Sampler:
    """The GPU's time for a call, as the mean of several in a row."""
    import torch

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        torch.cuda._sleep(_HEAD_START_CYCLES)  # a launch can take the host as long as its kernel takes the GPU
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1e3 / calls)

    return sample


@contextlib.contextmanager
def cold_compiler() -> Iterator[None]:
    """torch.compile with empty Inductor and Triton caches, and no pool of processes to start or wait for."""
    from torch._inductor import config, exc
    from torch._inductor.utils import fresh_cache

    try:
        with fresh_cache(), config.patch(compile_threads=1):
            yield
    except RuntimeError as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, exc.InvalidCxxCompiler | exc.TritonMissing) or "Failed to find C compiler" in str(cause):
            raise Unanswerable(f"torch.compile lacks a compiler: {str(cause).splitlines()[0]}") from error
        raise
