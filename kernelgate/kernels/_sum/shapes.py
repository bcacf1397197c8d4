"""A sum as rows and columns, and the classes of shapes that the variants and buckets share."""

from collections.abc import Sequence

import torch

Dim = int | Sequence[int] | None

SHORT, NARROW, MEDIUM = "short rows", "narrow rows", "medium rows"
MANY_LONG, FEW_LONG, WHOLE = "many long rows", "few long rows", "whole"


def rows_and_cols(x: torch.Tensor, whole: bool) -> tuple[int, int]:
    return (1, x.numel()) if whole else (x.numel() // x.shape[-1], x.shape[-1])


def kind(x: torch.Tensor, dim: Dim) -> str | None:
    """None for a sum that no kernel does."""
    if x.ndim == 0 or x.numel() == 0 or not (dim is None or (type(dim) is int and (dim == -1 or dim == x.ndim - 1))):
        return None
    rows, cols = rows_and_cols(x, dim is None)
    return kind_of(rows, cols * x.dtype.itemsize)


def kind_of(rows: int, row_bytes: int) -> str:
    if row_bytes < 256:  # finding a row's ends would take each lane longer than loading its one or two vectors
        return SHORT
    if row_bytes < 1280:  # most of a warp's loads would be past the end
        return NARROW
    if row_bytes < 32768:  # the same for a block
        return MEDIUM
    if rows > 256:  # a block for each row fills the GPU
        return MANY_LONG
    return FEW_LONG if rows >= 32 else WHOLE  # with fewer, not even a cluster for each row does
