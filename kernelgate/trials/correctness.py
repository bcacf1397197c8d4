"""Is a variant right on one case?"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelgate.flags import call_text, signatures
from kernelgate.flags.ops import Case, Op
from kernelgate.status import Status
from kernelgate.trials import ragged, resources
from kernelgate.trials.calls import Call, fields, leaves, synchronize, tensors
from kernelgate.trials.numerics import Mismatch, require_close, require_same_form

# Marks the code whose failure is the variant's own. Anything else that fails is the op's definition, or the machine.
Blame = Callable[[], contextlib.AbstractContextManager[None]]


class _ForwardOnly(Mismatch):
    pass


class Run(NamedTuple):
    call: Call
    output: Any
    results: list[Any]  # the outputs, then the inputs that the op writes to
    untracked: list[torch.Tensor]  # those inputs, where autograd saw no write


def check(op: Op[..., Any], variant: str, case: Case | str, device: torch.device, blame: Blame) -> dict[str, Any]:
    if lacking := signatures.missing(op.variants[variant].function, op.baseline):
        raise TypeError(f"the variant {variant} lacks the baseline's parameter {', '.join(lacking)}")
    checker = _Check(op, variant, device, blame)
    found = checker.on(case)
    # An op's own classes have cases at their edges, and an edge case wins no bucket.
    is_timed = isinstance(case, str) or call_text.label(case) in map(call_text.label, op.spec.cases)
    if found["status"] == Status.RIGHT and op.spec.bucket is None and is_timed:
        return checker.on_twin(case, found)
    return found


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


class _Check:
    def __init__(self, op: Op[..., Any], variant: str, device: torch.device, blame: Blame) -> None:
        self.op, self.variant, self.device, self.blame = op, op.variants[variant], device, blame

    def on(self, case: Case | str) -> dict[str, Any]:
        torch.seed()
        call = Call.make(self.op, case, self.device)
        found: dict[str, Any] = {"bucket": call.run(self.op.bucket)}
        if not self._accepts(call):
            return found | {"status": Status.DECLINED, "reason": "it doesn't accept these inputs"}
        # An `out` from torch.empty might hold the right answer from before.
        with _poisoned_allocations() if self.op.written else contextlib.nullcontext():
            second = Call.make(self.op, case, self.device)
        try:
            found["details"] = self._examine(call, second)
        except Mismatch as mismatch:
            # Only the op's own cases can demand a backward pass. A recorded call that needs one keeps the baseline.
            is_excused = isinstance(mismatch, _ForwardOnly) and isinstance(case, str)
            return found | {"status": Status.DECLINED if is_excused else Status.WRONG, "reason": str(mismatch)}
        return found | {"status": Status.RIGHT}

    def on_twin(self, case: Case | str, right: dict[str, Any]) -> dict[str, Any]:
        """What is left of a right answer, after the same check with ragged sizes."""
        if (twin := self._twin(case, right["bucket"])) is None:
            return right
        where = f"(with {call_text.label(twin)}, which is in the same bucket)"
        print(f"Checking again {where}", file=sys.stderr, flush=True)  # in case the process dies or hangs
        try:
            found = self.on(twin)
        except Exception as error:
            error.add_note(where)
            raise
        if found["status"] == Status.WRONG:
            return found | {"reason": f"{found['reason']} {where}"}
        return right | {"details": right["details"] | {"twin": call_text.label(twin)}}

    def _twin(self, case: Case | str, bucket: str) -> Case | str | None:
        shapes = [tensor.shape for tensor in tensors(Call.make(self.op, case, self.device))]

        def is_usable(other: Case | str) -> bool:
            with contextlib.suppress(Exception):  # nobody has promised that the op takes it
                call, accepts = Call.make(self.op, other, self.device), self.variant.accepts
                is_new = [tensor.shape for tensor in tensors(call)] != shapes
                if is_new and call.run(self.op.bucket) == bucket and (accepts is None or call.run(accepts)):
                    self._run(self.op.baseline, call.copy())
                    reference(self.op, call, self.device)
                    return True
            return False

        twin = ragged.twin(case, is_usable)
        try:
            synchronize(self.device)
        except RuntimeError:  # the baseline failed an assertion on the GPU, and nothing more can run
            return None
        return twin

    def _examine(self, first: Call, second: Call) -> dict[str, Any]:
        baseline = self._run(self.op.baseline, first.copy())
        graphs = resources.compiled_graphs()
        with resources.watch() as kernels:
            got, cold = self._run_variant(first)
        costs = {"kernels": kernels, "torch_compile": resources.compiled_graphs() > graphs}
        error = self._compare(first, got, baseline)
        del baseline
        kept = [tensor.detach().clone() for tensor in tensors(got.output)]

        # Other data, so that a remembered answer fails; and new memory full of NaN, so that a gap in the output does.
        baseline = self._run(self.op.baseline, second.copy())
        with _poisoned_allocations():
            again, warm = self._run_variant(second)
        error = max(error, self._compare(second, again, baseline))
        if not all(map(_same_bytes, kept, tensors(got.output))):
            raise Mismatch("the second call overwrote the first call's output")
        del got, again, baseline, kept

        gradients = self._compare_gradients(second)
        return {"error": error, "gradients": gradients, "compile_seconds": max(0.0, cold - warm), **costs}

    def _accepts(self, call: Call) -> bool:
        with self.blame():
            return self.variant.accepts is None or bool(call.run(self.variant.accepts))

    def _run(self, function: Callable[..., Any], call: Call) -> Run:
        return run(self.op, function, call, self.device)

    def _run_variant(self, call: Call) -> tuple[Run, float]:
        own = call.copy()
        synchronize(self.device)
        with self.blame():
            start = time.perf_counter()
            got = self._run(self.variant.call, own)
            return got, time.perf_counter() - start

    def _compare(self, call: Call, got: Run, baseline: Run) -> float:
        written = {tensor.untyped_storage().data_ptr() for tensor in got.call.mutable(self.op)}
        for name, before, after, expected in zip(
            call.names(self.op), tensors(call), tensors(got.call), tensors(baseline.call), strict=True
        ):
            if after.untyped_storage().data_ptr() in written:
                continue
            if not _same_bytes(before, expected):
                raise ValueError(f"the baseline changes its argument {name}; name it in the op's mutates=")
            if not _same_bytes(before, after):
                raise Mismatch(f"it changed its argument {name}, which the op doesn't declare in mutates=")
        if len(got.results) != len(baseline.results) or _nesting(got.output) != _nesting(baseline.output):
            raise Mismatch(f"it returns {_nesting(got.output)}, and the baseline {_nesting(baseline.output)}")
        if _returned_inputs(got) != _returned_inputs(baseline):
            raise Mismatch("of it and the baseline, only one returns the very input that it writes to")

        right = reference(self.op, call, self.device)
        outputs = len(leaves(got.output))
        if len(right.results) != len(got.results):
            raise ValueError("the reference returns another number of values than the baseline")
        for position, before in enumerate(call.mutable(self.op), outputs):
            ignored = _same_bytes(before.to(right.results[position].dtype), right.results[position])
            if ignored and not _repeats(baseline, position) and not _same_bytes(before, baseline.results[position]):
                raise ValueError("the reference must write to its inputs as the baseline does")
        errors = [0.0]
        for position, triple in enumerate(zip(got.results, baseline.results, right.results, strict=True)):
            what = (
                "an input that it writes"
                if position >= outputs
                else f"output {position}"
                if outputs > 1
                else "the output"
            )
            if position >= outputs and _repeats(got, position):
                continue  # so a reference needn't write to an `out` that is also returned
            if self.op.spec.compare and position < outputs:
                require_same_form(what, *triple[:2])
            else:
                errors.append(require_close(what, triple[0], triple[1], triple[2], self.op.spec.tolerance))
        if self.op.spec.compare:
            try:
                verdict = self.op.spec.compare(got.output, right.output)
            except AssertionError as error:
                raise Mismatch(f"the op's compare failed: {error}") from None
            if verdict is not None and not verdict:
                raise Mismatch("the op's compare returned False")
        return max(errors)

    def _compare_gradients(self, call: Call) -> bool:
        """Whether there were gradients to compare. A case that needs none still catches a backward that is wrong."""
        needed = any(tensor.requires_grad for tensor in tensors(call))
        if not needed:
            call = call.map(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()))
            if self.op.spec.compare or not self._accepts(call):  # outputs that may differ have no one gradient
                return False
        try:
            baseline = self._run(self.op.baseline, call.copy())
            weights = [
                torch.randn_like(result) if _tracked(result, baseline) and not _repeats(baseline, position) else None
                for position, result in enumerate(baseline.results)
            ]
            if all(weight is None for weight in weights):
                return False
            with self.blame():
                forward = self._run(self.variant.call, call.copy())
            if not needed:  # a result that the variant computes outside autograd is simply forward only
                weights = [w if _tracked(r, forward) else None for w, r in zip(weights, forward.results, strict=True)]
            if (expected := _gradients(baseline, weights)) is None:
                return False
            with self.blame():
                got = _gradients(forward, weights)
                synchronize(self.device)
        except Exception:
            if needed:
                raise
            synchronize(self.device)
            return False
        if got is None:
            if needed:
                raise _ForwardOnly("the inputs need gradients, and its output has none")
            return False
        if needed and any(
            w is not None and not _tracked(r, forward) for w, r in zip(weights, forward.results, strict=True)
        ):
            raise _ForwardOnly("the inputs need gradients, and one of its results has none")
        wanted = _gradients(reference(self.op, call, self.device), weights) or expected
        for name, mine, theirs, right in zip(call.names(self.op), got, expected, wanted, strict=True):
            if mine is None and theirs is not None and needed:
                raise Mismatch(f"it gives no gradient for {name}")
            if mine is not None:
                theirs = torch.zeros_like(mine) if theirs is None else theirs
                what = f"the gradient of {name}"
                require_close(what, mine, theirs, theirs if right is None else right, self.op.spec.tolerance)
        return True


def _tracked(result: Any, run: Run) -> bool:
    """Whether autograd knows how a result came about."""
    is_differentiable = isinstance(result, torch.Tensor) and result.requires_grad
    return is_differentiable and not any(result is tensor for tensor in run.untracked)


def _repeats(run: Run, position: int) -> bool:
    """Whether a written input is among the results already, as an output or as another input."""
    return position >= len(leaves(run.output)) and any(run.results[position] is one for one in run.results[:position])


def _returned_inputs(run: Run) -> list[tuple[int, int]]:
    """Which outputs lie in which of the written inputs."""
    return [
        (position, which)
        for which, written in enumerate(run.results[len(leaves(run.output)) :])
        for position, output in enumerate(tensors(run.output))
        if written.numel() and output.untyped_storage().data_ptr() == written.untyped_storage().data_ptr()
    ]


def _gradients(run: Run, weights: list[torch.Tensor | None]) -> list[torch.Tensor | None] | None:
    pairs = [
        (result, weight.to(result))
        for result, weight in zip(run.results, weights, strict=True)
        if weight is not None and _tracked(result, run)
    ]
    if not pairs:
        return None
    inputs = tensors(run.call)
    outputs, cotangents = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], cotangents, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _nesting(value: Any) -> str:
    if (named := fields(value)) is not None:
        kind = "" if isinstance(value, dict) else type(value).__name__
        return kind + "{" + ", ".join(f"{key}: {_nesting(item)}" for key, item in named.items()) + "}"
    return f"({', '.join(map(_nesting, value))})" if isinstance(value, tuple | list) else "one value"


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return a.shape == b.shape and (a.numel() == 0 or torch.equal(raw(a), raw(b)))


@contextlib.contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """torch's deterministic mode fills `empty` and its kin with NaN, or with the largest integer."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public setter spends seconds importing Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
