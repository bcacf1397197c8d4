"""The loss's variant in Triton's interpreter, with chunks and steps small enough for small inputs to have several."""

import losses
import torch

from kernelgate.kernels._cross_entropy import chunked
from kernelgate.kernels._cross_entropy import linear_cross_entropy_chunked as variant

CPU = torch.device("cpu")
adds_to_fp32 = True


def mm(a, b, out_dtype, *, out):
    return out.copy_(a.to(out_dtype) @ b.to(out_dtype))


def addmm(addend, a, b, out_dtype, *, beta=1, alpha=1, out):
    if not adds_to_fp32:
        raise RuntimeError("self and mat2 must have the same dtype")
    return out.copy_(addend + a.to(out_dtype) @ b.to(out_dtype))


# torch has these only on a GPU.
library = torch.library.Library("aten", "IMPL")
library.impl("mm.dtype_out", mm, "CPU")
library.impl("addmm.dtype_out", addmm, "CPU")
torch.manual_seed(0)
torch._C._set_deterministic_algorithms(True, warn_only=True)  # new memory is NaN
chunked.CHUNK_TOKENS, chunked._TILE, chunked._SLAB, chunked.ROW_WARPS, chunked.ROW_VECTORS = 4, 2, 128, 1, 1
chunked.NARROW_CHUNKS = 2

for dtype in ("float32", "float16", "bfloat16"):
    for more in (
        {"tokens": 1, "words": 1},
        {"tokens": 11, "words": 257, "strided": True, "divisor": "tensor"},
        {"words": 512, "train": "hidden", "softcap": 2.0, "divisor": "number"},
        {"train": "weight", "softcap": 1e4},
        {"train": "none"},
        {"ignored": 1.0},
    ):
        losses.assert_right(variant, losses.small(CPU, dtype, **more))
chunked.ROW_VECTORS = 4  # one step, which is quicker
losses.rows_alone(CPU, 1001, None)
losses.rows_alone(CPU, 301, 30.0)
losses.extreme_values(variant, CPU, "float32")
losses.loss_scaling(variant, CPU)
losses.backward_passes(variant, CPU)
losses.second_derivative_with_tied_embeddings(variant, CPU)
losses.autocast(variant, CPU)
losses.compiling(variant, CPU, "aot_eager")

adds_to_fp32 = False
chunked.adds_to_fp32.cache_clear()
losses.assert_right(variant, losses.small(CPU, "float16", tokens=11))
print("right")
