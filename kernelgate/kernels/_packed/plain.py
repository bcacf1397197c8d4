"""The baselines, in ordinary PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelgate.kernels._launch import needs_grad
from kernelgate.kernels._packed.lengths import Segments

# One launch of torch.cat takes 64 strided tensors, and making many more views costs the host more than an index does.
FEW_SEGMENTS = 32


def merge(a: Tensor, b: Tensor | None, segments: Segments) -> Tensor:
    a = a[: segments.a_total]
    b = None if b is None else b[: segments.b_total]
    if (listed := _few_listed(segments)) is not None:
        b = a.new_zeros(segments.b_total, *a.shape[1:]) if b is None else b
        pairs = zip(a.split_with_sizes(listed[0]), b.split_with_sizes(listed[1]), strict=True)
        return torch.cat([piece for pair in pairs for piece in pair]).contiguous()
    if b is not None and _gathers_faster(a, b):
        return merge_by_gathering(a, b, segments)
    a_places, b_places = _places(segments, a.device)
    out = (a.new_zeros if b is None else a.new_empty)(segments.a_total + segments.b_total, *a.shape[1:])
    _scatter(out, a_places, a)
    if b is not None:
        _scatter(out, b_places, b)
    return out


def merge_by_gathering(a: Tensor, b: Tensor, segments: Segments) -> Tensor:
    """Of sides with no padding. It writes no rows in place, so either side may be batched alone."""
    places = torch.cat(_places(segments, a.device))
    order = torch.empty_like(places)
    order[places] = torch.arange(places.shape[0], device=a.device)
    return torch.cat([a, b]).index_select(0, order)


def split(x: Tensor, segments: Segments, a_padding: int, b_padding: int) -> tuple[Tensor, Tensor]:
    if (listed := _few_listed(segments)) is not None:
        pieces = x.split_with_sizes([length for pair in zip(*listed, strict=True) for length in pair])
        return _joined(pieces[::2], a_padding), _joined(pieces[1::2], b_padding)
    a_places, b_places = _places(segments, x.device)
    return _gathered(x, a_places, a_padding), _gathered(x, b_places, b_padding)


def row_bytes(x: Tensor) -> int:
    size = x.itemsize
    for extent in x.shape[1:]:
        size *= extent
    return size


def _gathers_faster(a: Tensor, b: Tensor) -> bool:
    """Of torch's indexing kernels, only a gather of wide rows moves 16 bytes at a time. That pays for a second pass,
    unless a compiler writes the kernels or a backward pass must add the rows up again."""
    size = row_bytes(a)
    return not (torch.compiler.is_compiling() or needs_grad(a) or needs_grad(b)) and size >= 1024 and size % 16 == 0


def _scatter(out: Tensor, places: Tensor, rows: Tensor) -> None:
    if out.dtype in (torch.bfloat16, torch.float16, torch.float32):
        out.index_copy_(0, places, rows)
    else:  # slower, but it has every dtype
        out[places] = rows


def _few_listed(segments: Segments) -> tuple[list[int], list[int]] | None:
    a, b = segments.a_lengths, segments.b_lengths
    return None if isinstance(a, Tensor) or isinstance(b, Tensor) or len(a) > FEW_SEGMENTS else (list(a), list(b))


def _places(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each side's rows lie when merged: further on by the rows of the other side that come before."""
    a_lengths, b_lengths = segments.on(device)
    a_edges, b_edges = _edges(a_lengths, segments.a_total), _edges(b_lengths, segments.b_total)
    a_rows, b_rows = torch.arange(segments.a_total, device=device), torch.arange(segments.b_total, device=device)
    return (
        a_rows + b_edges[torch.searchsorted(a_edges, a_rows, right=True) - 1],
        b_rows + a_edges[torch.searchsorted(b_edges, b_rows, right=True)],
    )


def _edges(lengths: Tensor, total: int) -> Tensor:
    """They rise from 0 to the total whatever the lengths are, so every row has exactly one place."""
    edges = pad(lengths.long().clamp(0, total), (1, 0)).cumsum(0).clamp(max=total)
    edges[-1:].fill_(total)
    return edges


def _joined(pieces: tuple[Tensor, ...], padding: int) -> Tensor:
    return torch.cat([*pieces, pieces[0].new_zeros(padding, *pieces[0].shape[1:])]).contiguous()


def _gathered(x: Tensor, places: Tensor, padding: int) -> Tensor:
    if padding == 0:
        return x.index_select(0, places)
    if x.shape[0] == 0:
        return _joined((x,), padding)
    out = x.index_select(0, pad(places, (0, padding)))  # padding the result would copy it again
    out[places.shape[0] :].zero_()
    return out
