"""Merging and splitting packed rows: the two ops and their variants."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

import kernelgate
from kernelgate.kernels._launch import holds_gpu_floats, is_plain, needs_grad
from kernelgate.kernels._packed import advice, cases, launchers, plain
from kernelgate.kernels._packed.lengths import Lengths, Segments, require_count, settle

__all__ = ["packed_merge", "packed_split"]


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.MERGE_EDGES,
    inputs=cases.merge_inputs,
    bucket=cases.merge_class,
    tolerance=0,
    bytes=cases.traffic,
    fill=cases.fill_merge,
    unbucketed=["b", "a_lengths", "b_lengths"],
    needs_gpu=True,
)
def packed_merge(
    a: Tensor,
    b: Tensor | None,
    a_lengths: Lengths,
    b_lengths: Lengths | None,
    *,
    a_total: int | None = None,
    b_total: int | None = None,
) -> Tensor:
    """The segments of rows of `a` and `b` in turn: lengths [2, 1] and [1, 2] give a0 a1 b0 a2 b1 b2.

    b: None stands for as many rows of zeros as `b_lengths` says.
    b_lengths: None means that all of b's segments are empty.
    a_total, b_total: the sums of the lengths. With its total, a tensor of lengths on the GPU is neither waited for nor
        checked. Rows beyond a total are padding, and are left out.
    """
    return plain.merge(a, b, _to_merge(a, b, a_lengths, b_lengths, a_total, b_total))


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.split_inputs,
    bucket=cases.split_class,
    tolerance=0,
    bytes=cases.traffic,
    fill=cases.fill_split,
    unbucketed=["a_lengths", "b_lengths"],
    needs_gpu=True,
)
def packed_split(
    x: Tensor,
    a_lengths: Lengths,
    b_lengths: Lengths | None,
    a_padding: int = 0,
    b_padding: int = 0,
    *,
    a_total: int | None = None,
    b_total: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The `a` and `b` that `packed_merge` makes `x` from, followed by `a_padding` and `b_padding` rows of zeros.

    The lengths and totals are as in `packed_merge`. The totals leave out the padding.
    """
    segments = _to_split(x, a_lengths, b_lengths, a_padding, b_padding, a_total, b_total)
    return plain.split(x, segments, a_padding, b_padding)


def _to_merge(
    a: Tensor, b: Tensor | None, a_lengths: Lengths, b_lengths: Lengths | None, a_total: int | None, b_total: int | None
) -> Segments:
    a_rows, b_rows = _rows("a", a), None if b is None else _rows("b", b)
    if b is not None:
        if a.shape[1:] != b.shape[1:]:
            raise ValueError(f"a and b may differ only in their first size, but are {list(a.shape)}, {list(b.shape)}")
        if a.dtype != b.dtype or a.device != b.device:
            raise ValueError(f"a is {a.dtype} on {a.device}, but b is {b.dtype} on {b.device}")
    return settle(a_lengths, b_lengths, a_total, b_total, a_rows, b_rows)


def _to_split(
    x: Tensor,
    a_lengths: Lengths,
    b_lengths: Lengths | None,
    a_padding: int,
    b_padding: int,
    a_total: int | None,
    b_total: int | None,
) -> Segments:
    require_count("a_padding", a_padding)
    require_count("b_padding", b_padding)
    return settle(a_lengths, b_lengths, a_total, b_total, x_rows=_rows("x", x))


def _rows(name: str, tensor: object) -> int:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have a dimension of rows, but is a scalar")
    return tensor.shape[0]


def _is_ordinary(x: Any, *others: object) -> bool:
    return holds_gpu_floats(x) and all(is_plain(other) for other in others if isinstance(other, Tensor))


def _register(name: str, fits: Callable[[Tensor, bool], bool], requires: Sequence[str], **options: Any) -> None:
    """`fits` takes a tensor of rows, and whether gradients are needed."""

    def merges(a: Any, b: Any, a_lengths: Any, b_lengths: Any, **_: object) -> bool:
        if not _is_ordinary(a, b, a_lengths, b_lengths):
            return False
        training = needs_grad(a) or (isinstance(b, Tensor) and needs_grad(b))
        return fits(a, training)

    def splits(x: Any, a_lengths: Any, b_lengths: Any, *_: object, **__: object) -> bool:
        return _is_ordinary(x, a_lengths, b_lengths) and fits(x, needs_grad(x))

    @packed_merge.variant(name, requires=requires, accepts=merges, **options)
    def merge(
        a: Tensor,
        b: Tensor | None,
        a_lengths: Lengths,
        b_lengths: Lengths | None,
        *,
        a_total: int | None = None,
        b_total: int | None = None,
    ) -> Tensor:
        found = _to_merge(a, b, a_lengths, b_lengths, a_total, b_total)
        return launchers.merge(name, a, b, *found.on(a.device), found.a_total, found.b_total)

    @packed_split.variant(name, requires=requires, accepts=splits, **options)
    def split(
        x: Tensor,
        a_lengths: Lengths,
        b_lengths: Lengths | None,
        a_padding: int = 0,
        b_padding: int = 0,
        *,
        a_total: int | None = None,
        b_total: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        found = _to_split(x, a_lengths, b_lengths, a_padding, b_padding, a_total, b_total)
        return launchers.split(name, x, *found.on(x.device), found.a_total, found.b_total, a_padding, b_padding)


def _tries_advice(x: Tensor, training: bool) -> bool:
    """These variants are here to be measured, and a backward pass would measure the same kernel again."""
    return plain.row_bytes(x) >= cases.WIDE and not training


_WARPS = ("warp.shuffle", "warp.vote")
_COPY_ENGINE = ("memory.mbarrier", "tma.l2_promotion_none")  # the plainest probe of TMA

_register("vectors", lambda x, training: True, _WARPS, packages=["cuda-bindings"])
_register("bulk", lambda x, training: cases.is_wide(x), (*_WARPS, *_COPY_ENGINE), packages=["cuda-bindings"])
for _name in advice.CONFIGS:
    _register(_name, _tries_advice, ["triton.kernel"])
