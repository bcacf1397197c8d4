"""The tasks that check and time ops, and time the stack's own benchmarks."""

import functools
import random
from collections.abc import Callable, Mapping

from kernelgate.benchmarks import registry as benchmarks
from kernelgate.flags import lookup
from kernelgate.probes import support
from kernelgate.trials import blocks
from kernelgate.worker import catalogue
from kernelgate.worker.context import Context, Json


def check(context: Context, task: Json) -> Json:
    torch = support.need("torch", "torch")
    from kernelgate.trials import correctness

    op = lookup.registry[task["op"]]
    case = catalogue.cases(op)[task["case"]]
    return correctness.check(op, task["variant"], case, torch.device(context.device), context.blame)


def time(context: Context, task: Json) -> Json:
    """Time a variant against its rival. With `public`, call the op itself, which must choose that variant."""
    import torch

    from kernelgate.trials import timing
    from kernelgate.trials.calls import Call

    context.require_idle_gpu()
    op, device = lookup.registry[task["op"]], torch.device(context.device)
    case = catalogue.cases(op)[task["case"]]
    torch.seed()
    call = Call.make(op, case, device).copy()
    if task["public"] and (chosen := call.run(op.chosen)) != task["variant"]:
        raise ValueError(f"with the new flags, {op.name} chose {chosen} and not {task['variant']}")
    sides = op.function(task["rival"]), op if task["public"] else op.function(task["variant"])
    a, b = (timing.workload(function, call, call.mutable(op)) for function in sides)
    work = {name: count(**case) for name, count in (("flops", op.spec.flops), ("bytes", op.spec.bytes)) if count}
    with context.blame():
        return {"details": timing.compare(a, b, device, context.monitor) | work}


def benchmark(context: Context, task: Json) -> Json:
    """One of the stack's benchmarks, with its variants interleaved."""
    context.require_idle_gpu()
    spec, samplers = benchmarks.known()[task["op"]], _samplers(context, task["op"])
    count = 1 if spec.slow else blocks.FEWEST_BLOCKS
    sides = {"A": samplers[task["rival"]], "B": samplers[task["variant"]]}
    with context.blame():
        found = blocks.measure(lambda order: [sides[side]() for side in order], count, random.Random())
    return {"details": {"blocks": found, "eager_blocks": found, **spec.work}}


def sample(context: Context, task: Json) -> Json:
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
    call = Call.make(op, catalogue.cases(op)[label], device).copy()
    work = timing.workload(op.function(variant), call, call.mutable(op))
    with context.blame():
        return timing.sampler(work, device)
