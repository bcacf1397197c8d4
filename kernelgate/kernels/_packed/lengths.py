"""Checking the lengths and their totals, and taking them to the device."""

import array
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelgate.kernels._launch import is_traced, traceable

Lengths = Tensor | Sequence[int]

_INTEGERS = (int, torch.SymInt, Integral)


class Segments(NamedTuple):
    """At least one. Lengths that are tensors may never have been checked; the totals have."""

    a_lengths: Lengths
    b_lengths: Lengths
    a_total: int
    b_total: int

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        a, b = self.a_lengths, self.b_lengths
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return _on(a, device), _on(b, device)
        both = _upload([*a, *b], device)
        return both[: len(a)], both[len(a) :]


def settle(
    a_lengths: Lengths,
    b_lengths: Lengths | None,
    a_total: int | None,
    b_total: int | None,
    a_rows: int | None = None,
    b_rows: int | None = None,
    x_rows: int | None = None,
) -> Segments:
    """The rows are those of the tensors that the call has."""
    count = _count("a", a_lengths, a_total, a_rows)
    if b_lengths is None:
        if b_total or (b_total is None and b_rows):
            raise ValueError(f"b_lengths is None, but b has {b_total or b_rows} rows")
        is_on_gpu = isinstance(a_lengths, Tensor) and not a_lengths.is_cpu
        b_lengths, b_total = a_lengths.new_zeros(count) if is_on_gpu else [0] * count, 0  # type: ignore[union-attr]
    if (b_count := _count("b", b_lengths, b_total, b_rows)) != count:
        raise ValueError(f"a_lengths has {count} segments, but b_lengths has {b_count}")
    if count == 0:
        a_lengths = b_lengths = [0]
    if (_must_be_fetched(a_lengths, a_total) or _must_be_fetched(b_lengths, b_total)) and is_traced():
        tensors = [one if isinstance(one, Tensor) else torch.tensor(one) for one in (a_lengths, b_lengths)]
        a_checked, b_checked, a_sized, b_sized = _read_when_run(*tensors, a_total, b_total, a_rows, b_rows, x_rows)
        return Segments(a_checked, b_checked, a_sized.shape[0], b_sized.shape[0])
    return _read(a_lengths, b_lengths, a_total, b_total, a_rows, b_rows, x_rows)


def require_count(name: str, value: object) -> None:
    if not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an int, not a {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} is negative: {value}")


def _count(side: str, lengths: object, total: int | None, rows: int | None) -> int:
    """The number of segments, after every check that needs no length."""
    if total is not None:
        require_count(f"{side}_total", total)
        if rows is not None and total > rows:
            raise ValueError(f"{side}_total is {total}, but {side} has {rows} rows")
    if isinstance(lengths, (list, tuple)):
        return len(lengths)
    if not isinstance(lengths, Tensor):
        raise TypeError(f"{side}_lengths must be a list or a tensor, not a {type(lengths).__name__}")
    if lengths.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{side}_lengths must be int32 or int64, not {lengths.dtype}")
    if lengths.ndim != 1:
        raise ValueError(f"{side}_lengths must have one dimension, not {lengths.ndim}")
    return lengths.shape[0]


def _must_be_fetched(lengths: Lengths, total: int | None) -> bool:
    return isinstance(lengths, Tensor) and (total is None or lengths.is_cpu)


def _read(
    a_lengths: Lengths,
    b_lengths: Lengths,
    a_total: int | None,
    b_total: int | None,
    a_rows: int | None,
    b_rows: int | None,
    x_rows: int | None,
) -> Segments:
    a_lengths, a_total = _read_side("a", a_lengths, a_total, a_rows)
    b_lengths, b_total = _read_side("b", b_lengths, b_total, b_rows)
    if x_rows is not None and a_total + b_total != x_rows:
        raise ValueError(f"a_lengths and b_lengths add up to {a_total} + {b_total}, but x has {x_rows} rows")
    return Segments(a_lengths, b_lengths, a_total, b_total)


def _read_side(side: str, lengths: Lengths, total: int | None, rows: int | None) -> tuple[Lengths, int]:
    if not isinstance(lengths, Tensor):
        values = lengths
    elif lengths.is_cpu:
        values = lengths = lengths.tolist()
    elif total is not None:
        return lengths, total
    elif lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{side}_lengths can't be read from the GPU while a graph is captured: pass {side}_total")
    else:
        values = lengths.tolist()
    found = sum(values)
    if not isinstance(found, _INTEGERS):
        raise TypeError(f"{side}_lengths must hold only ints")
    if (least := min(values)) < 0:
        raise ValueError(f"{side}_lengths holds a negative length: {least}")
    if total is not None and found != total:
        raise ValueError(f"{side}_lengths add up to {found}, but {side}_total is {total}")
    if total is None and rows is not None and found != rows:
        raise ValueError(f"{side}_lengths add up to {found}, but {side} has {rows} rows")
    return lengths, found


def _read_tensors(
    a_lengths: Tensor,
    b_lengths: Tensor,
    a_total: int | None,
    b_total: int | None,
    a_rows: int | None,
    b_rows: int | None,
    x_rows: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A graph drops a check whose result is unused, so this gives the lengths anew; and the totals, as sizes."""
    found = _read(a_lengths, b_lengths, a_total, b_total, a_rows, b_rows, x_rows)
    return _checked(a_lengths, b_lengths, found.a_total, found.b_total)


def _pretend_to_read(a_lengths: Tensor, b_lengths: Tensor, *sizes: int | None) -> tuple[Tensor, ...]:
    a_total, b_total, a_rows, b_rows, _ = sizes
    known = (a_rows if a_total is None else a_total, b_rows if b_total is None else b_total)
    totals: list[Any] = [torch.library.get_ctx().new_dynamic_size() if total is None else total for total in known]
    return _checked(a_lengths, b_lengths, *totals)


def _checked(a: Tensor, b: Tensor, a_total: int, b_total: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return a.clone(), b.clone(), a.new_empty(a_total, 0), b.new_empty(b_total, 0)


def _on(lengths: Lengths, device: torch.device) -> Tensor:
    return lengths.to(device) if isinstance(lengths, Tensor) else _upload(lengths, device)


def _send(values: Sequence[int], device: torch.device) -> Tensor:
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        # torch.tensor reads a list several times slower. The driver has read pageable memory by the time it returns.
        return torch.frombuffer(array.array("q", values), dtype=torch.int64).to(device, non_blocking=True, copy=True)
    # A captured copy would read host memory that is long gone. This way the values are kernel arguments.
    sent = torch.zeros(len(values), dtype=torch.int64, device=device)
    torch._foreach_add_(sent.unbind(), list(values))
    return sent


_read_when_run = traceable("packed_read_lengths", _read_tensors, _pretend_to_read)
_upload = traceable(
    "packed_upload_lengths", _send, lambda values, device: torch.empty(len(values), dtype=torch.int64, device=device)
)
