"""Whether one result of a stress case is right. Such inputs are hard for any code, so the baseline sets the bar."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelgate.trials import numerics
from kernelgate.trials.calls import wider
from kernelgate.trials.numerics import SLACK, Errors, Mismatch, errors, is_inexact
from kernelgate.trials.runs import same_bytes
from kernelgate.trials.stress.case import Magnitude

# A check compares thousands of results, and an honest variant must pass them all. Real faults are far over these.
_MARGIN_WIDE, _MARGIN_NARROW = 10, 2
# Times the change that one rounding of each input makes to the right answer.
_CONDITIONING = 32
_SHRUNK = 2**-10  # of its ordinary size, down to which an output of enlarged inputs is judged on its own scale


class Uncoped(Exception):
    """The baseline fails on a stress case, or disagrees with the reference. The case then says nothing."""


@dataclass
class Bar:
    """What a result is held to."""

    what: str
    usual: Errors  # the baseline's, on the ordinary case
    magnitude: Magnitude
    tolerance: float | None
    is_gradient: bool = False

    def is_met_by_both(self, got: Any, baseline: Any) -> bool:
        """Whether the two sides agree so well that no reference is needed."""
        numerics.require_same_form(self.what, got, baseline)
        if not isinstance(got, Tensor | float):
            return bool(got == baseline)
        got, baseline = numerics.as_tensor(got), numerics.as_tensor(baseline)
        if not is_inexact(got):
            return torch.equal(got, baseline)
        if self.tolerance == 0 and same_bytes(got, baseline):  # elsewhere it would mostly be a wasted wait for the GPU
            return True
        return self._is_small(self._errors(got, baseline), got.dtype)

    def require_met(
        self,
        got: Any,
        baseline: Any,
        reference: Any,
        nudged: Callable[[], Any],
        unspoilt: Callable[[], Sequence[Any]],
    ) -> None:
        """Raises Mismatch or Uncoped.

        nudged: the reference, with each input moved by a rounding error.
        unspoilt: the reference, with one set of numbers or another in place of the inputs' NaNs and infinities.
        """
        if not isinstance(got, Tensor | float):
            if baseline != reference:
                raise Uncoped
            numerics.require_close(self.what, got, baseline, reference, None)
            return
        got, baseline, reference = (numerics.as_tensor(value) for value in (got, baseline, reference))
        if (reference := reference.to(got.device)).shape != got.shape:
            raise Uncoped
        if not is_inexact(got):
            if (baseline != reference).any():
                raise Uncoped
            numerics.require_close(self.what, got, baseline, reference, None)
            return

        dtype = got.dtype
        mine, theirs, right = (value.to(wider(dtype)) for value in (got, baseline, reference))
        rounded = reference.to(dtype).to(right.dtype)
        # At the very edge of the type's range, a rounding error decides between a number and infinity.
        ignored = at_the_edge = (right.abs() / torch.finfo(dtype).max - 1).abs() < 1 / 8
        if is_spoilt := _is_spoilt(rounded):
            ignored = ignored | ~(mine.isfinite() & theirs.isfinite() & rounded.isfinite())

        def measured(values: Tensor) -> Errors:
            return self._errors(values.where(~ignored, 0).to(dtype), right.where(~ignored, 0))

        if not self._is_small(own := measured(theirs), dtype):
            raise Uncoped
        worst, overall = self._allowed(dtype)
        if self.tolerance is None:
            worst, overall = 2 * worst, 2 * overall
        if self.tolerance != 0:
            worst, overall = max(worst, SLACK * own.worst), max(overall, SLACK * own.overall)
        found = measured(mine)
        if (
            self.magnitude != Magnitude.SAME
            and self.tolerance != 0
            and (found.worst > worst or found.overall > overall)
        ):
            moved = measured(numerics.as_tensor(nudged()).to(right))
            worst, overall = max(worst, _CONDITIONING * moved.worst), max(overall, _CONDITIONING * moved.overall)
        numerics.require_within(self.what, found, got.numel(), worst, overall)
        if is_spoilt:
            self._require_not_swallowed(mine, ~(theirs.isfinite() | rounded.isfinite() | at_the_edge), unspoilt, worst)

    def _require_not_swallowed(
        self, mine: Tensor, spoilt: Tensor, unspoilt: Callable[[], Sequence[Any]], allowed: float
    ) -> None:
        """The baseline may spread a NaN to elements that don't depend on it, as through 0 × NaN. Those may be right."""
        swallowed = spoilt & mine.isfinite()
        if swallowed.any() and not mine.isfinite().all() and (others := unspoilt()):
            innocent = swallowed
            for other in (numerics.as_tensor(value).to(mine) for value in others):
                innocent = innocent & ((mine - other).abs() <= allowed * (other.abs() + self.usual.typical))
            swallowed = swallowed & ~innocent
        if count := int(swallowed.sum()):
            raise Mismatch(
                f"{count} of {mine.numel()} elements of {self.what} are numbers, and should be NaN or infinite"
            )

    def _errors(self, values: Tensor, reference: Tensor) -> Errors:
        """Results that cancel or vanish keep the ordinary case's scale, unless the inputs were given another.

        Where a function saturates, its gradient is all cancellation, whatever the inputs' scale.
        """
        shares = {Magnitude.REDUCED: 0.0, Magnitude.ENLARGED: 1.0 if self.is_gradient else _SHRUNK}
        return errors(values, reference, self.usual.typical * shares.get(self.magnitude, 1.0))

    def _is_small(self, found: Errors, dtype: torch.dtype) -> bool:
        worst, overall = self._allowed(dtype)
        return not found.not_finite and found.worst <= worst and found.overall <= overall

    def _allowed(self, dtype: torch.dtype) -> tuple[float, float]:
        if self.tolerance is not None:
            return self.tolerance, math.inf
        least = numerics.floor(dtype) * (_MARGIN_WIDE if dtype.itemsize >= 4 else _MARGIN_NARROW)
        return max(least, SLACK * self.usual.worst), max(least / 2, SLACK * self.usual.overall)


def _is_spoilt(reference: Tensor) -> bool:
    """By NaN, or by infinities of both signs. Which elements those reach depends on the order of the arithmetic.

    Infinities of one sign are an answer, as the logarithm of a masked probability is.
    """
    if reference.is_complex():
        return not bool(reference.isfinite().all())
    return bool(reference.isnan().any() | (reference.isposinf().any() & reference.isneginf().any()))
