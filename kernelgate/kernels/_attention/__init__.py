"""Attention: the op and its variants."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import kernelgate
from kernelgate.kernels._attention import banded, cache, cases, flex, masks, sdpa
from kernelgate.kernels._launch import FLOATS, autocasting, is_plain

__all__ = ["attention"]

_FLEX = ("flex.block_sparse", "triton.kernel")  # a kernel of ours writes the block lists


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    fill=cases.fill,
    unbucketed=["documents", "lengths", "key_mask"],
    any_layout=True,
    needs_gpu=True,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    documents: Tensor | None = None,
    scale: float | None = None,
    lengths: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """softmax(scale * q @ k.mT) @ v, on [batch, heads, length, width]. k and v may have fewer heads than q.

    The last query stands at the last key's position. A query sees the keys that every given mask allows:
    causal: those at or before its position.
    window: those less than this far from it, so `window` keys with `causal`.
    documents: those with the same id as its position. It has an integer for each key, as [keys] or [batch, keys].
    lengths: the filled ones of a static cache, whose last is then the last key. It is [batch], or one number for all.
    key_mask: those for which it is true, as [keys] or [batch, keys].
    """
    call = masks.Call(q, k, v, causal, window, documents, scale, lengths, key_mask)
    if (problem := masks.problem(call)) is not None:
        raise ValueError(f"attention: {problem}")
    if autocasting(q):  # now, and not once keys have been repeated: a check can then see that autocast only casts these
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) if x.dtype in FLOATS else x for x in (q, k, v))
        call = call._replace(q=q, k=k, v=v)
    return cache.ordinary(call) if call.has_cache() and q.numel() and v.numel() else sdpa.ordinary(call)


def _register(
    name: str,
    run: Callable[[masks.Call], Tensor],
    fits: Callable[[masks.Call], bool],
    requires: Sequence[str] = (),
    *,
    for_cache: bool = False,
) -> None:
    def accepts(*args: Any, **kwargs: Any) -> bool:
        call = masks.Call(*args, **kwargs)
        return call.has_cache() == for_cache and _fusable(call) and fits(call)

    def function(*args: Any, **kwargs: Any) -> Tensor:
        return run(masks.Call(*args, **kwargs))

    attention.variant(name, requires=requires, accepts=accepts)(function)


def _preparing(
    prepare: Callable[[masks.Call], Callable[..., Tensor] | None],
) -> Callable[..., Callable[..., Tensor] | None]:
    """Only for a valid call of plain tensors and Python's own numbers, since a memo's key holds no tensor's value."""

    def preparer(*args: Any, **kwargs: Any) -> Callable[..., Tensor] | None:
        try:
            call = masks.Call(*args, **kwargs)
        except TypeError:
            return None
        tensors = call.q, call.k, call.v, call.documents, call.lengths, call.key_mask
        is_settled = (
            len(args) <= 3
            and all(x is None or is_plain(x) for x in tensors)
            and all(x is None or type(x) in (bool, int, float) for x in (call.causal, call.window, call.scale))
        )
        return prepare(call) if is_settled and masks.problem(call) is None else None

    return preparer


def _fusable(call: masks.Call) -> bool:
    q, k, v = call.q, call.k, call.v
    return (
        masks.problem(call) is None
        and q.is_cuda
        and q.dtype in (torch.bfloat16, torch.float16)
        and not autocasting(q)
        and q.numel() > 0
        and q.shape[0] < 2**16  # a grid's second and third dimensions
        and q.shape[1] < 2**16
        and q.shape[2] <= k.shape[2]  # so each query sees at least its own position
        and q.shape[3] == v.shape[3]
        and q.shape[3] % 8 == 0
        and q.shape[3] <= 256
        and (call.scale is None or call.scale > 0)
    )


_register("flash", sdpa.flash, sdpa.flash_fits)
_register("cudnn", sdpa.cudnn, sdpa.cudnn_fits, ["torch.cudnn_attention"])
_register("efficient", sdpa.efficient, sdpa.efficient_fits)
_register("flex", lambda call: flex.attend(call, "flex"), flex.fits, _FLEX)
_register("flex_tma", lambda call: flex.attend(call, "flex_tma"), flex.tma_fits, [*_FLEX, "flex.use_tma"])
_register("flex_flash", lambda call: flex.attend(call, "flex_flash"), flex.fits, [*_FLEX, "flex.flash_backend"])
_register("banded", banded.attend, banded.fits, ["triton.tma"])
_register("split_keys", cache.decode, cache.fits, ["triton.kernel"], for_cache=True)
attention.preparers["baseline"] = _preparing(sdpa.prepare)
attention.preparers["split_keys"] = _preparing(cache.prepare)
