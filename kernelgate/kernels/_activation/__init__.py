"""The gated activations, SwiGLU and GeGLU: the ops and their variants."""

from typing import Any

import torch

import kernelgate
from kernelgate.kernels import _layers
from kernelgate.kernels._activation import cases, fused, liger, plain
from kernelgate.kernels._launch import VECTOR_BYTES
from kernelgate.kernels._layers.liger import VARIANT, WIDEST, takes

_TRIALS: dict[str, Any] = {
    "inputs": cases.inputs,
    "bucket": cases.size_class,
    "bytes": cases.traffic,
    "unbucketed": ["up"],
    "any_layout": True,
    "needs_gpu": True,
}


@kernelgate.op(cases=cases.SWIGLU, edge_cases=cases.SWIGLU_EDGES, **_TRIALS)
def swiglu(gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
    """`silu(gate) * up`. With no `up`, the two are the first and second half of `gate`'s last dimension."""
    plain.check("swiglu", gate, up)
    return plain.gated(plain.SILU, gate, up)


@kernelgate.op(cases=cases.GEGLU, edge_cases=cases.GEGLU_EDGES, **_TRIALS)
def geglu(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "none") -> torch.Tensor:
    """`gelu(gate, approximate) * up`. With no `up`, the two are the halves of `gate`'s last dimension."""
    plain.check("geglu", gate, up, approximate)
    return plain.gated(plain.gelu(approximate), gate, up)


def _fits(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "none") -> bool:
    return (
        _layers.is_valid_eager_call(plain.check, "", gate, up, approximate)
        and _layers.lies_in_vectors(gate)
        and (gate.shape[-1] // 2 * gate.itemsize % VECTOR_BYTES == 0 if up is None else _layers.lies_in_vectors(up))
    )


@swiglu.variant("fused", accepts=_fits, packages=["cuda-bindings"])
def swiglu_fused(gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
    return fused.gated(plain.SILU, gate, up)


@geglu.variant("fused", accepts=_fits, packages=["cuda-bindings"])
def geglu_fused(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "none") -> torch.Tensor:
    return fused.gated(plain.gelu(approximate), gate, up)


swiglu.preparers["fused"] = lambda gate, up=None: fused.prepare(plain.SILU, gate, up)
geglu.preparers["fused"] = lambda gate, up=None, approximate="none": fused.prepare(plain.gelu(approximate), gate, up)


def _fits_liger(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "tanh") -> bool:
    return (
        _layers.is_valid_eager_call(plain.check, "", gate, up)
        and approximate == "tanh"
        and takes(gate)
        and (up is None or takes(up))
        and gate.shape[-1] <= WIDEST * (2 if up is None else 1)
    )


def _fits_ligers_geglu(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "none") -> bool:
    return _fits_liger(gate, up, approximate=approximate)


@swiglu.variant(**VARIANT, accepts=_fits_liger)
def swiglu_liger(gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
    return liger.gated(plain.SILU, gate, up)


@geglu.variant(**VARIANT, accepts=_fits_ligers_geglu)
def geglu_liger(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "none") -> torch.Tensor:
    return liger.gated(plain.GELU_TANH, gate, up)
