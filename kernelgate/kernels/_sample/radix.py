"""Launching radix.cu."""

import functools
from collections.abc import Callable
from ctypes import c_longlong, c_uint
from pathlib import Path

import torch

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, allocator
from kernelgate.kernels._topk.rows import Rows

SOURCE = Path(__file__).with_suffix(".cu")

THREADS = 512  # and as many bins
MOST_BLOCKS = 8  # for one row: the largest cluster that CUDA promises
BLOCKS_PER_SM = 2  # rows are split until the GPU has about this many
_LEAST_WORDS = 8192  # for each block: with fewer, the barriers cost more than another block saves
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of the mantissa, once widened to fp32


def blocks_per_row(rows: int, words: int, sms: int) -> int:
    most = max(1, min(MOST_BLOCKS, BLOCKS_PER_SM * sms // rows, words // _LEAST_WORDS))
    return 1 << most.bit_length() - 1


def defines(dtype: torch.dtype, clustered: bool) -> dict[str, object]:
    return {
        "ELEMENT": _cuda.ELEMENTS[dtype],
        "UNUSED_BITS": _UNUSED_BITS[dtype],
        "THREADS": THREADS,
        "MOST_BLOCKS": MOST_BLOCKS if clustered else 1,
    }


@functools.lru_cache(maxsize=PLANS)
def planned(rows: Rows, clustered: bool) -> Callable[..., torch.Tensor]:
    """It takes the logits, contiguous fp32 numbers, and the settings."""
    sms = torch.cuda.get_device_properties(rows.device).multi_processor_count
    kernel = _cuda.load(SOURCE, "sample_radix", rows.device, **defines(rows.dtype, clustered))
    words, blocks = rows.cols, blocks_per_row(rows.number, rows.cols, sms) if clustered else 1
    sizes = c_longlong(rows.stride), c_uint(words), c_uint(blocks)
    run = kernel.bound(rows.number * blocks, THREADS, *"PPP", *sizes, *"fId", cluster=blocks if clustered else 0)
    new = allocator(rows.device, rows.outer, torch.int64)

    def launch(
        logits: torch.Tensor,
        uniform: torch.Tensor,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> torch.Tensor:
        tokens, kept = new(), top_k if top_k and top_k < words else 0
        run(logits.data_ptr(), uniform.data_ptr(), tokens.data_ptr(), temperature, kept, top_p)
        return tokens

    return launch
