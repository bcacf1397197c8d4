"""Attention's buckets, and the inputs that stand for them."""

import re
from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._attention import cache, masks

# Multiply-adds in q @ k.T, with no mask. Below this, the launches take about as long as the kernels.
_LARGE, _LARGE_WITH_GRADIENTS = 2**33, 2**35
_QUERIES = 512  # in a sequence; fewer are decoding
# Over all sequences and heads. Blocks own queries, and in a backward pass keys too, so fewer would leave SMs idle.
_TOKENS = 8192
_WIDE = 256  # Gemma's heads, for which other kernels win


def size_class(*args: Any, **kwargs: Any) -> str:
    q, k, _, causal, window, documents, *_ = call = masks.Call(*args, **kwargs)
    if masks.problem(call) is not None:
        return "invalid"
    queries, keys, width = q.shape[2], k.shape[2], q.shape[3]
    if call.has_cache():
        return "cache, decoding" if documents is None and cache.is_decoding(call) else "cache"
    if documents is not None:
        mask = "documents"
    elif (window is not None and window < keys) or (causal and queries != keys):
        mask = "band"
    else:
        mask = "causal" if causal else "no mask"
    if width != 64 and width != 128 and width != _WIDE:
        return f"{mask}, other width"
    if queries < _QUERIES or q.shape[0] * q.shape[1] * queries < _TOKENS:
        return f"{mask}, few queries"
    if call.training() and k.shape[0] * k.shape[1] * keys < _TOKENS:
        return f"{mask}, few keys"
    if width == _WIDE and q.numel() * keys >= _LARGE:  # a band and documents have the same baseline, a dense mask
        return f"{'dense mask' if mask in ('band', 'documents') else mask}, width {_WIDE}"
    return f"{mask}, small" if q.numel() * keys < (_LARGE_WITH_GRADIENTS if call.training() else _LARGE) else mask


def inputs(
    device: torch.device,
    batch: int,
    queries: int,
    heads: str,
    dtype: str = "bfloat16",
    causal: bool = True,
    window: int | None = None,
    ids: str | None = None,
    keys: int | None = None,
    transposed: bool = False,
    grad: bool = False,
    static: str = "",
) -> dict[str, Any]:
    """`heads` is "8/2x128" for 8 heads of queries and 2 of keys, each 128 wide. A check varies only the numbers.

    `static` names the cache's masks to give: "lengths", "key_mask" or "lengths+key_mask".
    """
    of_queries, of_keys, width = map(int, re.split("[/x]", heads))

    def draw(count: int, length: int) -> Tensor:
        x = torch.randn(batch, length, count, width, device=device, dtype=getattr(torch, dtype)).transpose(1, 2)
        return (x if transposed else x.contiguous()).requires_grad_(grad)

    q, k, v = draw(of_queries, queries), draw(of_keys, keys or queries), draw(of_keys, keys or queries)
    documents = None if ids is None else torch.empty(batch, keys or queries, device=device, dtype=getattr(torch, ids))
    given: dict[str, Any] = {"q": q, "k": k, "v": v, "causal": causal, "window": window, "documents": documents}
    if "lengths" in static:
        given["lengths"] = torch.empty(batch, device=device, dtype=torch.int64)
    if "key_mask" in static:
        given["key_mask"] = torch.empty(batch, k.shape[2], device=device, dtype=torch.bool)
    fill(**given)
    return given


def fill(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> None:
    """About eight documents of random lengths in each sequence; a cache at least half full, and padded on the left."""
    keys = k.shape[2]
    if (ids := _writable(given.get("documents"))) is not None:
        ids.copy_((torch.rand(ids.shape, device=ids.device) < 7 / keys).cumsum(-1))
    if (lengths := _writable(given.get("lengths"))) is not None:
        most = min(keys, torch.iinfo(lengths.dtype).max)
        lengths.random_(most // 2, most + 1)
    if (seen := _writable(given.get("key_mask"))) is not None:
        padding = torch.randint(keys // 8 + 1, (*seen.shape[:-1], 1), device=seen.device)
        seen.copy_(torch.arange(seen.shape[-1], device=seen.device) >= padding)


def _writable(mask: Tensor | None) -> Tensor | None:
    """An expanded tensor can't be written whole."""
    if mask is None or not mask.numel():
        return None
    return mask[:1] if mask.ndim and mask.stride(0) == 0 else mask


# FlexAttention is compiled for each dtype, width, layout and count of heads, so the cases share theirs.
_BF16 = {"batch": 2, "queries": 4096, "heads": "8/2x128"}
_FP16 = {"batch": 2, "queries": 4000, "heads": "16/16x64", "dtype": "float16", "transposed": True}
_DECODING = {"batch": 4, "queries": 1, "keys": 2048, "heads": "32/8x128", "static": "lengths+key_mask"}  # Llama 3 8B
_GEMMA = {"batch": 2, "queries": 2048, "heads": "8/4x256", "transposed": True}  # Gemma 3 4B

TIMED: list[dict[str, Any]] = [
    *(_BF16 | mask | {"grad": grad} for mask in ({}, {"window": 1024}, {"ids": "int64"}) for grad in (False, True)),
    _BF16 | {"causal": False},
    _FP16,
    _FP16 | {"window": 1024},
    _BF16 | {"queries": 1024},  # a short prompt
    *(_GEMMA | {"window": 1024, "grad": grad} for grad in (False, True)),
    _GEMMA | {"grad": True},
    _DECODING,
    _DECODING | {"batch": 1, "keys": 256, "static": "lengths"},
    _DECODING | {"heads": "14/2x64", "dtype": "float16"},  # Qwen2.5 0.5B
]
EDGES: list[dict[str, Any]] = [
    _BF16 | {"queries": 256, "keys": 896, "causal": False, "window": 200, "ids": "int64"},
    _FP16 | {"queries": 300, "keys": 777},
    _GEMMA | {"queries": 333, "ids": "int64", "grad": True},
    _DECODING | {"queries": 5, "keys": 777, "heads": "8/4x256", "window": 200},
    _DECODING | {"queries": 3, "keys": 333, "heads": "3/3x80", "causal": False, "static": "key_mask"},
]
