"""Running the selector's configuration whether or not it has won a trial, as tritonBLAS's interface has it."""

from collections.abc import Iterable
from itertools import product

import torch

from kernelgate.kernels._matmul import operands, paths
from kernelgate.kernels._matmul.gated import matmul
from kernelgate.kernels._matmul.plan import Plan

_WHOLE, _STREAM_K = ("wgmma", "tiled"), ("wgmma_stream_k", "stream_k")


class MatmulHeuristicResult:
    """The configuration for one shape and set of dtypes, from a model of the GPU. Nothing is timed."""

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        a_dtype: torch.dtype = torch.float16,
        b_dtype: torch.dtype = torch.float16,
        c_dtype: torch.dtype = torch.float16,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not all(isinstance(size, int) and size >= 0 for size in (m, n, k)):
            raise ValueError(f"m, n and k are whole numbers, zero or more, not {m!r}, {n!r} and {k!r}")
        both_fp8 = a_dtype in operands.FP8 and b_dtype in operands.FP8
        if not (both_fp8 or (a_dtype == b_dtype and a_dtype in operands.RESULTS)) or c_dtype not in operands.RESULTS:
            raise ValueError(
                f"there is no kernel for {a_dtype} × {b_dtype} → {c_dtype}: the inputs are both FP8, fp16, bf16 or"
                " fp32, and the result is fp16, bf16 or fp32"
            )
        self.m, self.n, self.k = m, n, k
        self.a_dtype, self.b_dtype, self.c_dtype = a_dtype, b_dtype, c_dtype
        self._device = device

    def variant(self, enable_streamk: bool = False) -> str:
        """The variant of `matmul` that runs it, given matrices that lie densely. It may be "baseline"."""
        if not (self.m and self.n and self.k and torch.cuda.is_available()):
            return "baseline"
        itemsize = self.a_dtype.itemsize
        reachable = itemsize < 4 and self.k * itemsize % 16 == 0 and (itemsize == 1 or self.n % 8 == 0)
        names = matmul.allowed(_candidates(enable_streamk), self._index())
        return next((name for name in names if reachable or paths.is_strided(name)), "baseline")

    def get_config(self, enable_streamk: bool = False) -> tuple[int, int, int, int]:
        """A tile's sizes along M, N and K, and how many rows of tiles are walked together."""
        plan = self._plan(enable_streamk)
        return plan.tile.m, plan.tile.n, plan.tile.k, plan.group * plan.tile.cluster_m

    def _plan(self, enable_streamk: bool) -> Plan:
        if (variant := self.variant(enable_streamk)) == "baseline":
            raise RuntimeError("there is no configuration: no GPU is visible, a size is zero, or the kernels are off")
        dtype = self.a_dtype
        return paths.plan_for(
            variant, self.m, self.n, self.k, dtype.itemsize, operands.is_exact_fp32(dtype), self._index()
        )

    def _index(self) -> int:
        index = None if self._device is None else torch.device(self._device).index
        return torch.cuda.current_device() if index is None else index

    def __repr__(self) -> str:
        return f"MatmulHeuristicResult({self.m}, {self.n}, {self.k}, {self.a_dtype}, {self.b_dtype}, {self.c_dtype})"


def matmul_lt(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, selector: MatmulHeuristicResult, enable_streamk: bool = False
) -> torch.Tensor:
    """Write `a @ b` to `out` with the selector's configuration, and return `out`."""
    if wrong := operands.problem(a, b, out, None) or _mismatch(a, b, out, selector):
        raise ValueError(f"matmul_lt: {wrong}")
    if a.is_cuda:
        for name in matmul.allowed(_candidates(enable_streamk), a.device):
            variant = matmul.variants[name]
            if variant.accepts and variant.accepts(a, b, out):
                return variant.function(a, b, out)  # type: ignore[no-any-return]
    return matmul.baseline(a, b, out)


def warmup(
    shapes: Iterable[tuple[int, int, int]],
    dtypes: Iterable[torch.dtype] = (torch.float16, torch.bfloat16),
    *,
    layouts: Iterable[str] = ("nn", "nt"),
    device: torch.device | str | int = "cuda",
) -> None:
    """Compile what `matmul` and `matmul_lt` would run for each (m, n, k), with and without Stream-K.

    In a layout, n is a matrix that lies by rows and t a transposed one. It multiplies zeros, so it needs their memory.
    """
    for shape, dtype, layout in list(product(shapes, dtypes, layouts)):
        if layout not in ("nn", "nt", "tn", "tt") or len(shape) != 3:
            raise ValueError(f"a shape is (m, n, k) and a layout nn, nt, tn or tt, not {shape!r} and {layout!r}")
        m, n, k = shape
        selector = MatmulHeuristicResult(m, n, k, dtype, dtype, torch.bfloat16 if dtype in operands.FP8 else dtype)
        a, b = (
            torch.zeros(size, dtype=dtype, device=device)
            if lie == "n"
            else torch.zeros(size[::-1], dtype=dtype, device=device).T
            for size, lie in zip(((m, k), (k, n)), layout, strict=True)
        )
        out = matmul(a, b)
        for enable_streamk in (False, True):
            matmul_lt(a, b, out, selector, enable_streamk)


def _candidates(enable_streamk: bool) -> tuple[str, ...]:
    return _STREAM_K if enable_streamk else _WHOLE


def _mismatch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, selector: MatmulHeuristicResult) -> str | None:
    if out is None or not isinstance(selector, MatmulHeuristicResult):
        return "it needs an out, and a MatmulHeuristicResult as its selector"
    given = (a.shape[0], b.shape[1], a.shape[1], a.dtype, b.dtype, out.dtype)
    if given != (selector.m, selector.n, selector.k, selector.a_dtype, selector.b_dtype, selector.c_dtype):
        return f"the selector is a {selector}, and the matrices need {given}"
    return None
