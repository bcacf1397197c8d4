"""Paired timing of two functions on the same inputs. A is the current choice, and B the challenger."""

import contextlib
import ctypes
import functools
import gc
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any

import torch

from kernelgate.flags.ops import Op
from kernelgate.status import Unanswerable
from kernelgate.trials import blocks
from kernelgate.trials.calls import Call, synchronize, tensors
from kernelgate.trials.telemetry import UNSTEADY, Monitor

Sides = dict[str, Callable[[], object]]
Restore = Callable[[], None] | None  # puts back what a call wrote to its inputs

_BUDGET = 2.0  # seconds of samples, beyond which a slow op gets fewer blocks
_RUN_BUDGET = 0.1  # the same where every sample holds several calls
_SHORT = 1e-4  # seconds: one launch after a flush misjudges a call that takes less
_WINDOW, _WARM_AT_LEAST, _WARM_AT_MOST = 0.025, 0.1, 2.0  # seconds
_STAYS_WARM, _WARM_WINDOW = 0.5, 0.004  # seconds: a GPU that was timed this lately hasn't lowered its clocks
_DRIFT, _WARM_DRIFT = 0.02, 0.1  # from one window to the next; in a short one, most of it is the host's noise
_FEWEST_EAGER_BLOCKS = 4  # they give a median, and no interval
_FAR_AHEAD = 1.5  # with the launch cost, in each of half as many
_LAUNCHES_PER_READING = 32
_RUN_SECONDS, _FEWEST_IN_A_RUN, _MOST_IN_A_RUN = 1.5e-4, 4, 8
_HEAD_START = 60_000  # the GPU's cycles, of about the time in which the host queues one replay
_CYCLES_PER_SECOND = 2e9  # a GPU with a slower clock only gives the host more of a start

_busy_until: dict[torch.device, float] = {}


@contextlib.contextmanager
def _backward_in_this_thread() -> Iterator[None]:
    """A program hands a whole backward pass to the GPU's thread. Once for each call, that would hide any gain."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@_backward_in_this_thread()
def compare(
    a: Callable[[], object],
    b: Callable[[], object],
    device: torch.device,
    monitor: Monitor | None,
    restore: Restore = None,
    copies: int = 1,
) -> dict[str, Any]:
    """Raw samples: `blocks` of device time, and `eager_blocks` of wall time with the launch cost in it.

    If the sides take several `copies` of their operands in turn, which exceed L2, short calls are timed in runs.
    """
    sides, rng = {"A": a, "B": b}, random.Random()
    if device.type == "cuda":
        _forget_persisting_lines(device)
    gc.collect(0)
    gc.disable()
    try:
        seconds, steady = _warm_up(sides, device)
        count = _blocks_within(_BUDGET, seconds)
        if device.type != "cuda":
            calls = 1 if restore else math.ceil(5e-4 / seconds)
            wall = functools.partial(_wall_times, sides, device, calls, restore=restore)
            found = blocks.measure_until_plain(wall, count, rng)
            return {"blocks": found, "eager_blocks": found, "steady": steady, "clocks": []}
        if not steady:
            raise Unanswerable("the GPU's pace didn't settle")
        clocks: list[dict[str, Any]] = []
        if copies > 1 and seconds < _SHORT:
            calls = max(_FEWEST_IN_A_RUN, min(_MOST_IN_A_RUN, math.ceil(_RUN_SECONDS / seconds)))
            on_gpu = functools.partial(_run_times, sides, calls, device, monitor, clocks)
            count = _blocks_within(_RUN_BUDGET, calls * seconds)
        else:
            flushes = _flushes(sides, device)
            on_gpu = functools.partial(_gpu_times, sides, device, monitor, clocks, restore=restore, flushes=flushes)
        found = blocks.measure_until_plain(on_gpu, count, rng)
        wall = functools.partial(_wall_times, sides, device, _calls_in_a_row(seconds), restore=restore)
        eager = _eager_blocks(wall, rng, has_lost=blocks.is_behind(found))
        _busy_until[device] = time.perf_counter()
    finally:
        gc.enable()
    _require_steady(clocks)
    return {"blocks": found, "eager_blocks": eager, "steady": steady, "clocks": clocks}


def compare_replays(
    a: Callable[[], object],
    b: Callable[[], object],
    calls: int,
    device: torch.device,
    monitor: Monitor | None,
    restore: Restore = None,
) -> dict[str, Any]:
    """As `compare`, for the replays of two graphs that each hold so many calls. There is no launch cost to add."""
    sides, clocks = {"A": a, "B": b}, list[dict[str, Any]]()
    _forget_persisting_lines(device)
    seconds, steady = _warm_up(sides, device)
    if not steady:
        raise Unanswerable("the GPU's pace didn't settle")

    def time_each(order: str) -> list[float]:
        events = _events(order)
        torch.cuda._sleep(_HEAD_START * len(order))  # or the GPU would wait for the host between two events
        for side, (start, end) in zip(order, events, strict=True):
            if restore:
                restore()
            start.record()
            sides[side]()
            end.record()
        if monitor:
            events[len(events) // 2][0].synchronize()
            clocks.append(monitor.read())
        synchronize(device)
        return [1e3 * start.elapsed_time(end) / calls for start, end in events]

    found = blocks.measure_until_plain(time_each, _blocks_within(_RUN_BUDGET, seconds), random.Random())
    _busy_until[device] = time.perf_counter()
    _require_steady(clocks)
    return {"blocks": found, "eager_blocks": found, "steady": steady, "clocks": clocks}


@_backward_in_this_thread()
def sampler(
    work: Callable[[], object], device: torch.device, restore: Restore = None
) -> Callable[[], tuple[float, float]]:
    """For a rival in another process. Each call gives the microseconds on the device, and with the launch cost."""
    sides = {"A": work, "B": work}
    seconds, _ = _warm_up(sides, device)
    order = "A" * (1 if seconds > 0.02 else 3 if seconds > 1e-3 else 7)

    @_backward_in_this_thread()
    def take() -> tuple[float, float]:
        _wall_times(sides, device, 1, "A")  # the other process had the device, and its caches, until now
        eager = median(_wall_times(sides, device, _calls_in_a_row(seconds), order[:3], restore))
        return median(_gpu_times(sides, device, None, [], order, restore)) if device.type == "cuda" else eager, eager

    return take


def workload(
    op: Op[..., Any], function: Callable[..., Any], call: Call, shared: list[torch.Tensor] | None = None
) -> Callable[[], object]:
    """The call as a program would make it: with its backward pass, if the inputs need gradients.

    Workloads that are given one list have the same incoming gradients, which the first to run draws.
    """
    inputs = [tensor for tensor in tensors(call) if tensor.requires_grad]
    if not inputs:
        return functools.partial(function, *call.args, **call.kwargs)
    weights = [] if shared is None else shared
    copied = [tensor for tensor in call.mutable(op) if tensor.requires_grad]  # autograd refuses a write to a leaf

    def forward_and_backward() -> object:
        given = call.map(lambda t: t.clone() if any(t is other for other in copied) else t) if copied else call
        results = tensors(given.run(function))
        results += [t for t in given.mutable(op) if not any(t is other for other in results)] if op.written else []
        outputs = [result for result in results if result.requires_grad]
        if not weights:
            weights.extend(map(torch.randn_like, outputs))
        return torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else None

    return forward_and_backward


def in_turn(
    op: Op[..., Any], functions: Sequence[Callable[..., Any]], calls: Sequence[Call]
) -> list[Callable[[], object]]:
    """A `workload` for each function. Whichever runs takes the next copy of the call, so none finds the last in L2."""
    turns = itertools.cycle(range(len(calls)))

    def side(function: Callable[..., Any]) -> Callable[[], object]:
        weights: list[torch.Tensor] = []
        works = [workload(op, function, call, weights) for call in calls]
        return works[0] if len(works) == 1 else lambda: works[next(turns)]()

    return list(map(side, functions))


def restorer(op: Op[..., Any], call: Call) -> Restore:
    """Or an op that works in place would be timed on its own output: sorted already, or decayed to denormals."""
    saved = [(t.detach(), t.clone()) for t in call.mutable(op) if not t.requires_grad]

    def restore() -> None:
        for tensor, content in saved:
            tensor.copy_(content)

    return restore if saved else None


def _eager_blocks(wall: Callable[[str], list[float]], rng: random.Random, *, has_lost: bool) -> list[blocks.Block]:
    """The further the launch cost is from deciding anything, the fewer."""
    found = blocks.measure(wall, _FEWEST_EAGER_BLOCKS // 2, rng)
    if has_lost or min(blocks.ratios(found)) > _FAR_AHEAD:
        return found
    found += blocks.measure(wall, _FEWEST_EAGER_BLOCKS - len(found), rng)
    return found if blocks.is_plain(found) else found + blocks.measure(wall, blocks.FEWEST_BLOCKS - len(found), rng)


def _blocks_within(budget: float, seconds: float) -> int:
    return max(blocks.FEWEST_BLOCKS, min(blocks.BLOCKS, int(budget / (4 * seconds))))


def _calls_in_a_row(seconds: float) -> int:
    """Several, as in a program: a launch hides behind the kernel before it if that is long enough."""
    return 1 if seconds > 5e-3 else max(min(8, math.ceil(3e-3 / seconds)), math.ceil(1e-3 / seconds))


def _warm_up(sides: Sides, device: torch.device) -> tuple[float, bool]:
    """Run both sides until the pace holds, as the clocks settle under this load. Gives the seconds for one call."""
    _wall_times(sides, device, 1, "AB")  # compiles
    pace = max(sum(_wall_times(sides, device, 1, "AB")) / 2e6, 1e-7)
    start = time.perf_counter()
    is_warm = start - _busy_until.get(device, -math.inf) < _STAYS_WARM
    window, at_least, drift = (_WARM_WINDOW, 0, _WARM_DRIFT) if is_warm else (_WINDOW, _WARM_AT_LEAST, _DRIFT)
    windows = 0
    while True:
        previous, windows = pace, windows + 1
        pace = sum(_wall_times(sides, device, math.ceil(window / 2 / pace), "AB")) / 2e6
        elapsed, steady = time.perf_counter() - start, abs(pace / previous - 1) < drift
        if (elapsed > _WARM_AT_MOST and windows >= 3) or (steady and elapsed > at_least and windows >= 2):
            return pace, steady


def _wall_times(sides: Sides, device: torch.device, calls: int, order: str, restore: Restore = None) -> list[float]:
    times = []
    for side in order:
        function = sides[side]
        if restore:
            restore()
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize(device)
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return times


def _gpu_times(
    sides: Sides,
    device: torch.device,
    monitor: Monitor | None,
    clocks: list[dict[str, Any]],
    order: str,
    restore: Restore = None,
    flushes: int = 0,
) -> list[float]:
    """Each launch between two events, after L2 is flushed so many times, or as often as it takes."""
    flush, flushes, events = _flusher(device)[0], flushes or _flushes(sides, device), _events(order)
    stream = torch.cuda.current_stream(device)
    for index, (side, (start, end)) in enumerate(zip(order, events, strict=True), 1):
        if restore:
            restore()
        for _ in range(flushes):
            flush.zero_()
        start.record(stream)
        sides[side]()
        end.record(stream)
        if monitor and index % _LAUNCHES_PER_READING == 0:
            start.synchronize()  # so that the reading is of this moment, and not of the queue's head
            clocks.append(monitor.read())
    synchronize(device)
    return [1e3 * start.elapsed_time(end) for start, end in events]


def _run_times(
    sides: Sides, calls: int, device: torch.device, monitor: Monitor | None, clocks: list[dict[str, Any]], order: str
) -> list[float]:
    """So many calls between two events. The GPU waits until the host has queued them, so no launch cost is in it."""
    waits = {side: 1.5 * calls * _host_seconds(function) + 3e-5 for side, function in sides.items()}
    events, stream = _events(order), torch.cuda.current_stream(device)
    for side, (start, end) in zip(order, events, strict=True):
        torch.cuda._sleep(int(waits[side] * _CYCLES_PER_SECOND))
        start.record(stream)
        for _ in range(calls):
            sides[side]()
        end.record(stream)
    if monitor:
        clocks.append(monitor.read())
    synchronize(device)
    return [1e3 * start.elapsed_time(end) / calls for start, end in events]


def _flushes(sides: Sides, device: torch.device) -> int:
    """Enough to keep the GPU behind the host, so that no launch cost falls between the events."""
    flush_seconds = _flusher(device)[1]
    return min(50, math.ceil(2 * (max(map(_host_seconds, sides.values())) + 2e-5) / flush_seconds))


def _events(order: str) -> list[tuple[torch.cuda.Event, torch.cuda.Event]]:
    return [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in order]


def _require_steady(clocks: list[dict[str, Any]]) -> None:
    if reasons := UNSTEADY & {reason for reading in clocks for reason in reading["throttled"]}:
        raise Unanswerable(f"the GPU's clocks weren't steady ({', '.join(sorted(reasons))})")


def _forget_persisting_lines(device: torch.device) -> None:
    """What an earlier kernel loaded with `evict_last` outlives any flush, and would leave this one less of L2."""
    with torch.cuda.device(device):
        synchronize(device)
        ctypes.CDLL("libcuda.so.1").cuCtxResetPersistingL2Cache()  # a GPU that keeps none refuses, which is as good


def _host_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(4):
        function()
    return (time.perf_counter() - start) / 4


@functools.cache
def _flusher(device: torch.device) -> tuple[torch.Tensor, float]:
    buffer = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.int32, device=device)
    return buffer, min(_wall_times({"A": buffer.zero_}, device, 10, "AA")) / 1e6
