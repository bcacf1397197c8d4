"""Calls under autocast. Such a call is served as the plain call to which a check found it equal.

A plan is text, so that torch.compile can take it as a constant: the device's type, autocast's dtype, and then each
argument that is cast, as in "cuda bfloat16 a:bfloat16 b:bfloat16".
"""

from collections.abc import Callable
from typing import Any, TypeVar

from kernelgate.flags import lookup
from kernelgate.flags.known_ops import KnownOp
from kernelgate.flags.tracing import constant_when_compiled

R = TypeVar("R")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def plans(torch: Any, op: KnownOp, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The ways in which this call may equal a plain one, that with no cast first. None unless autocast is on."""
    if device is None or device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return []
    given, narrow = op.named(args, kwargs), torch.get_autocast_dtype(device.type)
    written = [name for name in op.written if given.get(name) is not None]
    if [name for name in written if name in op.spec.unbucketed]:  # autocast leaves a call with an `out` alone
        return []
    start = device.type + " " + _name(narrow)
    found = [start]
    for casts in [] if written else _known_casts(op.id, _name(narrow), device).splitlines():
        plan = start
        for cast in casts.split():
            name, dtype = cast.split(":")
            value, source = given.get(name), torch.float32 if dtype == _name(narrow) else narrow
            if isinstance(value, torch.Tensor) and value.dtype == source and value.device.type == device.type:
                plan += " " + cast
        if plan not in found:
            found.append(plan)
    return found


def covers(op: KnownOp, plan: str, bucket: str, device: object) -> bool:
    """Whether a check found that the baseline makes these casts, and no others, on its way to this bucket."""
    _, dtype, *casts = plan.split()
    known = lookup.autocast_casts(op, device).get(bucket, {})
    return dtype in known and set(casts) <= set(known[dtype])


def has_casts(plan: str) -> bool:
    return len(plan.split()) > 2


def off(torch: Any, plan: str) -> Any:
    return torch.autocast(plan.split()[0], enabled=False)


def cast(torch: Any, op: KnownOp, plan: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return _converted(op, _targets(torch, plan), lambda tensor, dtype: tensor.to(dtype), args, kwargs)


def stand_ins(torch: Any, op: KnownOp, plan: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """As `cast`, but without the values, which neither a bucket nor an `accepts` reads."""

    def empty(tensor: Any, dtype: Any) -> Any:
        return torch.empty_like(tensor, dtype=dtype, requires_grad=tensor.requires_grad and torch.is_grad_enabled())

    return _converted(op, _targets(torch, plan), empty, args, kwargs)


def following(torch: Any, op: KnownOp, plan: str, function: Callable[..., R]) -> Callable[..., R]:
    """`function`, with its arguments cast and autocast off. `torch.autocast` would cost as much as a launch."""
    kind, targets = plan.split()[0], _targets(torch, plan)

    def convert(tensor: Any, dtype: Any) -> Any:
        # Autocast keeps a weight's cast until its block ends. On a GPU, this is a view of what it keeps.
        is_kept = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        return (torch.einsum("...", tensor) if is_kept else tensor).to(dtype)

    def call(*args: Any, **kwargs: Any) -> R:
        if targets:
            args, kwargs = _converted(op, targets, convert, args, kwargs)
        torch.set_autocast_enabled(kind, False)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(kind, True)

    return call


def _targets(torch: Any, plan: str) -> dict[str, Any]:
    return {cast.split(":")[0]: getattr(torch, cast.split(":")[1]) for cast in plan.split()[2:]}


def _converted(
    op: KnownOp,
    targets: dict[str, Any],
    convert: Callable[[Any, Any], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Arguments:
    given = op.named(args, kwargs)
    values = [convert(given[name], targets[name]) if name in targets else given[name] for name in given]
    return tuple(values[: len(args)]), {name: values[len(args) + at] for at, name in enumerate(kwargs)}


@constant_when_compiled
def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@constant_when_compiled
def _known_casts(op_id: str, dtype: str, device: object) -> str:
    """A line for each set of casts that some bucket has."""
    known = lookup.autocast_casts(lookup.ops[op_id], device).values()
    return "\n".join(sorted({" ".join(casts[dtype]) for casts in known if casts.get(dtype)}))
