"""Each variant's way from two matrices to their product: a family of kernels, and how it is scheduled."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelgate.kernels._matmul import menus
from kernelgate.kernels._matmul.menus import Family
from kernelgate.kernels._matmul.operands import is_exact_fp32, require_apart
from kernelgate.kernels._matmul.plan import Plan
from kernelgate.kernels._matmul.selector import Splitting, select

Launch = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Plan], None]


class Path(NamedTuple):
    family: Family
    splitting: Splitting = Splitting.NEVER
    persistent: bool = True


PATHS = {
    "tiled": Path(Family.STRIDED, persistent=False),
    "persistent": Path(Family.STRIDED),
    "stream_k": Path(Family.STRIDED, Splitting.ALWAYS),
    "persistent_tma": Path(Family.TMA),
    "warp_specialized": Path(Family.SPECIALIZED, persistent=False),
    "wgmma": Path(Family.WGMMA, Splitting.IF_FASTER),
    "wgmma_stream_k": Path(Family.WGMMA, Splitting.ALWAYS),
}


def is_strided(variant: str) -> bool:
    return PATHS[variant].family is Family.STRIDED


@functools.lru_cache(maxsize=8192)
def plan_for(variant: str, m: int, n: int, k: int, itemsize: int, exact_fp32: bool, device: int) -> Plan:
    path = PATHS[variant]
    options = menus.options(path.family, device, itemsize, exact_fp32)
    plan = select(m, n, k, menus.gpu_at(device), options, path.splitting)
    return plan if path.persistent else plan._replace(workers=plan.whole)


def product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, variant: str) -> torch.Tensor:
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    _run(a, b, out, variant)
    return out


def planned(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, variant: str) -> Callable[..., torch.Tensor] | None:
    """`product` for matrices like these, with the op's signature, if the variant has a quicker way."""
    if PATHS[variant].family is not Family.WGMMA or (a.data_ptr() | b.data_ptr()) % 16:
        return None
    from kernelgate.kernels._matmul import wgmma

    plan = plan_for(variant, a.shape[0], b.shape[1], a.shape[1], a.dtype.itemsize, False, a.get_device())
    return wgmma.planned(a, b, dtype, plan)


def product_into(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, variant: str) -> None:
    require_apart(a, b, out)
    _run(a, b, out, variant)
    torch.autograd.graph.increment_version(out)  # so that autograd refuses a copy that it had saved


def _run(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, variant: str) -> None:
    (m, k), dtype, family = a.shape, a.dtype, PATHS[variant].family
    plan = plan_for(variant, m, b.shape[1], k, dtype.itemsize, is_exact_fp32(dtype), a.get_device())
    if family is not Family.STRIDED and (a.data_ptr() | b.data_ptr() | out.data_ptr()) % 16:
        # TMA needs aligned addresses, and a traced graph can't know them beforehand.
        result = out if family is Family.WGMMA else _aligned(out)
        _launch(family)(_aligned(a), _aligned(b), result, plan)
        if result is not out:
            out.copy_(result)
    else:
        _launch(family)(a, b, out, plan)


def _aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.new_empty_strided(matrix.shape, matrix.stride()).copy_(matrix) if matrix.data_ptr() % 16 else matrix


@functools.cache
def _launch(family: Family) -> Launch:
    """Imported on first use, so that the op works where Triton or cuda-bindings is missing, or has dropped an API."""
    if family is Family.WGMMA:
        from kernelgate.kernels._matmul import wgmma

        return wgmma.launch
    if family is Family.STRIDED:
        from kernelgate.kernels._matmul import strided

        return strided.launch
    from kernelgate.kernels._matmul import descriptors

    return descriptors.launch_persistent if family is Family.TMA else descriptors.launch_specialized
