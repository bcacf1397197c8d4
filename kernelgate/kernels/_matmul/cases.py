"""The classes of products that share a flag, and the cases that stand for them."""

from typing import Any

import torch

from kernelgate.kernels._matmul import operands

_SIZES = (64, 256, 1024, 4096, 16384)


def size_class(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_streamk: bool = False,
    out_dtype: torch.dtype | None = None,
) -> str:
    if operands.problem(a, b, out, out_dtype):
        return "invalid"
    name = _shape_class(a.shape[0], b.shape[1], a.shape[1])
    if operands.result_dtype(a, out, out_dtype) != operands.result_dtype(a, None, None):
        name += " to " + str(operands.result_dtype(a, out, out_dtype)).removeprefix("torch.")
    # An ordinary `out` is what the op would have made itself.
    if out is not None and not (out.is_contiguous() and (torch.compiler.is_compiling() or out.data_ptr() % 16 == 0)):
        name += " into a view"
    return name


def _shape_class(m: int, n: int, k: int) -> str:
    """The named classes are where one thing decides the speed throughout, so that a few cases speak for the rest."""
    if n % 64 == 0 and k % 64 == 0:
        # Reading B. The gain is a few microseconds whatever its size, and beyond these sizes cuBLAS is level.
        if m <= 64 and n >= 2048 and k >= 2048 and 2**23 <= n * k <= 2**26:
            return "few rows" if n * k >= 2**25 else "few rows, small weight"
        if 64 < m <= 256 and 64 < n <= 256 and k >= 2**16 and m % 64 == 0:  # splitting K
            return "deep"
        if m >= 4096 and n >= 4096 and 256 <= k <= 512 and m * n >= 2**25:  # writing the output
            return "shallow"
        if m >= 4096 and n >= 4096 and k >= 4096 and m * n * k >= 2**39:  # the tensor cores, and the power limit
            return "huge"
        return f"up to {_bound(m)}×{_bound(n)}×{_bound(k)}"
    return f"ragged, up to {_bound(m)}×{_bound(n)}×{_bound(k)}"


def _bound(size: int) -> str:
    for bound in _SIZES:
        if size <= bound:
            return str(bound)
    return "any"


def inputs(
    device: torch.device, m: int, n: int, k: int, dtype: str, layout: str, out: str = "", grad: bool = False
) -> dict[str, Any]:
    """In `layout`, n is a matrix that lies by rows, and t one that lies by columns."""

    def random(rows: int, cols: int, lie: str) -> torch.Tensor:
        kind: torch.dtype = getattr(torch, dtype)
        shape = (rows, cols) if lie == "n" else (cols, rows)
        matrix = torch.randn(shape, device=device, dtype=torch.bfloat16 if kind in operands.FP8 else kind).to(kind)
        return (matrix if lie == "n" else matrix.T).requires_grad_(grad)

    made = {"a": random(m, k, layout[0]), "b": random(k, n, layout[1])}
    return made | {"out": torch.empty(m, n, device=device, dtype=getattr(torch, out))} if out else made


def reference(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, **_: object) -> torch.Tensor:
    return a @ b


def _cases(dtype: str, layouts: str, *shapes: tuple[int, int, int], **more: object) -> list[dict[str, object]]:
    return [
        {"m": m, "n": n, "k": k, "dtype": dtype, "layout": layout, **more}
        for layout in layouts.split()
        for m, n, k in shapes
    ]


# Each class has an ordinary shape, and one from its awkward end.
TIMED = [
    *_cases("bfloat16", "nn nt", (16, 14336, 4096), (64, 4096, 8192)),
    *_cases("float16", "nt", (16, 14336, 4096), (64, 4096, 8192)),
    # Decoding, on the attention and MLP weights of Llama 3 8B and Qwen3 1.7B.
    *_cases("bfloat16", "nt", (1, 2048, 6144), (32, 4096, 2048), (32, 6144, 4096)),
    *_cases("bfloat16", "nn tn", (256, 256, 65536), (128, 192, 65536)),
    *_cases("bfloat16", "nn nt", (8192, 8192, 512), (4200, 8000, 256)),
    *_cases("bfloat16", "nn nt", (8192, 8192, 8192), (9000, 14400, 4288)),
]
EDGES = [
    *_cases("bfloat16", "nt", (1, 8, 8)),
    *_cases("bfloat16", "nn", (2904, 2312, 1032), out="bfloat16"),
    *_cases("float16", "tt", (328, 520, 2600), out="float32"),
    *_cases("bfloat16", "nt", (333, 520, 200), grad=True),
    *_cases("float8_e4m3fn", "nt", (1500, 2320, 1424)),
    *_cases("float32", "tn", (131, 77, 515)),
]
