"""Launching forward.cu and backward.cu."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelgate.kernels import _layers
from kernelgate.kernels._launch import PLANS, allocator
from kernelgate.kernels._layers import launch, layout
from kernelgate.kernels._layers.layout import Sizes
from kernelgate.kernels._norm import plain


class Tuning(NamedTuple):
    chunks: int  # for each thread, unless the row is too wide for that
    threads: int  # in a block, unless one row needs more


FORWARD = Tuning(chunks=2, threads=128)
BACKWARD = Tuning(chunks=2, threads=256)
# By a thread's chunks: its limit on registers, and whether it loads a row ahead.
BACKWARD_FORMS = {1: (64, True), 2: (128, True), 4: (128, False)}

_MOST_THREADS, _MOST_CHUNKS = 512, 4
_FORWARD_SOURCE, _BACKWARD_SOURCE = Path(__file__).with_name("forward.cu"), Path(__file__).with_name("backward.cu")

Tensor = torch.Tensor


def result_dtype(x: torch.dtype, weight: torch.dtype | None, cast_first: bool) -> torch.dtype:
    return torch.promote_types(x, weight) if weight and cast_first else x


def widest_row(x: torch.dtype, result: torch.dtype) -> int:
    return _MOST_THREADS * _MOST_CHUNKS * layout.chunk_length(x, result)


class Tracked(torch.autograd.Function):
    """It keeps only the weight and what was normalised. The backward kernel works out each row's scale again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, residual: Tensor | None, options: tuple[float, float, bool]
    ) -> Any:
        outputs = forward(x, weight, residual, *options)
        ctx.options = options
        ctx.save_for_backward(x if residual is None else outputs[1], weight)
        ctx.set_materialize_grads(False)
        if residual is not None and not (x.requires_grad or residual.requires_grad):
            ctx.mark_non_differentiable(outputs[1])
        return outputs

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (x, weight), (eps, offset, cast_first) = ctx.saved_tensors, ctx.options
        for_x, for_weight, for_residual, _ = ctx.needs_input_grad
        if dy is None:
            dx, d_weight = d_total, None
        elif _layers.kernel_may_differentiate(dy, d_total):
            dx, d_weight = _backward(x, weight, dy, d_total, eps, offset, for_weight)
        else:
            norm = functools.partial(plain.rms_norm, eps=eps, offset=offset, cast_first=cast_first)
            dx, d_weight = _layers.gradients_by_torch(norm, (x, weight), dy)
            if dx is not None and d_total is not None:
                dx = dx + d_total
        return dx if for_x else None, d_weight, dx if for_residual else None, None


def forward(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, offset: float, cast_first: bool
) -> Any:
    """The norm; or with a residual, the norm and the sum."""
    if (run := planned(x, weight, residual, cast_first)) is None:
        (weight,) = launch.packed(weight)  # one in a flat buffer of parameters may lie anywhere
        if planned(x, weight, residual, cast_first) is None:
            x, residual = launch.packed(x, residual)
        return forward(x, weight, residual, eps, offset, cast_first)
    return run(x, weight, eps, residual=residual, offset=offset)


def planned(x: Tensor, weight: Tensor | None, residual: Tensor | None, cast_first: bool) -> Callable[..., Any] | None:
    """The forward pass for tensors like these, with the op's signature. None if one must be copied first."""
    residual_at, strides = (0, None) if residual is None else (residual.data_ptr(), residual.stride())
    if (x.data_ptr() | residual_at) & 15 or (weight is not None and not _is_readable(weight)):
        return None
    weight_dtype = None if weight is None else weight.dtype
    return _forward_plan(x.shape, x.dtype, weight_dtype, x.stride(), strides, cast_first, x.get_device())


def _backward(
    x: Tensor, weight: Tensor | None, dy: Tensor, d_total: Tensor | None, eps: float, offset: float, for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    if weight is not None and not _is_readable(weight):
        (weight,) = launch.packed(weight)
    x_at, dy_at = x.data_ptr(), dy.data_ptr()
    weight_at, weight_dtype = (0, None) if weight is None else (weight.data_ptr(), weight.dtype)
    total_at, strides = (0, None) if d_total is None else (d_total.data_ptr(), d_total.stride())
    plan = _backward_plan(x.shape, (x.dtype, weight_dtype, dy.dtype), x.stride(), dy.stride(), strides, x.get_device())
    if plan is None or (x_at | dy_at | total_at) & 15:
        x, dy, d_total = launch.packed(x, dy, d_total)
        return _backward(x, weight, dy, d_total, eps, offset, for_weight)
    dx = plan.new_dx()
    if not for_weight:
        plan.rows(x_at, weight_at, dy_at, total_at, dx.data_ptr(), 0, eps, offset)
        return dx, None
    parts, d_weight = plan.new_parts(), plan.new_d_weight()
    plan.rows(x_at, weight_at, dy_at, total_at, dx.data_ptr(), parts.data_ptr(), eps, offset)
    plan.sum_parts(parts.data_ptr(), d_weight.data_ptr())
    return dx, d_weight


def _is_readable(weight: Tensor) -> bool:
    return weight.is_contiguous() and not weight.data_ptr() & 15


class _Backward(NamedTuple):
    rows: Callable[..., None]
    sum_parts: Callable[..., None]
    new_dx: Callable[[], Tensor]
    new_parts: Callable[[], Tensor]
    new_d_weight: Callable[[], Tensor]


class _Rows(NamedTuple):
    chunks: int  # for each thread
    threads: int
    blocks: int  # for each group of threads to take one row
    numbers: Sizes  # the start of rows.cuh's Rows


def _rows(shape: Sizes, chunk: int, tuning: Tuning) -> _Rows:
    count, chunks = math.prod(shape[:-1]), shape[-1] // chunk
    each = tuning.chunks if chunks <= tuning.chunks * _MOST_THREADS else _MOST_CHUNKS
    needed = -(-chunks // each)
    lanes = 1 << (needed - 1).bit_length() if needed <= 32 else -(-needed // 32) * 32
    groups = max(1, tuning.threads // lanes)
    return _Rows(each, groups * lanes, -(-count // groups), (count, chunks, groups, *layout.divisor(lanes)))


def _defines(
    x: torch.dtype, weight: torch.dtype | None, result: torch.dtype, rows: _Rows, residual: bool
) -> dict[str, Any]:
    types = {"ELEMENT": x, "WEIGHT": weight or x, "OUTPUT": result, "CHUNK": layout.chunk_length(x, result)}
    return types | {"CHUNKS": rows.chunks, "WEIGHTED": weight is not None, "RESIDUAL": residual}


@functools.lru_cache(maxsize=PLANS)
def _forward_plan(
    shape: Sizes,
    dtype: torch.dtype,
    weight: torch.dtype | None,
    x: Sizes,
    residual: Sizes | None,
    cast_first: bool,
    device: int,
) -> Callable[..., Any] | None:
    shape, result = tuple(shape), result_dtype(dtype, weight, cast_first)
    strides, chunk = layout.dense_strides(shape, x), layout.chunk_length(dtype, result)
    if (walk := layout.walk(shape, (strides, x, residual or x), chunk)) is None:
        return None
    rows = _rows(shape, chunk, FORWARD)
    defines = _defines(dtype, weight, result, rows, residual is not None)
    kernel = launch.load(_FORWARD_SOURCE, "rms_norm_forward", device, **defines, CAST_FIRST=cast_first)
    run = launch.bind(kernel, device, rows.blocks, rows.threads, "5P2f", (*rows.numbers, *walk))
    new_y, new_total = allocator(device, shape, result, strides), allocator(device, shape, dtype, strides)

    def normalise(
        x: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        *,
        residual: Tensor | None = None,
        offset: float = 0.0,
        cast_first: bool = False,
    ) -> Any:
        y, weight_at = new_y(), 0 if weight is None else weight.data_ptr()
        if residual is None:
            run(x.data_ptr(), 0, weight_at, y.data_ptr(), 0, eps, offset)
            return y
        total = new_total()
        run(x.data_ptr(), residual.data_ptr(), weight_at, y.data_ptr(), total.data_ptr(), eps, offset)
        return y, total

    return normalise


@functools.lru_cache(maxsize=PLANS)
def _backward_plan(
    shape: Sizes,
    dtypes: tuple[torch.dtype, torch.dtype | None, torch.dtype],
    x: Sizes,
    dy: Sizes,
    d_total: Sizes | None,
    device: int,
) -> _Backward | None:
    shape, width, (dtype, weight, result) = tuple(shape), shape[-1], dtypes
    strides, chunk = layout.dense_strides(shape, x), layout.chunk_length(dtype, result)
    if (walk := layout.walk(shape, (strides, x, dy, d_total or x), chunk)) is None:
        return None
    rows = _rows(shape, chunk, BACKWARD)
    defines = _defines(dtype, weight, result, rows, d_total is not None)
    registers, ahead = BACKWARD_FORMS[rows.chunks]
    kernel, adder = (
        launch.load(_BACKWARD_SOURCE, name, device, **defines, REGISTERS=registers, AHEAD=ahead)
        for name in ("rms_norm_backward", "rms_norm_sum_parts")
    )
    turns = -(-rows.blocks // kernel.blocks_at_once(rows.threads))
    blocks = -(-rows.blocks // turns)
    return _Backward(
        launch.bind(kernel, device, blocks, rows.threads, "6P2f", (*rows.numbers, *walk)),
        launch.bind(adder, device, -(-width // 32), 1024, "2P", (blocks, width)),
        allocator(device, shape, dtype, strides),
        allocator(device, (blocks * width,), torch.float32),
        allocator(device, (width,), weight or dtype),
    )
