"""How far an output is from the reference, and whether that is too far."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernelgate.trials.calls import wider

# Room for a few roundings, another order of summation, and fast exponentials. Narrower types get twice their epsilon.
_FLOORS = {torch.float64: 1e-10, torch.complex128: 1e-10, torch.float32: 2e-5, torch.complex64: 2e-5}
# A variant may be this many times further from the reference than the baseline is.
SLACK = 4
# Elements compared at a time, so that a large output needs no more memory. A CPU is fastest within its cache.
_CHUNK, _CPU_CHUNK = 2**24, 2**16
_LEAST_ORDINARY = 1e-8  # a root mean square, beside which an error whose square vanishes is nothing

Chunks = list[tuple[torch.Tensor, torch.Tensor]]


class Mismatch(Exception):
    """The variant is wrong, in the way that the message says."""

    def __init__(self, message: str, without_values: str = "") -> None:
        super().__init__(message)
        self.without_values = without_values or message  # what may be kept of a program's own call


class Errors(NamedTuple):
    """Each error is a share of the element's size plus `typical`. Elements that aren't finite are only counted."""

    worst: float  # one wrong element in a billion shows only here
    overall: float
    typical: float  # the reference's root mean square
    not_finite: int  # elements where only one side is finite, or the two are NaN and infinite in different ways


def floor(dtype: torch.dtype) -> float:
    return _FLOORS.get(dtype, 2 * torch.finfo(dtype).eps)


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def require_same_form(what: str, got: Any, baseline: Any) -> None:
    if _form(got) != _form(baseline):
        raise Mismatch(f"{what} is {_form(got)}, and the baseline's is {_form(baseline)}")


def require_close(what: str, got: Any, baseline: Any, reference: Any, tolerance: float | None) -> float:
    """The largest error in `got`, as a share of that element's size plus the reference's root mean square."""
    require_same_form(what, got, baseline)
    if not isinstance(got, torch.Tensor | float):
        if got != baseline:
            raise Mismatch(f"{what} is {got!r}, and the baseline's is {baseline!r}", f"{what} isn't the baseline's")
        return 0.0
    got, baseline, reference = (as_tensor(value) for value in (got, baseline, reference))
    reference = reference.to(got.device)
    if reference.shape != got.shape:
        raise ValueError(f"the reference's {what} has shape {list(reference.shape)}, not {list(got.shape)}")
    if not is_inexact(got):
        if differing := int((got != reference).sum()):
            raise Mismatch(f"{what} differs from the reference in {differing} of {got.numel()} elements")
        return 0.0
    found = errors(got, reference)
    worst, overall = (floor(got.dtype), floor(got.dtype) / 2) if tolerance is None else (tolerance, math.inf)
    if tolerance is None and (found.worst > worst or found.overall > overall):
        usual = errors(baseline, reference)
        worst, overall = max(worst, SLACK * usual.worst), max(overall, SLACK * usual.overall)
    require_within(what, found, got.numel(), worst, overall)
    return found.worst


def require_within(what: str, found: Errors, elements: int, worst: float, overall: float) -> None:
    if found.not_finite:
        raise Mismatch(f"{found.not_finite} of {elements} elements of {what} are unwritten, or wrongly NaN or infinite")
    if not found.worst <= worst:
        raise Mismatch(f"an element of {what} is off by {found.worst:.3g}, and {worst:.3g} is allowed")
    if not found.overall <= overall:
        raise Mismatch(f"{what} as a whole is off by {found.overall:.3g}, and {overall:.3g} is allowed")


def errors(values: torch.Tensor, reference: torch.Tensor, least_typical: float = 0.0) -> Errors:
    """What overflows the type of `values` is rightly infinite."""
    if values.numel() == 0:
        return Errors(0.0, 0.0, 0.0, 0)
    chunks, root = list(_chunks(values.detach(), reference.detach())), math.sqrt(values.numel())
    return _if_ordinary(chunks, root, least_typical) or _in_any_case(chunks, root, least_typical)


def as_tensor(value: Any) -> torch.Tensor:
    return value.detach() if isinstance(value, torch.Tensor) else torch.as_tensor(value, dtype=torch.float64)


def _if_ordinary(chunks: Chunks, root: float, least_typical: float) -> Errors | None:
    """In a fifth of the passes over memory. None unless all is finite, and no square can overflow or vanish."""
    dtype, norm = chunks[0][0].dtype, torch.linalg.vector_norm
    if dtype.is_complex or dtype.itemsize == 1:
        return None
    wide, limits = wider(dtype), torch.finfo(dtype)
    size = norm(torch.stack([norm(right.to(wide)) for _, right in chunks])) / root
    typical, parts = size.clamp_min(min(max(limits.tiny, least_typical), torch.finfo(wide).max)), []
    for mine, right in chunks:
        sizes = (right := right.to(wide)).abs()
        error, top = mine - right, sizes.max()
        parts.append(torch.stack([norm(error), norm(error.div_(sizes.add_(typical)), math.inf), top]))
    norms, worsts, tops = torch.stack(parts).unbind(1)
    found = torch.stack([worsts.max(), norm(norms) / root / typical, typical, size, tops.max()]).tolist()
    is_ordinary = all(map(math.isfinite, found)) and found[3] > _LEAST_ORDINARY and found[4] <= limits.max
    return Errors(found[0], found[1], found[2], 0) if is_ordinary else None


def _in_any_case(chunks: Chunks, root: float, least_typical: float) -> Errors:
    wide = wider(dtype := chunks[0][0].dtype)
    sizes = [_norm(right.to(wide).where(right.to(dtype).to(wide).isfinite(), 0).abs()) for _, right in chunks]
    typical = (_norm(torch.stack(sizes)) / root).clamp_min(max(torch.finfo(dtype).tiny, least_typical))
    parts = []
    for mine, right in chunks:
        mine, rounded, right = mine.to(wide), right.to(dtype).to(wide), right.to(wide)
        finite = mine.isfinite() & rounded.isfinite()
        agrees = finite | (mine == rounded) | (mine.isnan() & rounded.isnan())
        error = (mine - right).abs().where(finite, 0)
        worst = (error / (right.abs().where(finite, 0) + typical.to(error.dtype))).max()
        parts.append(torch.stack([worst.double(), _norm(error), (~agrees).sum().double()]))
    worsts, norms, counts = torch.stack(parts).unbind(1)
    found = torch.stack([worsts.max(), _norm(norms) / root / typical, typical, counts.sum()]).tolist()
    return Errors(found[0], found[1], found[2], int(found[3]))


def _chunks(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if (count := math.ceil(a.numel() / (_CPU_CHUNK if a.is_cpu else _CHUNK))) == 1:
        return iter([(a, b)])
    longest = a.shape.index(max(a.shape))
    return zip(a.chunk(count, longest), b.chunk(count, longest), strict=True)


def _norm(sizes: torch.Tensor) -> torch.Tensor:
    top = sizes.max().clamp_min(torch.finfo(sizes.dtype).tiny)  # scaled first, since squares overflow
    return top.double() * (sizes / top).square().sum().sqrt().double()


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"
