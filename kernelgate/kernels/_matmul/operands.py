"""What `matmul` asks of its arguments, and what the kernels ask besides."""

import torch

from kernelgate.kernels._launch import is_plain

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HALVES = (torch.bfloat16, torch.float16)
RESULTS = (*HALVES, torch.float32)
# Coordinates are 32 bits, and so is the count of steps that Stream-K shares out.
_MOST_ROWS, _MOST_DEPTH = 2**31 - 2**12, 2**26


def result_dtype(a: torch.Tensor, out: torch.Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if out is not None:
        return out.dtype
    return out_dtype or (torch.bfloat16 if a.dtype in FP8 else a.dtype)


def is_exact_fp32(dtype: torch.dtype) -> bool:
    """Unless torch is set to round fp32 inputs to TF32, neither do we."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def problem(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, out_dtype: torch.dtype | None) -> str | None:
    """What is wrong with a call, as far as can be told without addresses."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return f"it takes two tensors, not a {type(a).__name__} and a {type(b).__name__}"
    if a.ndim != 2 or b.ndim != 2:
        return f"it takes two matrices, not tensors of {a.ndim} and {b.ndim} dimensions"
    if a.shape[1] != b.shape[0]:
        return f"a ({a.shape[0]}×{a.shape[1]}) and b ({b.shape[0]}×{b.shape[1]}) cannot be multiplied"
    if a.device != b.device:
        return f"a is on {a.device}, and b on {b.device}"
    if a.dtype != b.dtype and not (a.dtype in FP8 and b.dtype in FP8) and not torch._C._is_any_autocast_enabled():
        return f"a is {a.dtype}, and b is {b.dtype}"
    if out is None and out_dtype is None:
        return None
    if out is not None and (wrong := _out_problem(a, b, out, out_dtype)):
        return wrong
    dtype = result_dtype(a, out, out_dtype)
    if (dtype != a.dtype or dtype in FP8) and (dtype not in RESULTS or a.dtype not in (*RESULTS, *FP8)):
        return f"{a.dtype} inputs can't give a {dtype} result; from FP8, fp16, bf16 or fp32 it is fp16, bf16 or fp32"
    return None


def _out_problem(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, out_dtype: torch.dtype | None) -> str | None:
    if not isinstance(out, torch.Tensor):
        return f"out is a {type(out).__name__}, not a tensor"
    if out.shape != (a.shape[0], b.shape[1]):
        return f"out has shape {list(out.shape)}, and the product {[a.shape[0], b.shape[1]]}"
    if out.device != a.device:
        return f"out is on {out.device}, and a on {a.device}"
    if out_dtype is not None and out_dtype != out.dtype:
        return f"out is {out.dtype}, and out_dtype {out_dtype}"
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        return "a product into out has no gradients; leave out out, or use torch.no_grad()"
    if out is a or out is b:
        return f"out overlaps {'a' if out is a else 'b'}"
    (rows, cols), (down, along) = out.shape, out.stride()
    apart = (rows < 2 or down > 0) and (cols < 2 or along > 0)
    if rows > 1 and cols > 1:
        apart = apart and (down > (cols - 1) * along or along > (rows - 1) * down)
    return None if apart or out.numel() == 0 else f"out overlaps itself, with strides {[down, along]}"


def require_apart(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    memory = out.untyped_storage()
    start = memory.data_ptr()
    end = start + memory.nbytes()
    for name, matrix in (("a", a), ("b", b)):
        if start and start <= matrix.data_ptr() < end and _overlap(matrix, out):
            raise ValueError(f"matmul: out overlaps {name}")


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Exact for blocks of one matrix. Other views that interleave count as overlapping."""
    if one.numel() == 0 or other.numel() == 0:
        return False
    extents = []
    for matrix in (one, other):
        (inner, width), (outer, height) = sorted(zip(matrix.stride(), matrix.shape, strict=True))
        size = matrix.itemsize
        extents.append((matrix.data_ptr(), ((width - 1) * inner + 1) * size, outer * size, height))
    (start, width, pitch, height), (later, later_width, later_pitch, _) = sorted(extents)
    if later >= start + (height - 1) * pitch + width:
        return False
    return pitch != later_pitch or not pitch or not width <= (later - start) % pitch <= pitch - later_width


def suit_kernels(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, out_dtype: torch.dtype | None) -> bool:
    if problem(a, b, out, out_dtype) or not a.is_cuda or a.dtype not in (*RESULTS, *FP8):
        return False
    # A caller can ask for a variant anywhere, so no bucket keeps these away.
    if not (is_plain(a) and is_plain(b) and (out is None or is_plain(out))):
        return False
    if torch.is_autocast_enabled("cuda") and not a.dtype == b.dtype == torch.get_autocast_dtype("cuda"):
        return False
    if a.dtype.itemsize != b.dtype.itemsize or (a.dtype not in FP8 and a.dtype != b.dtype):
        return False
    if a.dtype in FP8 and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return False
    return 0 < a.shape[0] <= _MOST_ROWS and 0 < b.shape[1] <= _MOST_ROWS and 0 < a.shape[1] <= _MOST_DEPTH


def by_rows(matrix: torch.Tensor) -> bool:
    """Whether TMA can walk it row by row, given an aligned address."""
    down, along = matrix.stride()
    return along == 1 and down >= matrix.shape[1] and down * matrix.dtype.itemsize % 16 == 0


def by_columns(matrix: torch.Tensor) -> bool:
    down, along = matrix.stride()
    return down == 1 and along >= matrix.shape[0] and along * matrix.dtype.itemsize % 16 == 0


def suit_tma(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.dtype in FP8:  # tensor cores can't transpose FP8
        return by_rows(a) and by_columns(b)
    return a.dtype in HALVES and (by_rows(a) or by_columns(a)) and (by_rows(b) or by_columns(b))
