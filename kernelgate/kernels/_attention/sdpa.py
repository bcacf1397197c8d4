"""torch's own fused attention: as a program would call it, and each back end by itself.

A back end is called as its operator, since `sdpa_kernel` would change switches that other threads read.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from kernelgate.flags.tracing import constant_when_compiled
from kernelgate.kernels._attention import masks
from kernelgate.kernels._attention.layout import packed, with_like_gradient

_aten = torch.ops.aten


def ordinary(call: masks.Call) -> Tensor:
    """`scaled_dot_product_attention` on the queries and keys that take part, with a dense mask only if it needs one."""
    q, k, v, ids = call.q, call.k, call.v, call.ids()
    if q.numel() == 0 or v.numel() == 0:  # the fused kernels refuse these, and the output must still have gradients
        k, v = _repeated(q, k, v)
        return (q @ k.mT).softmax(-1) @ v
    queries, keys, (low, high) = q.shape[2], k.shape[2], call.band()
    if high < 0:  # the first queries see nothing, and back ends disagree on what that gives
        rest = masks.Call(q[:, :, -high:], k, v, call.causal, call.window, None, call.scale)
        return functional.pad(ordinary(rest), (0, 0, -high, 0))
    if low > 0:  # no query sees the first keys
        k, v, ids = k[:, :, low:], v[:, :, low:], None if ids is None else ids[:, low:]
        keys, low, high = keys - low, 0, high - low

    q, k, v = packed(q), packed(k), packed(v)
    mask, triangular = None, False
    if ids is not None or _needs_mask(queries, keys, low, high):
        mask = masks.dense(q, k, low, high, ids)
    elif high < keys - 1:
        triangular = True
    if mask is not None or q.itemsize > 2:  # the back end that takes these knows no groups
        k, v = _repeated(q, k, v)
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 (a symbolic bool is refused)
    out = functional.scaled_dot_product_attention(q, k, v, mask, 0.0, triangular, scale=call.scale, enable_gqa=grouped)
    return with_like_gradient(out)


def prepare(call: masks.Call) -> Callable[..., Tensor] | None:
    """`ordinary`, for a call that torch can take as it stands."""
    q, k, v, scale = call.q, call.k, call.v, call.scale
    queries, keys, (low, high), grouped = q.shape[2], k.shape[2], call.band(), q.shape[1] != k.shape[1]
    if call.has_cache() or call.documents is not None or q.numel() == 0 or v.numel() == 0:
        return None
    if high < 0 or low > 0 or _needs_mask(queries, keys, low, high) or (grouped and q.itemsize > 2):
        return None
    if any(packed(x) is not x for x in (q, k, v)):
        return None
    triangular, training = high < keys - 1, call.training()
    # Calls that share this function may differ in the stride of a dimension of size 1, which torch's kernels look at.
    q_steps, k_steps, v_steps = (x.stride() if 1 in x.shape and x.is_contiguous() else None for x in (q, k, v))

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
        if (
            (q_steps and q.stride() != q_steps)
            or (k_steps and k.stride() != k_steps)
            or (v_steps and v.stride() != v_steps)
        ):
            q, k, v = packed(q), packed(k), packed(v)
        out = functional.scaled_dot_product_attention(q, k, v, None, 0.0, triangular, scale=scale, enable_gqa=grouped)
        return with_like_gradient(out) if training else out

    return attend


def _needs_mask(queries: int, keys: int, low: int, high: int) -> bool:
    """Whether the band is neither everything nor what `is_causal` says."""
    return low > 1 - queries or 0 < high < keys - 1


def flash_fits(call: masks.Call) -> bool:
    return call.documents is None and _usable("flash", call)


def flash(call: masks.Call) -> Tensor:
    """This kernel aligns its masks with the last key, and has a sliding window that the public call doesn't offer."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    behind = None if call.window is None else min(call.window, keys) - 1
    ahead = 0 if call.causal and call.window is not None else behind
    q, k, v = (packed(x).transpose(1, 2) for x in (call.q, call.k, call.v))
    out: Tensor = _aten._flash_attention_forward(
        *(q, k, v, None, None, queries, keys, 0.0, call.causal, False),
        scale=call.scale,
        window_size_left=behind,
        window_size_right=ahead,
    )[0]
    return with_like_gradient(out).transpose(1, 2)


def cudnn_fits(call: masks.Call) -> bool:
    return _plain(call) and call.q.shape[2] > 1 and _usable("cudnn", call)


def cudnn(call: masks.Call) -> Tensor:
    return _fused(_aten._scaled_dot_product_cudnn_attention, call, call.k, call.v)


def efficient_fits(call: masks.Call) -> bool:
    return _plain(call) and _usable("efficient", call)


def efficient(call: masks.Call) -> Tensor:
    return _fused(_aten._scaled_dot_product_efficient_attention, call, *_repeated(call.q, call.k, call.v))


def _plain(call: masks.Call) -> bool:
    """Whether `is_causal`, which aligns the first query with the first key, can say the mask."""
    return call.documents is None and call.window is None and (not call.causal or call.q.shape[2] == call.k.shape[2])


def _usable(back_end: str, call: masks.Call) -> bool:
    return _torch_allows(back_end, call.q.device, call.q.dtype, operator.index(call.q.shape[3]), call.training())


@constant_when_compiled
def _torch_allows(back_end: str, device: torch.device, dtype: torch.dtype, width: int, training: bool) -> bool:
    """Which widths and types a back end takes depends on the GPU and on the build, and only torch knows."""
    with torch.inference_mode(False), torch.cuda.device(device):
        x = torch.empty(1, 1, 64, width, device=device, dtype=dtype, requires_grad=training)
        return bool(getattr(cuda, f"can_use_{back_end}_attention")(cuda.SDPAParams(x, x, x, None, 0.0, False, False)))


def _fused(kernel: Callable[..., Any], call: masks.Call, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = packed(call.q), packed(k), packed(v)
    out: Tensor = kernel(q, k, v, None, call.training(), 0.0, call.causal, scale=call.scale)[0]
    return with_like_gradient(out)


def _repeated(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if q.shape[1] == k.shape[1]:
        return k, v
    group = q.shape[1] // k.shape[1]
    return k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
