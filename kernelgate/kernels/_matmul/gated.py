"""The op, and its variants."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import kernelgate
from kernelgate.flags.lookup import refused
from kernelgate.kernels._launch import any_needs_grad, is_traced, traceable
from kernelgate.kernels._matmul import cases, operands, paths, vendor

Fits = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.dtype], bool]


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    reference=cases.reference,
    bucket=cases.size_class,
    unbucketed=["out"],
    flops=lambda m, n, k, **_: 2 * m * n * k,
    needs_gpu=True,
)
def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_streamk: bool = False,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The product of two matrices, summed in fp32.

    It has the dtype of `out`, or else `out_dtype`, or else the inputs', which for FP8 means bf16. `enable_streamk`
    forces a Stream-K kernel, unless those failed their check on this stack.
    """
    if wrong := operands.problem(a, b, out, out_dtype):
        raise ValueError(f"matmul: {wrong}")
    if out is None and out_dtype is None and a.dtype not in operands.FP8:
        return torch.mm(a, b)
    if out is not None and not is_traced():
        operands.require_apart(a, b, out)
    return vendor.product(a, b, out, operands.result_dtype(a, out, out_dtype))


def _prepare_baseline(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, **options: Any
) -> Callable[..., torch.Tensor] | None:
    if out is not None or options.get("out_dtype") or operands.problem(a, b, None, None) or a.dtype in operands.FP8:
        return None
    return lambda a, b, out=None, enable_streamk=False, out_dtype=None: torch.mm(a, b)


matmul.preparers["baseline"] = _prepare_baseline

_product = traceable(
    "matmul", paths.product, lambda a, b, dtype, variant: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
)
_product_into = traceable("matmul_into", paths.product_into, lambda a, b, out, variant: None, mutates=("out",))


class _Tracked(torch.autograd.Function):
    """The gradients are products of other shapes, so each goes through the op and gets its own bucket's choice."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, variant: str, ask: bool) -> Any:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.dtype, ctx.ask = a.dtype, ask
        return _product(a, b, dtype, variant)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (a, b), grad = ctx.saved_tensors, grad.to(ctx.dtype)
        # A traced gradient has no strides yet, so no bucket either.
        multiply: Any = torch.mm if torch.compiler.is_compiling() else functools.partial(matmul, enable_streamk=ctx.ask)
        of_a = None if b is None else multiply(grad, b.T)
        of_b = None if a is None else multiply(a.T, grad)
        return of_a, of_b, None, None, None


def _add(name: str, fits: Fits, requires: list[str], packages: tuple[str, ...] = ()) -> None:
    def variant(
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor | None = None,
        *,
        enable_streamk: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        if out is not None:
            _product_into(a, b, out, name)
            return out
        dtype = operands.result_dtype(a, None, out_dtype)
        if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            return _Tracked.apply(a, b, dtype, name, enable_streamk)  # type: ignore[no-any-return, no-untyped-call]
        return _product(a, b, dtype, name)

    def accepts(
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor | None = None,
        *,
        enable_streamk: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> bool:
        return (
            operands.suit_kernels(a, b, out, out_dtype)
            and not (a.dtype in operands.FP8 and refused("dtype.fp8", a.device))
            and fits(a, b, out, operands.result_dtype(a, out, out_dtype))
        )

    def prepare(
        a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, **options: Any
    ) -> Callable[..., torch.Tensor] | None:
        if out is not None or any_needs_grad(a, b):
            return None
        return paths.planned(a, b, operands.result_dtype(a, None, options.get("out_dtype")), name)

    matmul.preparers[name] = prepare
    asked = _asks_for_stream_k if name.endswith("stream_k") else None
    matmul.variant(name, requires=requires, accepts=accepts, packages=packages, asked=asked)(variant)


def _asks_for_stream_k(*args: object, enable_streamk: bool = False, **kwargs: object) -> bool:
    return enable_streamk


def _any(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, dtype: torch.dtype) -> bool:
    return True


def _tma_in(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, dtype: torch.dtype) -> bool:
    return operands.suit_tma(a, b)


def _tma_both_ways(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, dtype: torch.dtype) -> bool:
    stores = dtype in operands.HALVES and b.shape[1] % 8 == 0 and (out is None or operands.by_rows(out))
    return stores and operands.suit_tma(a, b)


def _specializes(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, dtype: torch.dtype) -> bool:
    """On Hopper, what Triton 3.6 makes of this kernel loses some of its sums when another process preempts it."""
    if torch.cuda.get_device_capability(a.device)[0] == 9:
        return False
    return a.dtype in operands.HALVES and operands.by_rows(a) and _tma_both_ways(a, b, out, dtype)


_HOPPER = ["mma.wgmma", "tma.swizzle_128b", "memory.mbarrier", "cluster.size_2", "cluster.size_4", "dtype.fp8"]

_add("tiled", _any, ["triton.kernel"])
_add("persistent", _any, ["triton.kernel"])
_add("stream_k", _any, ["triton.kernel"])
_add("persistent_tma", _tma_both_ways, ["triton.tma"])
_add("warp_specialized", _specializes, ["triton.tma", "triton.warp_specialize"])
_add("wgmma", _tma_in, _HOPPER, ("cuda-bindings",))
_add("wgmma_stream_k", _tma_in, _HOPPER, ("cuda-bindings",))
