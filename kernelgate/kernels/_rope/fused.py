"""Launching rotate.cu, forward and backward."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelgate.kernels import _layers
from kernelgate.kernels._launch import PLANS, allocator
from kernelgate.kernels._layers import launch, layout
from kernelgate.kernels._layers.layout import Sizes
from kernelgate.kernels._rope import plain

THREADS = 128
HEADS = 2  # for each thread
_FEW_THREADS = 2**15  # up to here the GPU has room for a thread to each head, which ends sooner

_SOURCE = Path(__file__).with_name("rotate.cu")

Pair = tuple[torch.Tensor, torch.Tensor]
# The heads' dimension, whether pairs are interleaved, and the outputs' dtype or None for the promoted one.
Options = tuple[int, bool, torch.dtype | None]


class Tracked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, options: Options
    ) -> Pair:
        outputs = rotate(q, k, cos, sin, options)
        ctx.options, ctx.strides = (*options[:2], q.dtype), (q.stride(), k.stride())
        ctx.save_for_backward(cos, sin)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(out for out, x in zip(outputs, (q, k), strict=True) if not x.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, dq: torch.Tensor | None, dk: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        if dq is not None and dk is not None and _layers.kernel_may_differentiate(dq, dk):
            return *rotate(dq, dk, cos, sin, ctx.options, ctx.strides), None, None, None
        found = [None if d is None else plain.gradient(d, cos, sin, *ctx.options[:2]) for d in (dq, dk)]
        return *found, None, None, None


def rotate(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    options: Options,
    inputs: tuple[Sizes, Sizes] | None = None,
) -> Pair:
    """With `inputs`, the strides of a forward pass's q and k, it gives their gradients from those of its outputs."""
    if (run := planned(q, k, cos, sin, options, inputs)) is None:
        new_cos, new_sin = launch.packed(cos, sin)
        if new_cos is cos and new_sin is sin:  # only then are q and k copied, which loses their layout
            q, k = launch.packed(q, k)
        return rotate(q, k, new_cos, new_sin, options, inputs)
    return run(q, k, cos, sin)


def planned(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    options: Options,
    inputs: tuple[Sizes, Sizes] | None = None,
) -> Callable[..., Pair] | None:
    """`rotate` for tensors like these, with the op's signature. None if one must be copied first."""
    if (q.data_ptr() | k.data_ptr() | cos.data_ptr() | sin.data_ptr()) & 15:
        return None
    strides = q.stride(), k.stride(), cos.stride(), sin.stride()
    return _plan(q.shape, k.shape, cos.shape, strides, q.dtype, cos.dtype, options, inputs, q.get_device())


@functools.lru_cache(maxsize=PLANS)
def _plan(
    q: Sizes,
    k: Sizes,
    table: Sizes,
    strides: tuple[Sizes, Sizes, Sizes, Sizes],
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    options: Options,
    inputs: tuple[Sizes, Sizes] | None,
    device: int,
) -> Callable[..., Pair] | None:
    heads_dim, interleaved, out_dtype = options
    tokens_dim, product = 3 - heads_dim, torch.promote_types(dtype, table_dtype)
    out_dtype = out_dtype or product
    chunk = layout.chunk_length(dtype, out_dtype)
    # The baseline's outputs lie as its inputs do, unless it has joined a rotated part to the rest.
    likes = inputs or (strides[:2] if table[-1] == q[-1] else (None, None))
    numbers, outputs = [], []
    for shape, given, like in zip((q, k), strides[:2], likes, strict=True):
        outputs.append((tuple(shape), layout.dense_strides(shape, like)))
        numbers.append(shape[heads_dim])
        for whole in (given, outputs[-1][1]):
            if (steps := layout.row_strides(shape, whole, chunk)) is None:
                return None
            numbers += steps[0], steps[tokens_dim], steps[heads_dim]
    for whole in strides[2:]:
        if (steps := layout.row_strides(table, whole, chunk)) is None:
            return None
        numbers += *steps, 0

    pairs, tokens = q[-1] // (2 * chunk), q[tokens_dim]
    each = 1 if q[0] * tokens * (q[heads_dim] + k[heads_dim]) * pairs <= _FEW_THREADS else HEADS
    q_groups, k_groups = -(-q[heads_dim] // each), -(-k[heads_dim] // each)
    threads = q[0] * tokens * (q_groups + k_groups) * pairs
    grid = (*layout.divisor(pairs), *layout.divisor(tokens), *layout.divisor(q_groups + k_groups))
    fixed = (threads, inputs is not None, table[-1] // (2 * chunk), each, q_groups, *grid, *numbers)
    types = {"ELEMENT": dtype, "TABLE": table_dtype, "PRODUCT": product, "OUTPUT": out_dtype}
    kernel = launch.load(_SOURCE, "rope_rotate", device, CHUNK=chunk, HEADS=HEADS, INTERLEAVED=interleaved, **types)
    run = launch.bind(kernel, device, -(-threads // THREADS), THREADS, "6P", fixed)
    new_q, new_k = (allocator(device, shape, out_dtype, own) for shape, own in outputs)

    def rotated(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *_: int, **__: int) -> Pair:
        q_out, k_out = new_q(), new_k()
        run(q.data_ptr(), k.data_ptr(), cos.data_ptr(), sin.data_ptr(), q_out.data_ptr(), k_out.data_ptr())
        return q_out, k_out

    return rotated
