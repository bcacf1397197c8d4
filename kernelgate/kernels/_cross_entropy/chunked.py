"""The loss and both gradients in one pass over chunks of tokens, with no matmul done twice.

For each chunk, cuBLAS writes the logits, a kernel turns them into their gradient in place, and cuBLAS multiplies that
by the weight and by the hidden states.
"""

import functools
from typing import Any

import torch
import triton

from kernelgate.kernels._cross_entropy import kernels
from kernelgate.kernels._launch import on_device

# Each chunk reads and writes the weight's whole gradient, so large chunks are the fast ones.
CHUNK_TOKENS, CHUNK_BYTES = 4096, 2**30
_SPLIT_FROM = 2048  # tokens: the halves of fewer would be bound by that traffic
# Each chunk rounds the weight's gradient once. With more chunks than this, it is summed in fp32.
NARROW_CHUNKS = 4
AMPLE_TOKENS = 2048  # a chunk of this many hides that traffic, so a larger one is taken only to avoid fp32
# A block's warps, each thread's 16-byte loads in one step along a row, and the steps that are under way at once.
ROW_WARPS, ROW_VECTORS, ROW_STAGES = 32, 2, 1
_SCALE_BLOCK = 8192
_ROW_ALIGNMENT = 64  # elements: cuBLAS's fast kernels need aligned rows, whatever the vocabulary
_SLAB = 16384  # rows of the weight's gradient that are added at a time, where cuBLAS can't add them
_TILE = 128  # rows of a matmul's tile
# Puts a probability of 1 near the top of fp16's range, so that those of a large vocabulary don't vanish.
_FP16_GAIN = 2.0**14


def most_tokens(words: int, itemsize: int) -> int:
    return max(_TILE, min(CHUNK_TOKENS, CHUNK_BYTES // (words * itemsize) // _TILE * _TILE))


def chunk_tokens(tokens: int, words: int, itemsize: int) -> int:
    """The chunks are as equal as whole tiles allow."""
    wanted = max(min(NARROW_CHUNKS, triton.cdiv(tokens, AMPLE_TOKENS)), 2 if tokens >= _SPLIT_FROM else 1)
    chunks = max(triton.cdiv(tokens, most_tokens(words, itemsize)), wanted)
    return int(min(tokens, triton.cdiv(tokens, chunks * _TILE) * _TILE))


def new_gradients(
    hidden: torch.Tensor, weight: torch.Tensor, for_hidden: bool, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Empty where not wanted. fp16 lacks the range for gradients that a loss scale has yet to multiply."""
    dtype = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
    is_long = hidden.shape[0] > NARROW_CHUNKS * most_tokens(weight.shape[0], hidden.itemsize)
    return (
        hidden.new_empty(hidden.shape if for_hidden else 0, dtype=dtype),
        weight.new_empty(weight.shape if for_weight else 0, dtype=torch.float32 if is_long else dtype),
    )


def launch(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    divisor: torch.Tensor | None,
    ignore_index: int,
    softcap: float | None,
    for_hidden: bool,
    for_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The loss, a factor, and the gradients of hidden and weight, which have yet to be multiplied by that factor."""
    tokens, words = len(hidden), len(weight)
    # cuBLAS reads rows or columns in place. torch would copy any other layout for each product.
    hidden, weight = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (hidden, weight))
    labels = labels.long().contiguous()
    divisor = ((labels != ignore_index).sum() if divisor is None else divisor.reshape(())).float()
    differentiate = for_hidden or for_weight
    if differentiate and hidden.dtype == torch.float16:
        is_zero = divisor == 0  # an infinite factor would spoil the zeros of ignored tokens
        gain = torch.full_like(divisor, _FP16_GAIN).masked_fill_(is_zero, torch.inf)
        factor = (divisor * _FP16_GAIN).reciprocal_().masked_fill_(is_zero, 1)
    else:
        gain, factor = divisor.reciprocal(), torch.ones_like(divisor)

    step = chunk_tokens(tokens, words, hidden.itemsize)
    buffer = hidden.new_empty(step, triton.cdiv(words, _ROW_ALIGNMENT) * _ROW_ALIGNMENT)
    losses = divisor.new_empty(tokens)
    of_hidden, of_weight = new_gradients(hidden, weight, for_hidden, for_weight)
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        states = hidden[chunk]
        logits = buffer[: len(states), :words]
        _multiply(states, weight.T, logits)
        row_losses(logits, labels[chunk], losses[chunk], gain, ignore_index, softcap, differentiate)
        if for_hidden:
            _multiply(logits, weight, of_hidden[chunk])
        if for_weight:
            _multiply(logits.T, states, of_weight, add=start > 0)
    return losses.sum() / divisor, factor, of_hidden, of_weight


def row_losses(
    logits: torch.Tensor,
    labels: torch.Tensor,
    losses: torch.Tensor,
    gain: torch.Tensor,
    ignore_index: int,
    softcap: float | None,
    differentiate: bool,
) -> None:
    """Fill `losses`, and perhaps replace the logits by `gain` times their gradient. Rows must be padded to vectors."""
    sizes = logits.shape[1], logits.stride(0)
    options = ignore_index, float(softcap or 1), int(differentiate), softcap is not None
    with on_device(logits):
        kernels.cross_entropy_rows[(len(logits),)](
            logits,
            labels,
            losses,
            gain,
            *sizes,
            *options,
            32 * ROW_WARPS * ROW_VECTORS,
            ROW_STAGES,
            num_warps=ROW_WARPS,
        )


def scaled(gradient: torch.Tensor, incoming: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`gradient * incoming * factor`, in place if the dtype stays."""
    in_place = gradient.dtype == dtype
    out = gradient if in_place else torch.empty_like(gradient, dtype=dtype)
    with on_device(gradient):
        kernels.scale_gradient[(triton.cdiv(out.numel(), _SCALE_BLOCK),)](
            gradient, out, incoming, factor, out.numel(), in_place, _SCALE_BLOCK, num_warps=8
        )
    return out


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, add: bool = False) -> None:
    """With `out=`, autocast changes nothing."""
    wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if not add:
        torch.mm(a, b, **wider, out=out)
    elif not wider or adds_to_fp32(a.dtype, a.device):
        torch.addmm(out, a, b, **wider, out=out)
    else:
        for rows, sums in zip(a.split(_SLAB), out.split(_SLAB), strict=True):
            sums += torch.mm(rows, b, **wider, out=torch.empty_like(sums))


@functools.cache
def adds_to_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Some releases of torch want `addmm`'s addend to have the operands' dtype, even if the result is fp32."""
    operand = torch.zeros(16, 16, dtype=dtype, device=device)
    total = operand.float()
    try:
        torch.addmm(total, operand, operand, out_dtype=total.dtype, out=total)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
