"""One run of a function on a call, and how its results compare with the baseline's and the reference's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelgate.flags.ops import Op
from kernelgate.trials.calls import Call, fields, leaves, synchronize, tensors
from kernelgate.trials.numerics import Mismatch, require_close, require_same_form


class Run(NamedTuple):
    call: Call
    output: Any
    results: list[Any]  # the outputs, then the inputs that the op writes to
    untracked: list[torch.Tensor]  # those inputs, where autograd saw no write


def run(op: Op[..., Any], function: Callable[..., Any], call: Call, device: torch.device) -> Run:
    mutable = call.mutable(op)
    # Autograd refuses a write to a leaf, so the op writes to a copy that leads back to it.
    given = call.map(lambda t: t.clone() if t.requires_grad and any(t is other for other in mutable) else t)
    written = [(tensor, tensor.grad_fn) for tensor in given.mutable(op)]
    output = given.run(function)
    synchronize(device)
    untracked = [tensor for tensor, node in written if tensor.grad_fn is node]
    return Run(call, output, [*leaves(output), *(tensor for tensor, _ in written)], untracked)


def reference(op: Op[..., Any], call: Call, device: torch.device) -> Run:
    try:
        return run(op, op.spec.reference or op.baseline, call.widened(), device)
    except (RuntimeError, TypeError, AssertionError) as error:
        if op.spec.reference or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"the baseline fails in higher precision ({error}); give the op a reference=") from error


def compare(op: Op[..., Any], call: Call, got: Run, baseline: Run, device: torch.device) -> float:
    """The largest error in what a variant made of `call`. Raises Mismatch."""
    written = {tensor.untyped_storage().data_ptr() for tensor in got.call.mutable(op)}
    for name, before, after, expected in zip(
        call.names(op), tensors(call), tensors(got.call), tensors(baseline.call), strict=True
    ):
        if after.untyped_storage().data_ptr() in written:
            continue
        if not same_bytes(before, expected):
            raise ValueError(f"the baseline changes its argument {name}; name it in the op's mutates=")
        if not same_bytes(before, after):
            raise Mismatch(f"it changed its argument {name}, which the op doesn't declare in mutates=")
    if len(got.results) != len(baseline.results) or _nesting(got.output) != _nesting(baseline.output):
        raise Mismatch(f"it returns {_nesting(got.output)}, and the baseline {_nesting(baseline.output)}")
    if _returned_inputs(got) != _returned_inputs(baseline):
        raise Mismatch("of it and the baseline, only one returns the very input that it writes to")

    right = reference(op, call, device)
    outputs = len(leaves(got.output))
    if len(right.results) != len(got.results):
        raise ValueError("the reference returns another number of values than the baseline")
    for position, before in enumerate(call.mutable(op), outputs):
        ignored = same_bytes(before.to(right.results[position].dtype), right.results[position])
        if ignored and not repeats(baseline, position) and not same_bytes(before, baseline.results[position]):
            raise ValueError("the reference must write to its inputs as the baseline does")
    errors = [0.0]
    for position, triple in enumerate(zip(got.results, baseline.results, right.results, strict=True)):
        what = (
            "an input that it writes" if position >= outputs else f"output {position}" if outputs > 1 else "the output"
        )
        if position >= outputs and repeats(got, position):
            continue  # so a reference needn't write to an `out` that is also returned
        if op.spec.compare and position < outputs:
            require_same_form(what, *triple[:2])
        else:
            errors.append(require_close(what, triple[0], triple[1], triple[2], op.spec.tolerance))
    if op.spec.compare:
        try:
            verdict = op.spec.compare(got.output, right.output)
        except AssertionError as error:
            raise Mismatch(f"the op's compare failed: {error}") from None
        if verdict is not None and not verdict:
            raise Mismatch("the op's compare returned False")
    _compare_memory(op, got, baseline)
    return max(errors)


def _compare_memory(op: Op[..., Any], got: Run, baseline: Run) -> None:
    """The same values aren't enough for a caller who goes on to write to an output, or to `view` it."""
    inputs = list(zip(got.call.names(op), tensors(got.call), tensors(baseline.call), strict=True))
    for mine, theirs in zip(tensors(got.output), tensors(baseline.output), strict=True):
        for name, my_input, their_input in inputs:
            if _shares(mine, my_input) and not _shares(theirs, their_input):
                raise Mismatch(f"it returns a view of its argument {name}, and the baseline a new tensor")
        if theirs.is_contiguous() and not mine.is_contiguous() and not op.spec.any_layout:
            raise Mismatch(
                f"it returns a tensor with strides {list(mine.stride())}, and the baseline a contiguous one;"
                " if callers don't mind, give the op any_layout=True"
            )


def repeats(run: Run, position: int) -> bool:
    """Whether a written input is among the results already, as an output or as another input."""
    return position >= len(leaves(run.output)) and any(run.results[position] is one for one in run.results[:position])


def _returned_inputs(run: Run) -> list[tuple[int, int]]:
    """Which outputs lie in which of the written inputs."""
    return [
        (position, which)
        for which, written in enumerate(run.results[len(leaves(run.output)) :])
        for position, output in enumerate(tensors(run.output))
        if _shares(written, output)
    ]


def _shares(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.numel() > 0 and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _nesting(value: Any) -> str:
    if (named := fields(value)) is not None:
        kind = "" if isinstance(value, dict) else type(value).__name__
        return kind + "{" + ", ".join(f"{key}: {_nesting(item)}" for key, item in named.items()) + "}"
    return f"({', '.join(map(_nesting, value))})" if isinstance(value, tuple | list) else "one value"


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return a.shape == b.shape and (a.numel() == 0 or torch.equal(raw(a), raw(b)))
