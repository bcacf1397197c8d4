"""Quantising and dequantising against a device copy of as many bytes, interleaved. Exits with 1 on a missed target.

    python benchmarks/quantize.py

The copy reads half of those bytes and writes half, so a row's ratio is its share of copy bandwidth.
"""

import functools
import sys

import torch
from paired import GPU, pair, show

import kernelgate
from kernelgate.kernels import dequantize, quantize
from kernelgate.kernels._quantize import cases

ROWS, COLS, TARGET = 16384, 8192, 0.8


def against_copy(case: dict, target: float | None) -> bool:
    x, format, tensor_scale = cases.to_quantize(GPU, **case)
    q = quantize(x, format, tensor_scale)
    source = torch.empty(cases.moved_bytes(**case) // 2, dtype=torch.uint8, device=GPU).random_()
    copy = functools.partial(torch.empty_like(source).copy_, source)
    label = f"{format}{' with a tensor scale' * (tensor_scale is not None)}, {case['dtype']}"
    label += f", {case['cols']} wide" * (case["cols"] != COLS)
    there = show(f"quantize {label}", pair(copy, functools.partial(quantize, x, format, tensor_scale)), target)
    back = show(f"dequantize {label}", pair(copy, functools.partial(dequantize, q, x.dtype)), target)
    return there and back


def main() -> int:
    print(f"{torch.cuda.get_device_name(GPU)}, {ROWS}×{COLS}: a copy → ours")
    with kernelgate.override({"quantize": "one_pass", "dequantize": "one_pass"}):
        met = [
            against_copy({"rows": ROWS, "cols": COLS, "dtype": dtype, **kind}, TARGET)
            for dtype in ("bfloat16", "float16", "float32")
            for kind in cases.KINDS
        ]
        against_copy({"rows": ROWS, "cols": COLS - 1, "dtype": "bfloat16", "format": "mxfp4"}, None)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
