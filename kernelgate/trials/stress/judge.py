"""Runs a stress case with the baseline and with a variant, and compares what they give."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from kernelgate.flags.ops import Op
from kernelgate.status import Status
from kernelgate.trials import numerics, runs
from kernelgate.trials.calls import Call, leaves, synchronize, tensors, wider
from kernelgate.trials.numerics import Errors, Mismatch, is_inexact
from kernelgate.trials.runs import Blame, Draw, Gradients, Run
from kernelgate.trials.stress.agreement import Bar, Uncoped
from kernelgate.trials.stress.case import Magnitude, Stress

_UNKNOWN = Errors(0.0, 0.0, 0.0, 0)
_GRADIENT = "the gradient of"
_DRAWS = 6


class StressMismatch(Mismatch):
    def __init__(self, stress: Stress, mismatch: Mismatch) -> None:
        super().__init__(f"{mismatch} ({stress})")
        self.kind, self.label = stress.kind, stress.label


class BaselineFault(Exception):
    """The baseline failed an assertion on the GPU, so this process can run nothing more. Its argument is the label."""

    def result(self) -> dict[str, Any]:
        """Asks for the check to be made again in a new process, without that case."""
        reason = f"the baseline failed an assertion on the GPU with {self}"
        return {"status": Status.UNKNOWN, "reason": reason, "foreseen": True, "avoid": str(self)}


class Outcome(NamedTuple):
    run: Run
    gradients: Gradients | None
    is_intact: bool = False  # its arguments were seen to be unchanged

    def values(self, op: Op[..., Any]) -> dict[str, Any]:
        """All that is compared by number, under its name in a message."""
        outputs = len(leaves(self.run.output))
        found = {
            f"{what}#{at}": self.run.results[at]
            for at, what in runs.described(self.run)
            if at >= outputs or not op.spec.compare
        }
        if self.gradients is not None:
            named = zip(self.run.call.names(op), tensors(self.run.call), self.gradients, strict=True)
            for at, (name, tensor, gradient) in enumerate(named):
                if tensor.requires_grad:
                    found[f"{_GRADIENT} {name}#{at}"] = torch.zeros_like(tensor) if gradient is None else gradient
        return found


class Judge:
    """For one variant and one ordinary case. `avoid` names the stress cases that the baseline doesn't survive."""

    def __init__(
        self, op: Op[..., Any], variant: str, ordinary: Call, device: torch.device, blame: Blame, avoid: Collection[str]
    ) -> None:
        self.op, self.variant, self.device, self.blame = op, op.variants[variant], device, blame
        self._ordinary, self._avoid, self._size = ordinary, avoid, ""
        self.counted: Counter[str] = Counter()
        self._draw: Draw = torch.randn_like

    def on(self, ordinary: Call, size: str) -> "Judge":
        """For the same case at another size. What it counts is counted here too."""
        other = copy.copy(self)
        vars(other).pop("_usual", None)
        other._ordinary, other._size = ordinary, size
        return other

    def accepts(self, call: Call) -> bool:
        with contextlib.suppress(Exception):  # a lookup would run the baseline
            return self.variant.accepts is None or bool(call.run(self.variant.accepts))
        return False

    def avoids(self, label: str) -> bool:
        return label in self._avoid

    def test(self, stress: Stress) -> bool:
        """Whether the case counted. Raises StressMismatch, or whatever the variant raises."""
        if self.avoids(stress.label) or not self.accepts(stress.call):
            return False
        stress = stress._replace(size=stress.size or self._size)
        try:
            try:
                self._try(stress)
            except Mismatch:
                self._require_no_luck(stress)
                raise
        except Uncoped:
            return False
        except Mismatch as mismatch:
            raise StressMismatch(stress, mismatch) from None
        self.counted[stress.kind] += 1
        return True

    def _try(self, stress: Stress) -> None:
        with self.excused(stress.label):
            baseline, weights = self._observe(self.op.baseline, stress, None)
        try:
            with self.blame(str(stress)):
                got, _ = self._observe(self.variant.call, stress, weights)
        except Mismatch:
            raise
        except Exception as error:
            error.add_note(f"({stress})")
            raise
        self._compare(stress, got, baseline, weights, self._usual)

    def _require_no_luck(self, stress: Stress) -> None:
        """Raises Uncoped unless the baseline copes with other incoming gradients too.

        Where a function saturates, one row may make up a whole gradient. Each side's error is then a single random
        number, and the baseline's is sometimes small by chance.
        """
        if stress.magnitude in (Magnitude.ENLARGED, Magnitude.SHIFTED) and stress.call.needs_gradients():
            for _ in range(_DRAWS):
                with contextlib.suppress(Mismatch):
                    self._try(stress)

    @contextlib.contextmanager
    def excused(self, label: str) -> Iterator[None]:
        """Around the op's own code, of which nobody has promised that it takes a stress case. Raises Uncoped."""
        try:
            yield
            synchronize(self.device)
        except Exception as error:
            if runs.is_out_of_memory(error) or isinstance(error, BaselineFault):
                raise
            raise (Uncoped() if runs.is_alive(self.device) else BaselineFault(label)) from None

    def _start(self, function: Callable[..., Any], call: Call) -> Run:
        return start_seeded(self.op, function, self.device, call)

    def _observe(
        self, function: Callable[..., Any], stress: Stress, weights: Gradients | None
    ) -> tuple[Outcome, Gradients]:
        """The baseline goes first, and draws the incoming gradients.

        On a GPU that checks share, each wait costs a turn of all the others, so one answers several questions.
        """
        run, is_variant = functools.partial(self._start, function), weights is not None
        with stress.context():
            ran, found = stress.forward(run, stress.call), None
            if weights is None:
                weights = self._weights(stress, ran)
            if any(weight is not None for weight in weights) and len(weights) == len(ran.results):
                own = copy.deepcopy(weights)  # with their strides
                kept = (
                    [tensor.detach().clone() for tensor in tensors(ran.results)] if ran.call is not stress.call else []
                )
                found = stress.backward(run, ran, own)
                if not runs.all_same_bytes(tensors([weights, kept]), tensors([own, ran.results if kept else []])):
                    if runs.all_same_bytes(tensors(weights), tensors(own)):
                        raise Mismatch("its backward pass changed its output")
                    raise Mismatch("its backward pass changed the incoming gradient, which other layers may share")
        is_copy = is_variant and ran.call is not stress.call
        is_intact = is_copy and not runs.changed_argument(self.op, stress.call, ran.call)
        synchronize(self.device)
        return Outcome(ran, found, is_intact), weights

    def _weights(self, stress: Stress, ran: Run) -> Gradients:
        if "gradients" in self.op.spec.unchecked or not stress.call.needs_gradients():
            return []
        weights = runs.random_weights(ran, self._draw)
        if stress.incoming is None:
            return weights
        return [None if weight is None else stress.incoming(at, weight) for at, weight in enumerate(weights)]

    def _compare(
        self, stress: Stress, got: Outcome, baseline: Outcome, weights: Gradients, usual: dict[str, Errors]
    ) -> None:
        op, call = self.op, stress.call
        try:
            runs.require_same_structure(op, got.run.call if got.is_intact else call, got.run, baseline.run)
        except Mismatch:
            if runs.changed_argument(op, call, baseline.run.call):
                raise Uncoped from None
            raise
        runs.require_same_memory(op, got.run, baseline.run)

        def reference(inputs: Call, incoming: Gradients = weights) -> Outcome:
            with self.excused(stress.label):
                return self._reference(inputs, incoming)

        right = functools.cache(lambda: reference(call.widened()))
        nudged = functools.cache(lambda: reference(_nudged(call, self._draw)).values(op))
        unspoilt = functools.cache(lambda: [reference(*one).values(op) for one in _unspoilt(call, weights, self._draw)])
        mine, theirs = got.values(op), baseline.values(op)
        if op.spec.compare and not self._require_accepted(got.run, baseline.run, right):
            theirs = Outcome(baseline.run, None).values(op)  # outputs that may differ have no one gradient
        for key, expected in theirs.items():
            what, own = key.partition("#")[0], usual.get(key, _UNKNOWN)
            bar = Bar(what, own, stress.magnitude, op.spec.tolerance, is_gradient=what.startswith(_GRADIENT))
            if key not in mine:
                raise Mismatch(f"{bar.what} is missing")
            if not bar.is_met_by_both(mine[key], expected):
                if bar.is_gradient and _has_nan(baseline.run.results):
                    _require_some_nan(bar.what, mine[key], expected)  # the rest is no derivative of anything
                    continue
                bar.require_met(
                    mine[key],
                    expected,
                    right().values(op).get(key, expected),
                    functools.partial(lambda key, otherwise: nudged().get(key, otherwise), key, expected),
                    functools.partial(lambda key: [each[key] for each in unspoilt() if key in each], key),
                )

    def _require_accepted(self, got: Run, baseline: Run, right: Callable[[], Outcome]) -> bool:
        """By the op's own `compare`. Says whether both sides also made the same choices, such as indices."""
        pairs = list(zip(leaves(got.output), leaves(baseline.output), strict=True))
        for mine, theirs in pairs:
            numerics.require_same_form("the output", mine, theirs)
            _require_some_nan("the output", mine, theirs)
        differing = [mine for mine, theirs in pairs if not (torch.is_tensor(mine) and runs.same_bytes(mine, theirs))]
        if differing:
            expected = right().run
            with self.excused("the op's compare"):
                runs.require_accepted(self.op, baseline, expected)
            runs.require_accepted(self.op, got, expected)
        return not differing or (all(map(is_inexact, differing)) and not self._differ_beyond_rounding(got, baseline))

    def _differ_beyond_rounding(self, got: Run, baseline: Run) -> bool:
        """Whether the outputs differ by more than rounding, as two valid orders of the same values would."""
        bar = Bar("the output", _UNKNOWN, Magnitude.SAME, None)
        return not all(map(bar.is_met_by_both, leaves(got.output), leaves(baseline.output)))

    def _reference(self, widened: Call, weights: Gradients) -> Outcome:
        ran = self._start(self.op.spec.reference or self.op.baseline, widened)
        # A reference for an op's own `compare` may return other things than the baseline does.
        has_gradients = len(weights) == len(ran.results) and not self.op.spec.compare
        return Outcome(ran, runs.gradients(ran, weights) if has_gradients else None)

    @functools.cached_property
    def _usual(self) -> dict[str, Errors]:
        """The baseline's errors on the ordinary case, and the sizes of its results."""
        with contextlib.suppress(Uncoped), self.excused("the ordinary case"):
            baseline, weights = self._observe(self.op.baseline, Stress("", "", self._ordinary), None)
            right = self._reference(self._ordinary.widened(), weights).values(self.op)
            return {
                key: numerics.errors(value, right.get(key, value).to(value.device))
                for key, value in baseline.values(self.op).items()
                if is_inexact(value)
            }
        return {}


def start_seeded(op: Op[..., Any], function: Callable[..., Any], device: torch.device, call: Call) -> Run:
    """Each side draws the same random numbers, if the op draws any."""
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(1)
    try:
        return runs.start(op, function, call)
    finally:
        generator.set_state(state)  # or later inputs and incoming gradients would all be the same numbers


def _nudged(call: Call, draw: Draw) -> Call:
    """Widened, and with each number moved as if it had been rounded in the arithmetic that kernels use."""

    def nudge(tensor: torch.Tensor) -> torch.Tensor:
        if not is_inexact(tensor):
            return tensor.detach().clone()
        wide = tensor.detach().to(wider(tensor.dtype))
        step = torch.finfo(tensor.dtype if tensor.itemsize >= 4 else torch.float32).eps
        return (wide * (1 + step * draw(wide))).requires_grad_(tensor.requires_grad)

    return call.map(nudge)


def _unspoilt(call: Call, weights: Gradients, draw: Draw) -> list[tuple[Call, Gradients]]:
    """Twice, with other random numbers each time in place of NaNs and infinities. Nothing, if there are none."""
    if all(tensor.float().isfinite().all() for tensor in tensors([call, weights]) if tensor.is_floating_point()):
        return []

    def mended(tensor: torch.Tensor, sign: int) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        fill = sign * (2 + 4 * torch.special.ndtr(draw(tensor)))
        return tensor.detach().where(tensor.isfinite(), fill).requires_grad_(tensor.requires_grad)

    return [
        (
            call.widened().map(functools.partial(mended, sign=sign)),
            [w if w is None else mended(w, sign) for w in weights],
        )
        for sign in (1, -1)
    ]


def _has_nan(results: object) -> bool:
    return any(bool((tensor != tensor).any()) for tensor in tensors(results) if is_inexact(tensor))


def _require_some_nan(what: str, got: Any, baseline: Any) -> None:
    if is_inexact(got) and _has_nan(baseline) and got.to(wider(got.dtype)).isfinite().all():
        raise Mismatch(f"{what} has no NaN, and the baseline's has")
