"""Attention on a static cache, as `lengths` and `key_mask` describe it: the baseline, and the variant for decoding."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kernelgate.kernels._attention import masks
from kernelgate.kernels._attention.layout import packed, with_like_gradient
from kernelgate.kernels._launch import traceable

MOST_ROWS = 64  # queries that share a head of keys, which one block holds
_MOST_KEYS = 2**30


def ordinary(call: masks.Call) -> Tensor:
    """`scaled_dot_product_attention` with a dense mask. The rest of a cache may hold NaN, so it is zeroed first."""
    q, k, v = call.q, call.k, call.v
    (batch, heads, queries, _), (_, groups, keys, _) = q.shape, k.shape
    key = torch.arange(keys, device=q.device)
    filled = key.new_full((), keys) if call.lengths is None else call.lengths.long().clamp(0, keys)
    filled = filled.expand(batch)[:, None]
    is_read = key < filled if call.key_mask is None else (key < filled) & call.key_mask
    position = filled - queries + torch.arange(queries, device=q.device)
    (ahead, behind), distance = _reach(call), key - position[:, :, None]
    seen = is_read[:, None] & (distance <= ahead) & (-distance <= behind)
    if (ids := call.ids()) is not None:
        own = ids.expand(batch, keys).gather(1, position.clamp_min(0))
        seen = seen & (own[:, :, None] == ids[:, None]) & (position >= 0)[:, :, None]
    sees_any = seen.any(-1, keepdim=True)[:, None]
    mask = seen[:, None] | ~sees_any  # back ends disagree on a row that sees nothing
    k, v = (x.where(is_read[:, None, :, None], 0) for x in (k, v))
    if queries == 1:  # a group's heads can stand as its queries, which saves repeating the cache
        q = q.reshape(batch, groups, heads // groups, -1)
    elif heads != groups:
        k, v = (x.repeat_interleave(heads // groups, 1) for x in (k, v))
    out = functional.scaled_dot_product_attention(packed(q), packed(k), packed(v), mask, scale=call.scale)
    return with_like_gradient(out).reshape(batch, heads, queries, -1).where(sees_any, 0)


def is_decoding(call: masks.Call) -> bool:
    return call.q.shape[1] * call.q.shape[2] <= MOST_ROWS * call.k.shape[1]


def fits(call: masks.Call) -> bool:
    return is_decoding(call) and call.documents is None and call.k.shape[2] <= _MOST_KEYS and not call.training()


def decode(call: masks.Call) -> Tensor:
    return _decode(call.q, call.k, call.v, call.lengths, call.key_mask, *_reach(call), call.scale)


def prepare(call: masks.Call) -> Callable[..., Tensor] | None:
    """`decode`, with its launches worked out once."""
    from kernelgate.kernels._attention.splitting import Plan

    q, k, v = call.q, call.k, call.v
    if any(x.stride(3) != 1 for x in (q, k, v)):
        return None
    return Plan(q, k, v, call.lengths, call.key_mask, *_reach(call), call.scale or q.shape[3] ** -0.5).run


def _reach(call: masks.Call) -> tuple[int, int]:
    """How far after its own position a query sees, and how far before."""
    most = call.q.shape[2] + call.k.shape[2]
    behind = most if call.window is None else min(call.window - 1, most)
    return 0 if call.causal else behind, behind


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    key_mask: Tensor | None,
    ahead: int,
    behind: int,
    scale: float | None,
) -> Tensor:
    from kernelgate.kernels._attention.splitting import Plan

    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    plan = Plan(q, k, v, lengths, key_mask, ahead, behind, scale or q.shape[3] ** -0.5)
    return plan.run(q, k, v, lengths=lengths, key_mask=key_mask)


_decode = traceable("attention_decode", _launch, lambda q, *_: q.new_empty(q.shape))
