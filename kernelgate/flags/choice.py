"""Choosing a variant for a call outside torch.compile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelgate.flags import autocast, buckets, graphs, lookup, tracing
from kernelgate.flags.known_ops import KnownOp
from kernelgate.flags.overrides import BASELINE


class _Plain(NamedTuple):
    """The call with no autocast that a call under it equals."""

    plan: str
    arguments: autocast.Arguments
    call: buckets.Reader
    bucket: str


def choose(op: KnownOp, args: tuple[Any, ...], kwargs: dict[str, Any], *, in_graph: bool = False) -> tuple[str, str]:
    """The variant's name or "baseline", and the `autocast` plan to follow, if there is one."""
    try:
        return _choose(op, args, kwargs, in_graph)
    except lookup.FlagsWarning:  # the program asked for warnings to be errors
        raise
    except Exception as error:
        # If the arguments are at fault, the baseline will say so better than a bucket function can.
        lookup.warn(f"{op.name} runs its baseline, since choosing a variant raised {error!r}", topic=op.name)
        return BASELINE, ""


def for_graph(op: KnownOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
    """As `choose`, for this call in a CUDA graph. None if the op's flag says nothing of those."""
    return choose(op, args, kwargs, in_graph=True) if lookup.has_graph_entries(op) else None


def bucket(op: KnownOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Under autocast it is that of the plain call which this one equals, if a check has found one."""
    facts, device = op.describe(args, kwargs)
    found = _as_plain(op, device, args, kwargs)
    name = found.bucket if found else buckets.label(facts)
    return graphs.entry(name) if graphs.is_capturing() and lookup.winner(op, graphs.entry(name), device) else name


def first_to_accept(op: KnownOp, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for name in names:
        accepts = op.variants[name].accepts
        if accepts is None or accepts(*args, **kwargs):
            return name
    return BASELINE


def asked_for(op: KnownOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    return [name for name, variant in list(op.variants.items()) if variant.asked and variant.asked(*args, **kwargs)]


def has_flag(op: KnownOp) -> bool:
    """Whether the flag of its name is its own. That flag is held against the source of the newest op of the name."""
    newest = lookup.registry.get(op.name, op)
    return op.captured.problem() is None and (newest is op or _code(newest) == _code(op))


def _choose(op: KnownOp, args: tuple[Any, ...], kwargs: dict[str, Any], in_graph: bool) -> tuple[str, str]:
    if (forced := lookup.forced(op)) is not None:
        return first_to_accept(op, forced, args, kwargs), ""
    if tracing.is_tracing() or tracing.has_proxy((*args, *kwargs.values())):
        return BASELINE, ""
    call = op.read(args, kwargs)
    device, asked = call.device(), asked_for(op, args, kwargs)
    names = op.allowed(asked, device) if asked else []
    name = first_to_accept(op, names + _winners(op, call, in_graph), args, kwargs)
    if name != BASELINE or call.problem or (plain := _as_plain(op, device, args, kwargs)) is None:
        return name, ""
    with autocast.off(call.torch, plain.plan):
        name = first_to_accept(op, _winners(op, plain.call, in_graph), *plain.arguments)
    return name, "" if name == BASELINE else plain.plan


def _winners(op: KnownOp, call: buckets.Reader, in_graph: bool) -> list[str]:
    """Those of the call's bucket that were checked on tensors as large as its own, the best first."""
    if call.problem is not None or not has_flag(op):
        return []
    name, device = buckets.label(call.facts(op.captured.digest())), call.device()
    ranking = lookup.ranking(op, name, device)
    if in_graph and (own := lookup.winner(op, graphs.entry(name), device)):
        ranking = [] if own == BASELINE else lookup.ranking(op, graphs.entry(name), device) + ranking
    limits = {variant: lookup.limit(op, name, variant, device) for variant in ranking}
    largest = max((tensor.numel() for tensor in call.all_tensors), default=0)
    return [variant for variant, most in limits.items() if most is None or largest <= most]


def _as_plain(op: KnownOp, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Plain | None:
    torch = tracing.loaded_torch()
    for plan in autocast.plans(torch, op, device, args, kwargs):
        with autocast.off(torch, plan):
            call = op.read(*(arguments := autocast.stand_ins(torch, op, plan, args, kwargs)))
            name = buckets.label(call.facts(op.captured.digest()))
        if autocast.covers(op, plan, name, device):
            return _Plain(plan, arguments, call, name)
    return None


def _code(op: KnownOp) -> list[object]:
    functions = [op.baseline, *(variant.function for variant in list(op.variants.values()))]
    return [getattr(getattr(function, "func", function), "__code__", type(function)) for function in functions]
