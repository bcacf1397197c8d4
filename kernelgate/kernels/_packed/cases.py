"""The packed ops' buckets, and the inputs that stand for them."""

from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._launch import needs_grad
from kernelgate.kernels._packed.plain import FEW_SEGMENTS, row_bytes

# The work of edges.cu grows with the square of the segments. Up to this many, it takes a few microseconds.
_MANY_SEGMENTS = 32768
# Bytes. With narrower rows, a tile may hold so many runs that giving each to the copy engine costs more than it saves.
WIDE = 256


def merge_class(a: Any, b: Any, a_lengths: Any, b_lengths: Any, **_: object) -> str:
    if b is None and isinstance(a, Tensor) and needs_grad(a):
        return "zeros"  # the baseline's backward pass needn't read them
    if isinstance(b, Tensor) and not b.is_contiguous():
        return "strided"
    return split_class(a, a_lengths, b_lengths)


def split_class(x: Any, a_lengths: Any, b_lengths: Any, *_: object, **__: object) -> str:
    if not isinstance(x, Tensor) or not isinstance(a_lengths, (Tensor, list, tuple)):
        return "invalid"
    segments = a_lengths.numel() if isinstance(a_lengths, Tensor) else len(a_lengths)
    if segments > _MANY_SEGMENTS:
        return "countless segments"
    if not (_is_on_gpu(a_lengths) or _is_on_gpu(b_lengths)) and segments <= FEW_SEGMENTS:
        return "few listed segments"  # torch.cat needs no upload and no sums
    if row_bytes(x) == 0:
        return "empty rows"
    return "wide rows" if is_wide(x) else "narrow or ragged rows"


def is_wide(x: Tensor) -> bool:
    size = row_bytes(x)
    return size >= WIDE and size % 16 == 0


def _is_on_gpu(lengths: object) -> bool:
    return isinstance(lengths, Tensor) and not lengths.is_cpu


def merge_inputs(device: torch.device, *, zeros: bool = False, **case: Any) -> dict[str, Any]:
    draw, (a_padding, b_padding), given = _prepare(device, **case)
    a, b = draw(given["a_total"] + a_padding), None if zeros else draw(given["b_total"] + b_padding)
    return {"a": a, "b": b, **given}


def split_inputs(device: torch.device, **case: Any) -> dict[str, Any]:
    draw, (a_padding, b_padding), given = _prepare(device, **case)
    return {"x": draw(given["a_total"] + given["b_total"]), **given, "a_padding": a_padding, "b_padding": b_padding}


def _prepare(
    device: torch.device,
    rows: int,
    width: int,
    segments: int,
    dtype: str,
    lengths: str = "int64",
    padding: int = 0,
    offset: int = 0,
    grad: bool = False,
) -> tuple[Any, tuple[int, int], dict[str, Any]]:
    def draw(count: int) -> Tensor:
        flat = torch.randn(offset + count * width, device=device, dtype=getattr(torch, dtype))
        return flat[offset:].view(count, width).requires_grad_(grad)

    given: dict[str, Any] = {}
    for side, total in (("a", rows - rows // 3), ("b", rows // 3)):
        drawn = _random_lengths(segments, total, device)
        given[f"{side}_lengths"] = drawn.tolist() if lengths == "list" else drawn.to(getattr(torch, lengths))
        given[f"{side}_total"] = total
    return draw, (padding, 2 * padding), given


def _random_lengths(segments: int, total: int, device: torch.device) -> Tensor:
    edges = torch.randint(total + 1, (segments + 1,), device=device)
    edges[0], edges[-1] = 0, total
    return edges.sort().values.diff()


def fill_merge(
    a: Tensor, b: Tensor | None, a_lengths: Any, b_lengths: Any, a_total: int | None = None, b_total: int | None = None
) -> bool:
    a_total = len(a) if a_total is None else a_total
    b_total = len(a if b is None else b) if b_total is None else b_total
    return _fill(a_lengths, a_total) and _fill(b_lengths, b_total)


def fill_split(
    x: Tensor,
    a_lengths: Any,
    b_lengths: Any,
    *_: int,
    a_total: int | None = None,
    b_total: int | None = None,
    **__: int,
) -> bool:
    if not isinstance(a_lengths, Tensor):
        a_total = sum(a_lengths)
    if not isinstance(b_lengths, Tensor):
        b_total = sum(b_lengths or ())
    if a_total is None:
        a_total = len(x) // 2 if b_total is None else len(x) - b_total
    return _fill(a_lengths, a_total) and _fill(b_lengths, len(x) - a_total)


def _fill(lengths: object, total: int) -> bool:
    """A list is recorded with its values. An expanded tensor can't be given any but equal ones."""
    if not isinstance(lengths, Tensor) or not lengths.numel():
        return True
    if lengths.ndim != 1 or total < 0 or (lengths.stride(0) == 0 and total % len(lengths)):
        return False
    if lengths.stride(0) == 0:
        lengths[0] = total // len(lengths)
    else:
        lengths.copy_(_random_lengths(len(lengths), total, lengths.device))
    return True


def traffic(rows: int, width: int, dtype: str, grad: bool = False, **_: object) -> int:
    return (4 if grad else 2) * rows * width * int(getattr(torch, dtype).itemsize)


def _timed(dtype: str, width: int, segments: int, grad: bool) -> dict[str, Any]:
    size = 2**28 if width >= 128 else 2**26  # torch's index for the narrowest rows is larger than they are
    rows = size // traffic(1, width, dtype, grad)
    return {"rows": rows, "width": width, "segments": segments, "dtype": dtype, "grad": grad}


# Each dtype has other shapes, so that the advice is tried on narrow, middling and wide rows.
TIMED = [
    _timed(dtype, width, segments, grad)
    for grad in (False, True)
    for dtype, width, segments in (
        ("bfloat16", 8192, 64),
        ("float16", 128, 4096),
        ("float32", 512, 512),
        ("bfloat16", 63, 4096),
        ("float16", 1, _MANY_SEGMENTS),
        ("float32", 31, 512),
    )
]

_SMALL = {"rows": 37, "segments": 5, "dtype": "bfloat16"}
EDGES = [
    _SMALL | {"width": 2049},
    _SMALL | {"width": 4096, "padding": 3, "lengths": "int32"},
    _SMALL | {"width": 1024, "segments": 100, "lengths": "list", "dtype": "float32"},
    _SMALL | {"width": 128, "segments": 5000, "rows": 3000, "dtype": "float16"},
    _SMALL | {"width": 128, "segments": 1, "rows": 1},
    _SMALL | {"width": 128, "rows": 0, "padding": 1},
    _SMALL | {"width": 128, "offset": 1, "padding": 1, "grad": True},
    _SMALL | {"width": 3, "padding": 1, "dtype": "float32"},
    _SMALL | {"width": 12, "rows": 5000, "segments": 700},
]
MERGE_EDGES = [*EDGES, _SMALL | {"width": 256, "zeros": True}]
