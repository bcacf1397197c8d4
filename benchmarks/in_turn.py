"""Timing calls as a model meets them: each has operands of its own, from a set several times the size of L2."""

import math
import random
import statistics
import time
from collections.abc import Callable

import torch

GPU = torch.device("cuda:0")

Work = list[Callable[[], object]]  # one call for each set of operands


def sets_for(traffic: float) -> int:
    return min(64, max(3, math.ceil(8 * torch.cuda.get_device_properties(GPU).L2_cache_size / traffic)))


def copies(traffic: float, count: int) -> dict[str, Work]:
    """As many bytes moved by the driver, and by a kernel. The faster is the ceiling."""
    sources = [torch.randn(int(traffic) // 8, device=GPU) for _ in range(count)]
    return {"memcpy": [source.clone for source in sources], "copy kernel": [source.neg for source in sources]}


def captured(work: Work) -> torch.cuda.CUDAGraph:
    """By hand, since `torch.cuda.graph` would empty the allocator's cache each time."""
    work[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        results = [call() for call in work]  # held, so that each call writes to memory of its own
        graph.capture_end()
    del results
    return graph


def device_microseconds(graphs: dict[str, torch.cuda.CUDAGraph], count: int, rounds: int = 15) -> dict[str, float]:
    """For one of the `count` calls in each graph. An untimed replay goes first, and keeps the GPU behind the host."""
    events = {name: [] for name in graphs}
    for _ in range(rounds):
        for name in random.sample(list(graphs), len(graphs)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graphs[name].replay()
            start.record()
            graphs[name].replay()
            graphs[name].replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(1e3 * start.elapsed_time(end) for start, end in pairs) / (2 * count)
        for name, pairs in events.items()
    }


def host_microseconds(sides: dict[str, Work], rounds: int = 9, *, wait: bool = False) -> dict[str, float]:
    """For one eager call. With `wait`, the time runs until the GPU has ended too."""
    samples = {name: [] for name in sides}
    for _ in range(rounds):
        for name in random.sample(list(sides), len(sides)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in sides[name]:
                call()
            if wait:
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) * 1e6 / len(sides[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
