"""One run of a function on a call, and how its results compare with the baseline's and the reference's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from kernelgate.flags.ops import Op
from kernelgate.trials.calls import Call, fields, leaves, synchronize, tensors
from kernelgate.trials.numerics import Mismatch, require_close, require_same_form

Gradients = list[torch.Tensor | None]
Draw = Callable[[torch.Tensor], torch.Tensor]  # normal random numbers, in a tensor like this one
# Marks the code whose failure is the variant's own. Anything else that fails is the op's definition, or the machine.
# It may be given a note, which follows the reason if the process dies or hangs there.
Blame = Callable[..., AbstractContextManager[object]]

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Run(NamedTuple):
    call: Call
    output: Any
    results: list[Any]  # the outputs, then the inputs that the op writes to
    untracked: list[torch.Tensor]  # those inputs, where autograd saw no write


def run(op: Op[..., Any], function: Callable[..., Any], call: Call, device: torch.device) -> Run:
    ran = start(op, function, call)
    synchronize(device)
    return ran


def start(op: Op[..., Any], function: Callable[..., Any], call: Call) -> Run:
    """`run`, without waiting for the device."""
    mutable = call.mutable(op)
    # Autograd refuses a write to a leaf, so the op writes to a copy that leads back to it.
    given = call
    for tensor in mutable:
        given = given.replace(tensor, tensor.clone()) if tensor.requires_grad else given
    written = [(tensor, tensor.grad_fn) for tensor in given.mutable(op)]
    output = given.run(function)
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
    if name := changed_argument(op, call, baseline.call):
        raise ValueError(f"the baseline changes its argument {name}; name it in the op's mutates=")
    require_same_structure(op, call, got, baseline)
    right = reference(op, call, device)
    outputs = len(leaves(got.output))
    if len(right.results) != len(got.results):
        raise ValueError("the reference returns another number of values than the baseline")
    for position, before in enumerate(call.mutable(op), outputs):
        ignored = same_bytes(before.to(right.results[position].dtype), right.results[position])
        if ignored and not repeats(baseline, position) and not same_bytes(before, baseline.results[position]):
            raise ValueError("the reference must write to its inputs as the baseline does")
    errors = [0.0]
    for position, what in described(got):
        mine, theirs = got.results[position], baseline.results[position]
        if op.spec.compare and position < outputs:
            require_same_form(what, mine, theirs)
        else:
            errors.append(require_close(what, mine, theirs, right.results[position], op.spec.tolerance))
    require_accepted(op, got, right)
    require_same_memory(op, got, baseline)
    return max(errors)


def compare_gradients(
    op: Op[..., Any],
    call: Call,
    got: Gradients,
    baseline: Gradients,
    weights: Gradients,
    device: torch.device,
    *,
    needed: bool,
) -> None:
    """Raises Mismatch. Unless they are `needed`, a variant may leave some out."""
    wanted = gradients(reference(op, call, device), weights) or baseline
    for name, mine, theirs, right in zip(call.names(op), got, baseline, wanted, strict=True):
        if mine is None and theirs is not None and needed:
            raise Mismatch(f"it gives no gradient for {name}")
        if mine is not None:
            theirs = torch.zeros_like(mine) if theirs is None else theirs
            require_close(
                f"the gradient of {name}", mine, theirs, theirs if right is None else right, op.spec.tolerance
            )


def described(run: Run) -> list[tuple[int, str]]:
    """Each result's position and its name in a message. A reference needn't write to an `out` that is also returned."""
    outputs = len(leaves(run.output))
    return [
        (at, "an input that it writes" if at >= outputs else f"output {at}" if outputs > 1 else "the output")
        for at in range(len(run.results))
        if not repeats(run, at)
    ]


def require_same_structure(op: Op[..., Any], call: Call, got: Run, baseline: Run) -> None:
    """The same arguments written and left alone, and the same nesting of results."""
    if got.call is not call and (name := changed_argument(op, call, got.call)):
        raise Mismatch(f"it changed its argument {name}, which the op doesn't declare in mutates=")
    if len(got.results) != len(baseline.results) or _nesting(got.output) != _nesting(baseline.output):
        nestings = f"it returns {_nesting(got.output)}, and the baseline {_nesting(baseline.output)}"
        raise Mismatch(nestings, "its results are nested otherwise than the baseline's")
    if _returned_inputs(got) != _returned_inputs(baseline):
        raise Mismatch("of it and the baseline, only one returns the very input that it writes to")


def changed_argument(op: Op[..., Any], before: Call, after: Call) -> str | None:
    """The first that differs, of those that the op isn't said to write to."""
    written = {tensor.untyped_storage().data_ptr() for tensor in after.mutable(op)}
    kept = [
        (name, old, new)
        for name, old, new in zip(before.names(op), tensors(before), tensors(after), strict=True)
        if new.untyped_storage().data_ptr() not in written
    ]
    if all_same_bytes([old for _, old, _ in kept], [new for _, _, new in kept]):
        return None
    return next(name for name, old, new in kept if not same_bytes(old, new))


def require_accepted(op: Op[..., Any], got: Run, right: Run) -> None:
    """By the op's own `compare`, if it has one."""
    if op.spec.compare:
        try:
            verdict = op.spec.compare(got.output, right.output)
        except AssertionError as error:
            raise Mismatch(f"the op's compare failed: {error}", "the op's compare failed") from None
        if verdict is not None and not verdict:
            raise Mismatch("the op's compare returned False")


def require_same_memory(op: Op[..., Any], got: Run, baseline: Run) -> None:
    """The same values aren't enough for a caller who goes on to write to an output, or to `view` it."""
    inputs = list(zip(got.call.names(op), tensors(got.call), tensors(baseline.call), strict=True))
    for mine, theirs in zip(tensors(got.output), tensors(baseline.output), strict=True):
        for name, my_input, their_input in inputs:
            if shares(mine, my_input) and not shares(theirs, their_input):
                raise Mismatch(f"it returns a view of its argument {name}, and the baseline a new tensor")
        if theirs.is_contiguous() and not mine.is_contiguous() and not op.spec.any_layout:
            raise Mismatch(
                f"it returns a tensor with strides {list(mine.stride())}, and the baseline a contiguous one;"
                " if callers don't mind, give the op any_layout=True"
            )


def is_alive(device: torch.device) -> bool:
    """After a failed assertion or a bad access on a GPU, nothing more can run there."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def is_out_of_memory(error: Exception) -> bool:
    signs = ("allocate memory", "out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def is_tracked(result: Any, run: Run) -> bool:
    """Whether autograd knows how a result came about."""
    is_differentiable = isinstance(result, torch.Tensor) and result.requires_grad
    return is_differentiable and not any(result is tensor for tensor in run.untracked)


def random_weights(run: Run, draw: Draw = torch.randn_like) -> Gradients:
    """An incoming gradient for each result that takes one."""
    return [
        draw(result) if is_tracked(result, run) and not repeats(run, position) else None
        for position, result in enumerate(run.results)
    ]


def gradients(run: Run, weights: Gradients, **options: bool) -> Gradients | None:
    """One for each tensor in the call, or None if no result has any. `options` go to `torch.autograd.grad`."""
    pairs = [
        (result, weight.to(result))
        for result, weight in zip(run.results, weights, strict=True)
        if weight is not None and is_tracked(result, run)
    ]
    if not pairs:
        return None
    inputs = tensors(run.call)
    outputs, incoming = zip(*pairs, strict=True)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, incoming, allow_unused=True, **options))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def repeats(run: Run, position: int) -> bool:
    """Whether a written input is among the results already, as an output or as another input."""
    return position >= len(leaves(run.output)) and any(run.results[position] is one for one in run.results[:position])


def _returned_inputs(run: Run) -> list[tuple[int, int]]:
    """Which outputs lie in which of the written inputs."""
    return [
        (position, which)
        for which, written in enumerate(run.results[len(leaves(run.output)) :])
        for position, output in enumerate(tensors(run.output))
        if shares(written, output)
    ]


def shares(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.numel() > 0 and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _nesting(value: Any) -> str:
    if (named := fields(value)) is not None:
        kind = "" if isinstance(value, dict) else type(value).__name__
        return kind + "{" + ", ".join(f"{key}: {_nesting(item)}" for key, item in named.items()) + "}"
    return f"({', '.join(map(_nesting, value))})" if isinstance(value, tuple | list) else "one value"


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all_same_bytes([a], [b])


def all_same_bytes(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    """With one wait for the device. On a GPU that checks share, each wait costs a turn of all the others."""
    if [(t.shape, t.dtype) for t in these] != [(t.shape, t.dtype) for t in those]:
        return False
    answers = [(_bits(a) == _bits(b)).all() for a, b in zip(these, those, strict=True)]
    on_gpu = [answer for answer in answers if not answer.is_cpu]
    return all(answer for answer in answers if answer.is_cpu) and (not on_gpu or all(torch.stack(on_gpu).tolist()))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_BITS[tensor.itemsize])
