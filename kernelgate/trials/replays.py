"""Timing two functions as a model's CUDA graph would run them, and checking what such a graph computes."""

import contextlib
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from kernelgate.flags.ops import Op
from kernelgate.status import Status, Unanswerable
from kernelgate.trials import runs, timing
from kernelgate.trials.calls import Call, synchronize, tensors
from kernelgate.trials.numerics import Mismatch
from kernelgate.trials.telemetry import Monitor

T = TypeVar("T")

_FEWEST_CALLS, _MOST_CALLS = 4, 32  # in a graph
_MOST_BYTES = 1 << 30  # of the operands' copies
_broken: list[object] = []  # torch may end the process when it frees a graph whose capture failed


class Uncapturable(Exception):
    """A side can't run in a CUDA graph. `is_fatal` says that the attempt has left this process unfit for more work."""

    def __init__(self, reason: str, status: Status, *, is_fatal: bool = False) -> None:
        super().__init__(reason)
        self.status, self.is_fatal = status, is_fatal


class Side(NamedTuple):
    name: str
    function: Callable[..., Any]
    refusal: Status  # the result, if it can't be captured


def compare(
    op: Op[..., Any],
    rival: Side,
    challenger: Side,
    calls: Sequence[Call],
    device: torch.device,
    monitor: Monitor | None,
) -> dict[str, Any]:
    """As `timing.compare`. `calls` are two draws of one case if the challenger is the op itself, and otherwise one."""
    copies, count = plan(_bytes(calls[0]), _cache_bytes(device), bool(op.written))
    operands = [calls[0].copy() for _ in range(copies)]
    restorers = [one for call in operands if (one := timing.restorer(op, call))]

    def restore() -> None:
        for one in restorers:
            one()

    def graph_of(side: Side) -> Callable[[], None]:
        weights: list[torch.Tensor] = []
        works = [timing.workload(op, side.function, call, weights) for call in operands]
        works[0]()  # the warm-up

        def in_turn() -> None:
            for index in range(count):
                works[index % copies]()

        return graphs.capture(side, in_turn)[0]

    with _capturing(device) as graphs:
        a = graph_of(rival)
        if challenger.function is op:
            _check_replays(op, challenger, calls[0].copy(), calls[1], graphs)
        b = graph_of(challenger)
        return timing.compare_replays(a, b, count, device, monitor, restore if restorers else None)


def eager_copies(op: Op[..., Any], call: Call, device: torch.device) -> int:
    """How many an eager timing takes in turn. A call that writes has one, which is put back before each sample."""
    return 1 if call.mutable(op) else plan(_bytes(call), _cache_bytes(device), writes=False)[0]


def plan(size: int, cache: int, writes: bool) -> tuple[int, int]:
    """How many copies of the operands to take in turn, and how many calls to make. Both sizes are in bytes.

    The copies exceed L2 twice, or as nearly as they can. A call that writes to its operands has a copy to itself.
    """
    wanted = min(math.ceil(2 * cache / max(size, 1)), _MOST_CALLS)
    count = wanted * math.ceil(_FEWEST_CALLS / wanted)
    if writes:
        count = max(1, min(count, _MOST_BYTES // max(size, 1)))
        return count, count
    return wanted if wanted * size > cache else 1, count  # so few bytes would stay in L2 however they were taken


class _Graphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.made: list[torch.cuda.CUDAGraph] = []

    def capture(self, side: Side, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """In the mode that `torch.cuda.graph` has by default, but without emptying the allocator's cache."""
        graph, errors = torch.cuda.CUDAGraph(), []
        graph.capture_begin(pool=_lender(self.device).pool())
        try:
            with _waits_refused():
                result = work()
        except Exception as error:
            errors.append(error)
        try:
            graph.capture_end()
            self.made.append(graph)
        except Exception as error:
            errors.append(error)
            _broken.append(graph)
        if not errors:
            return graph.replay, result
        said = next(iter(str(errors[0]).strip().splitlines()), type(errors[0]).__name__)[:400]
        status = Status.UNKNOWN if runs.is_out_of_memory(errors[0]) else side.refusal
        errors.clear()  # their frames hold tensors
        raise Uncapturable(f"{side.name} can't be captured: {said}", status, is_fatal=bool(_broken))


@contextlib.contextmanager
def _capturing(device: torch.device) -> Iterator[_Graphs]:
    """No graph is freed until all are done with, since that may free a workspace that the others use."""
    graphs, stream = _Graphs(device), _stream(device)
    synchronize(device)
    gc.disable()
    try:
        with torch.cuda.stream(stream):
            yield graphs
    finally:
        gc.enable()
        if _broken:
            _broken.append(graphs)
        elif runs.is_alive(device):
            for graph in graphs.made:
                graph.reset()


@contextlib.contextmanager
def _waits_refused() -> Iterator[None]:
    """Torch then raises before it would wait for the GPU, which leaves the capture, and the process, sound."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _check_replays(op: Op[..., Any], side: Side, call: Call, other: Call, graphs: _Graphs) -> None:
    """Capture the op after an eager warm-up, as a program does, and replay it on other values.

    Of two graphs the later is replayed first, since what a first launch sets up once may have gone into the earlier.
    """
    warm = runs.start(op, op, call)
    weights = runs.random_weights(warm)
    runs.gradients(warm, weights)
    del warm

    def step() -> tuple[str, runs.Run, runs.Gradients | None]:
        ran = runs.start(op, op, call)
        return call.run(op.chosen), ran, runs.gradients(ran, weights)

    for replay, (chosen, ran, gradients) in reversed([graphs.capture(side, step) for _ in range(2)]):
        if chosen != side.name:
            raise Unanswerable(f"with the new flags, {op.name} chose {chosen} in a capture, and not {side.name}")
        _refill(call, other, graphs.device)
        given = call.copy()
        replay()
        expected = runs.run(op, op.baseline, given.copy(), graphs.device)
        try:
            runs.compare(op, given, ran, expected, graphs.device)
            if gradients and (theirs := runs.gradients(expected, weights)):
                runs.compare_gradients(op, given, gradients, theirs, weights, graphs.device, needed=True)
        except Mismatch as mismatch:
            raise Uncapturable(f"{side.name} is wrong when replayed: {mismatch}", side.refusal) from None


def _refill(call: Call, other: Call, device: torch.device) -> None:
    """Floating-point values only: another draw's lengths or indices needn't fit this one's tensors."""

    def layout(tensor: torch.Tensor) -> object:
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()

    for mine, new in zip(tensors(call), tensors(other), strict=False):
        if mine.is_floating_point() and mine.device == new.device == device and layout(mine) == layout(new):
            mine.untyped_storage().copy_(new.untyped_storage())


def _cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


def _bytes(call: Call) -> int:
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors(call)}.values())


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _lender(device: torch.device) -> torch.cuda.CUDAGraph:
    """Keeps one pool of memory for all graphs. Each would otherwise reserve its own, and never give it back."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device=device)
    graph.capture_end()
    return graph
