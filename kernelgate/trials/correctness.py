"""Is a variant right on one case?"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelgate.flags import call_text, signatures
from kernelgate.flags.ops import Case, Op
from kernelgate.status import Status
from kernelgate.trials import ragged, resources, stress
from kernelgate.trials.calls import Call, synchronize, tensors
from kernelgate.trials.numerics import Mismatch
from kernelgate.trials.runs import (
    Blame,
    Run,
    compare,
    compare_gradients,
    gradients,
    is_alive,
    is_tracked,
    random_weights,
    reference,
    run,
    same_bytes,
)

_TWIN = "a ragged twin"


class _ForwardOnly(Mismatch):
    pass


def check(
    op: Op[..., Any],
    variant: str,
    case: Case | str,
    device: torch.device,
    blame: Blame,
    scope: stress.Scope = stress.EVERYTHING,
) -> dict[str, Any]:
    """On random inputs, then on the case's ragged twin, and then on its stress cases."""
    if lacking := signatures.missing(op.variants[variant].function, op.baseline):
        raise TypeError(f"the variant {variant} lacks the baseline's parameter {', '.join(lacking)}")
    # An edge case wins no bucket, so it needn't stand for one.
    is_timed = isinstance(case, str) or call_text.label(case) in map(call_text.label, op.spec.cases)
    with_twin = is_timed and op.spec.bucket is None and _TWIN not in scope.avoid
    try:
        found = _Check(op, variant, device, blame).on(case, with_twin)
        if found["status"] != Status.RIGHT:
            return found
        stressed = stress.check(op, variant, case, device, blame, scope, is_timed=is_timed)
    except stress.BaselineFault as fault:
        return fault.result()
    return found | stressed | {"details": found["details"] | stressed["details"]}


class _Check:
    def __init__(self, op: Op[..., Any], variant: str, device: torch.device, blame: Blame) -> None:
        self.op, self.variant, self.device, self.blame = op, op.variants[variant], device, blame

    def on(self, case: Case | str, with_twin: bool = False) -> dict[str, Any]:
        torch.seed()
        call = Call.make(self.op, case, self.device)
        found: dict[str, Any] = {"bucket": call.run(self.op.bucket)}
        if why := self.op.unidentified(call.args, call.kwargs):
            details = {"unidentified": True}
            return found | {"status": Status.DECLINED, "reason": f"it can't be checked: {why}", "details": details}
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
        right, shapes = found | {"status": Status.RIGHT}, call.shapes()
        del call, second
        twin = self._twin(case, right["bucket"], shapes) if with_twin else None
        return right if twin is None else self._on_twin(twin, right)

    def _on_twin(self, twin: Case | str, right: dict[str, Any]) -> dict[str, Any]:
        """What is left of a right answer, after the same check with ragged sizes."""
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

    def _twin(self, case: Case | str, bucket: str, shapes: list[torch.Size]) -> Case | str | None:
        def is_usable(other: Case | str) -> bool:
            with contextlib.suppress(Exception):  # nobody has promised that the op takes it
                call, accepts = Call.make(self.op, other, self.device), self.variant.accepts
                is_new = call.shapes() != shapes
                if is_new and call.run(self.op.bucket) == bucket and (accepts is None or call.run(accepts)):
                    self._run(self.op.baseline, call.copy())
                    reference(self.op, call, self.device)
                    return True
            return False

        twin = ragged.twin(case, is_usable)
        if not is_alive(self.device):
            raise stress.BaselineFault(_TWIN)
        return twin

    def _examine(self, first: Call, second: Call) -> dict[str, Any]:
        with resources.ops_called() as called:
            baseline = self._run(self.op.baseline, first.copy())
            graphs = resources.compiled_graphs()
            with resources.watch() as kernels:
                got, cold = self._run_variant(first)
        costs = {"kernels": kernels, "torch_compile": resources.compiled_graphs() > graphs}
        costs |= {"calls": sorted({op.name for op in called} - {self.op.name}), "trains": first.needs_gradients()}
        error = compare(self.op, first, got, baseline, self.device)
        del baseline
        kept = [tensor.detach().clone() for tensor in tensors(got.output)]

        # Other data, so that a remembered answer fails; and new memory full of NaN, so that a gap in the output does.
        baseline = self._run(self.op.baseline, second.copy())
        with _poisoned_allocations():
            again, warm = self._run_variant(second)
        error = max(error, compare(self.op, second, again, baseline, self.device))
        if not all(map(same_bytes, kept, tensors(got.output))):
            raise Mismatch("the second call overwrote the first call's output")
        del got, again, baseline, kept

        has_gradients = self._compare_gradients(second)
        return {"error": error, "gradients": has_gradients, "compile_seconds": max(0.0, cold - warm), **costs}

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

    def _compare_gradients(self, call: Call) -> bool:
        """Whether there were gradients to compare. A case that needs none still catches a backward that is wrong."""
        needed = call.needs_gradients()
        if not needed:
            call = call.map(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()))
            if self.op.spec.compare or not self._accepts(call):  # outputs that may differ have no one gradient
                return False
        try:
            baseline = self._run(self.op.baseline, call.copy())
            weights = random_weights(baseline)
            if all(weight is None for weight in weights):
                return False
            with self.blame():
                forward = self._run(self.variant.call, call.copy())
            if not needed:  # a result that the variant computes outside autograd is simply forward only
                weights = [w if is_tracked(r, forward) else None for w, r in zip(weights, forward.results, strict=True)]
            if (expected := gradients(baseline, weights)) is None:
                return False
            with self.blame():
                got = gradients(forward, weights)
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
            w is not None and not is_tracked(r, forward) for w, r in zip(weights, forward.results, strict=True)
        ):
            raise _ForwardOnly("the inputs need gradients, and one of its results has none")
        compare_gradients(self.op, call, got, expected, weights, self.device, needed=needed)
        return True


@contextlib.contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """torch's deterministic mode fills `empty` and its kin with NaN, or with the largest integer."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public setter spends seconds importing Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
