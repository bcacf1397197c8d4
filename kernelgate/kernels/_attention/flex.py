"""FlexAttention, with a mask function that reads its bounds from tensors: a new length or window is no new compile."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._attention import masks
from kernelgate.kernels._attention.layout import packed
from kernelgate.kernels._launch import is_traced, needs_grad, traceable

BLOCK = 128
_WIDEST = 128  # beyond it, the tiles below would overflow shared memory

# Tiles small enough for two blocks to share an SM. A backward pass was fastest with Inductor's own choice.
OPTIONS: dict[str, dict[str, Any]] = {
    "flex": {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_warps": 4, "fwd_num_stages": 3},
    "flex_tma": {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_warps": 4, "fwd_num_stages": 2, "USE_TMA": True},
    "flex_flash": {"BACKEND": "FLASH"},
}

_compiled: dict[object, Callable[..., Tensor]] = {}


def fits(call: masks.Call) -> bool:
    """Fewer queries go to another kernel, with other options."""
    return call.q.shape[2] >= BLOCK and 16 <= call.q.shape[3] <= _WIDEST


def tma_fits(call: masks.Call) -> bool:
    """TMA slows a backward pass, and a mask that loads ids, so neither is worth a compile."""
    return fits(call) and call.documents is None and not call.training()


def attend(call: masks.Call, kind: str) -> Tensor:
    """`kind` names a set of options."""
    q, k, v = _dense(call.q), _dense(call.k), _dense(call.v)
    queries, keys, (low, high), ids, scale = q.shape[2], k.shape[2], call.band(), call.ids(), call.scale
    # On Blackwell, the flash back end takes two tiles of queries at a time.
    rows = 2 * BLOCK if kind == "flex_flash" and torch.cuda.get_device_capability(q.device)[0] >= 10 else BLOCK
    whole = True if queries % rows == 0 and keys % BLOCK == 0 else False  # noqa: SIM210 (it may be symbolic)
    mask = block_mask(q, ids, keys, low, high, rows)
    if torch.compiler.is_dynamo_compiling():
        return _fused(kind, q, k, v, mask, rows, whole, scale)
    tensors = [(x.shape[1], x.is_contiguous(), needs_grad(x)) for x in (q, k, v)]
    key = kind, whole, scale, ids is None, q.device, q.dtype, q.shape[3], *tensors

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _run_compiled(key, kind, q, k, v, mask, rows, whole, scale)

    if call.training() and not is_traced():
        return _Repeatable.apply(run, q, k, v)  # type: ignore[no-any-return, no-untyped-call]
    return run(q, k, v)


class _Repeatable(torch.autograd.Function):
    """A compiled backward pass may overwrite what the forward one saved, and then refuses to run twice.

    That is turned off around both passes. The inner graph hangs on a saved tensor, and is freed with it.
    """

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        leaves = [x.detach().requires_grad_(needed) for x, needed in zip(inputs, ctx.needs_input_grad[1:], strict=True)]
        with torch.enable_grad(), _without_donation():
            out = run(*leaves)
        ctx.save_for_backward(out, *leaves)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("attention: FlexAttention has no second derivative")
        out, *leaves = ctx.saved_tensors
        with _without_donation():
            found = iter(torch.autograd.grad(out, [x for x in leaves if x.requires_grad], d_out, retain_graph=True))
        return None, *(next(found) if x.requires_grad else None for x in leaves)


def _without_donation() -> Any:
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def _run_compiled(key: object, *args: Any) -> Tensor:
    """Dynamo limits the recompiles of a code object, and then runs it unfused. So each kind of call gets its own copy.

    `fullgraph` makes the limit an error. A kind that reaches it all the same starts again with another copy.
    """
    if (function := _compiled.get(key)) is not None:
        with contextlib.suppress(torch._dynamo.exc.FailOnRecompileLimitHit):
            return function(*args)
    from torch.fx.experimental import _config

    function = torch.compile(types.FunctionType(_fused.__code__.replace(), globals()), fullgraph=True, dynamic=True)
    # Otherwise, sizes that happen to be equal in this call would have to stay so.
    with _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        out: Tensor = function(*args)
    _compiled[key] = function
    return out


def _fused(
    kind: str, q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], rows: int, whole: bool, scale: float | None
) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import guard_scalar
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    low, high = mask[8], mask[9]

    def in_band(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query + low) & (key <= query + high)

    visible = in_band
    if len(mask) > 10:
        query_ids, key_ids = mask[10], mask[11]

        def visible(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return in_band(sequence, head, query, key) & (query_ids[sequence, query] == key_ids[sequence, key])

    fields: list[Any] = [(q.shape[2], k.shape[2]), *mask[:8], (guard_scalar(rows), BLOCK), visible]
    # Inductor can't tell that a symbolic length is whole blocks, and would check bounds everywhere.
    options: Any = {**OPTIONS[kind], "IS_DIVISIBLE": whole}
    scale = None if scale is None else guard_scalar(scale)
    return flex_attention(q, k, v, block_mask=BlockMask(*fields), scale=scale, enable_gqa=True, kernel_options=options)


def _dense(x: Tensor) -> Tensor:
    """With gaps between its rows, a symbolic stride isn't known to be aligned, and the loads would be narrow."""
    x = packed(x if x.is_contiguous() or x.transpose(1, 2).is_contiguous() else x.contiguous())
    return x.view_as(x)  # Inductor fails on an input that is the base of another


def block_mask(q: Tensor, ids: Tensor | None, keys: int, low: int, high: int, rows: int) -> list[Tensor]:
    """From the cache only if it can't go stale.

    Ids may be overwritten by a kernel or a graph's replay, which leave no trace on the tensor. And a compiled or
    captured graph would go on reading a mask after its eviction.
    """
    sizes = q.shape[0], q.shape[2], keys, low, high, rows
    if ids is not None or is_traced() or torch.cuda.is_current_stream_capturing():
        return _fresh_mask(q.device, ids, *sizes)
    return _cached_mask(q.device, torch._C._cuda_getCurrentRawStream(q.get_device()), *sizes[1:])


def build_mask(
    device: torch.device, ids: Tensor | None, batch: int, queries: int, keys: int, low: int, high: int, rows: int
) -> list[Tensor]:
    """A BlockMask's eight tensors, `low` and `high`, and with documents the ids of the queries and of the keys."""
    from kernelgate.kernels._attention.blocks import fill_lists

    with torch.inference_mode(False):  # or it couldn't be saved for a later call's backward pass
        mask = _empty_mask(device, ids, batch, queries, keys, low, high, rows)
    if ids is not None:
        mask[10].copy_(ids[:, keys - queries :])
        ids = mask[11].copy_(ids)
    fill_lists(mask[:10], ids, queries, keys, low, high, rows, BLOCK)
    return mask


def _empty_mask(
    device: torch.device, ids: Tensor | None, batch: int, queries: int, keys: int, low: int, high: int, rows: int
) -> list[Tensor]:
    sequences, down, across = 1 if ids is None else batch, (queries + rows - 1) // rows, (keys + BLOCK - 1) // BLOCK
    by_query = [(sequences, 1, down), (sequences, 1, down, across)]
    by_key = [(sequences, 1, across), (sequences, 1, across, down)]
    mask = [torch.empty(shape, dtype=torch.int32, device=device) for shape in [*by_query * 2, *by_key * 2, (), ()]]
    return mask if ids is None else [*mask, ids.new_empty(batch, queries), ids.new_empty(batch, keys)]


_fresh_mask = traceable("attention_block_mask", build_mask, _empty_mask)


@functools.lru_cache(maxsize=16)
def _cached_mask(device: torch.device, stream: int, *sizes: int) -> list[Tensor]:
    """One for each stream, since another might read it before it is written, or after it is freed."""
    return build_mask(device, None, 1, *sizes)
