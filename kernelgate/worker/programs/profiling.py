"""Where a step's time goes, and its peak memory. The profiler's raw events are read, as its tables take minutes."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kernelgate.worker.programs.replay import Replay

_MOST_OPS = 8
_MOST_TOKENS = 16  # of a `generate`: each makes thousands of events, which take eight times as long to read


def shares(replay: Replay) -> dict[str, float]:
    """By the outermost of torch's ops: on a GPU, the time of the kernels that it launched."""
    on_gpu, total = replay.device.type == "cuda", 1e9 * replay.seconds(_MOST_TOKENS)
    events = _events(replay.step(_MOST_TOKENS), activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
    ops = (event for event in events if event.device_type() == DeviceType.CPU and event.name().startswith("aten::"))
    times, outermost = Counter[str](), dict[int, str]()
    open_ops: dict[int, tuple[str, int]] = {}  # by thread, with its end
    for event in sorted(ops, key=lambda event: (event.start_ns(), -event.duration_ns())):
        name, end = open_ops.get(event.start_thread_id(), ("", 0))
        if event.start_ns() >= end:
            name = event.name().removeprefix("aten::")
            open_ops[event.start_thread_id()] = name, event.start_ns() + event.duration_ns()
            times[name] += 0 if on_gpu else event.duration_ns()
        outermost[event.correlation_id()] = name
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            times[outermost.get(event.linked_correlation_id(), "other")] += event.duration_ns()
    busy, other = times.total(), times.pop("other", 0)
    if not busy:  # as where the profiler may not watch the GPU
        return {}
    found = Counter(dict(times.most_common(_MOST_OPS)))
    found["other"] = other + times.total() - found.total()
    found["the GPU waits for the host" if on_gpu else "between ops"] = max(0, round(total) - busy)
    return {name: time / found.total() for name, time in found.most_common() if time}


def peak_bytes(replay: Replay) -> int:
    """On the CPU, that is the model's own tensors and the most that a step adds to them."""
    step = replay.step()
    if replay.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(replay.device)
        step()
        return torch.cuda.max_memory_allocated(replay.device)
    events = _events(step, activities=[ProfilerActivity.CPU], profile_memory=True)
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns())
    own = sum(
        tensor.numel() * tensor.element_size() for tensor in (*replay.model.parameters(), *replay.model.buffers())
    )
    return int(own + max(itertools.accumulate(event.nbytes() for event in changes), default=0))


def _events(step: Callable[[], None], **options: Any) -> list[Any]:
    with profile(**options) as profiler:
        step()
    assert profiler.profiler and profiler.profiler.kineto_results
    return list(profiler.profiler.kineto_results.events())
