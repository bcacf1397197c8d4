"""The tasks that check and time ops, and time the stack's own benchmarks."""

import functools
import math
import os
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, cast

from kernelgate.benchmarks import registry as benchmarks
from kernelgate.flags import lookup
from kernelgate.flags.stress_kinds import KINDS
from kernelgate.probes import support
from kernelgate.protocol import Answer, BenchmarkTask, CheckTask, SampleTask, TimeTask
from kernelgate.status import Status
from kernelgate.trials import blocks
from kernelgate.worker import catalogue
from kernelgate.worker.context import Context

if TYPE_CHECKING:
    from kernelgate.trials.calls import Call

_PTXAS = os.environ.get("TRITON_PTXAS_PATH")  # as the job set it
_passed: dict[object, set[Hashable]] = defaultdict(set)


def check(context: Context, task: CheckTask) -> Answer:
    torch = support.need("torch", "torch")
    from kernelgate.trials import correctness, recorded, stress

    op, device = lookup.registry[task["op"]], torch.device(context.device)
    kinds = tuple(task.get("kinds", KINDS))
    scope = stress.Scope(kinds, task.get("avoid", ()), _passed[op.name, kinds])
    case = catalogue.case(op, task["case"])
    if task.get("reach"):
        found = stress.reach(op, task["variant"], case, device, context.blame, scope)
    elif isinstance(case, str):
        bucket, seconds = task.get("bucket"), task.get("seconds", math.inf)
        found = recorded.check(
            op, task["variant"], case, device, context.blame, scope=scope, bucket=bucket, seconds=seconds
        )
    else:
        found = correctness.check(op, task["variant"], case, device, context.blame, scope)
    if context.gpu and "details" in found:
        found["details"]["on_gpu"] = True
    return cast(Answer, found) | {"redirected": os.environ.get("TRITON_PTXAS_PATH") != _PTXAS}


def time(context: Context, task: TimeTask) -> Answer:
    """Time a variant against its rival. With `public`, call the op itself, which must choose that variant."""
    import torch

    from kernelgate.trials import replays, timing
    from kernelgate.trials.calls import Call

    context.require_idle_gpu()
    op, device = lookup.registry[task["op"]], torch.device(context.device)
    case = catalogue.case(op, task["case"])
    torch.seed()
    if task.get("captured"):
        return _time_captured(context, task, [Call.make(op, case, device).copy() for _ in range(1 + task["public"])])
    call = Call.make(op, case, device).copy()
    if task["public"] and (chosen := call.run(op.chosen)) != task["variant"]:
        raise ValueError(f"with the new flags, {op.name} chose {chosen} and not {task['variant']}")
    counts = (("flops", op.spec.flops), ("bytes", op.spec.bytes))
    work = {} if isinstance(case, str) else {name: count(**case) for name, count in counts if count}
    restore = timing.restorer(op, call)
    copies = replays.eager_copies(op, call, device) if context.gpu else 1
    calls = [call, *(call.copy() for _ in range(copies - 1))]
    with context.blame():
        rival = op.prepared(task["rival"], call.args, call.kwargs)
        challenger = op if task["public"] else op.prepared(task["variant"], call.args, call.kwargs)
        a, b = timing.in_turn(op, (rival, challenger), calls)
        return {"details": timing.compare(a, b, device, context.monitor, restore, copies) | work}


def _time_captured(context: Context, task: TimeTask, calls: "list[Call]") -> Answer:
    import torch

    from kernelgate.trials import replays

    op, rival, variant = lookup.registry[task["op"]], task["rival"], task["variant"]
    with context.blame():
        a = replays.Side(rival, op.prepared(rival, *calls[0]), Status.DECLINED)
        b = replays.Side(variant, op if task["public"] else op.prepared(variant, *calls[0]), Status.UNSUPPORTED)
        try:
            return {"details": replays.compare(op, a, b, calls, torch.device(context.device), context.monitor)}
        except replays.Uncapturable as why:
            context.is_spent = why.is_fatal
            return {"status": why.status, "reason": str(why)}


def benchmark(context: Context, task: BenchmarkTask) -> Answer:
    """One of the stack's benchmarks, with its variants interleaved."""
    context.require_idle_gpu()
    spec, samplers = benchmarks.known()[task["op"]], _samplers(context, task["op"])
    count = 1 if spec.slow else blocks.FEWEST_BLOCKS
    sides = {"A": samplers[task["rival"]], "B": samplers[task["variant"]]}
    with context.blame():
        found = blocks.measure(lambda order: [sides[side]() for side in order], count, random.Random())
    return {"details": {"blocks": found, "eager_blocks": found, **spec.work}}


def sample(context: Context, task: SampleTask) -> Answer:
    """One turn, in a comparison with another stack's process. The first for a case prepares it."""
    context.require_idle_gpu()
    if task["op"] in lookup.registry:
        take = _op_sampler(context, task["op"], task["variant"], task["case"], task["seed"])
        with context.blame():
            microseconds, eager = take()
    else:
        sampler = _samplers(context, task["op"])[task["variant"]]
        with context.blame():
            microseconds = eager = sampler()
    return {"details": {"microseconds": microseconds, "eager_microseconds": eager}}


@functools.lru_cache(maxsize=1)
def _samplers(context: Context, name: str) -> Mapping[str, benchmarks.Sampler]:
    context.use_helpers()
    with context.blame():
        return benchmarks.known()[name].setup(support.need("torch", "torch").device(context.device))


@functools.lru_cache(maxsize=1)
def _op_sampler(context: Context, name: str, variant: str, label: str, seed: int) -> Callable[[], tuple[float, float]]:
    import torch

    from kernelgate.trials import timing
    from kernelgate.trials.calls import Call

    op, device = lookup.registry[name], torch.device(context.device)
    torch.cuda.empty_cache()  # the other stack's process needs room for the same case
    torch.manual_seed(seed)  # the time of some ops depends on their data
    call = Call.make(op, catalogue.case(op, label), device).copy()
    restore = timing.restorer(op, call)
    with context.blame():
        work = timing.workload(op, op.prepared(variant, call.args, call.kwargs), call)
        return timing.sampler(work, device, restore)
