"""The gated activations' size classes, and the cases that stand for them."""

from typing import Any

import torch

from kernelgate.kernels import _layers

# The fewest elements of a large call. Below them the host sets the pace, and a backward pass costs it much more.
_LARGE, _LARGE_WITH_GRADIENTS = 2**22, 2**25
# On a slow host the smallest large 16-bit calls lose to the launch cost, so the larger ones have their own bucket.
_HUGE_WITH_GRADIENTS = 3 * 2**24


def size_class(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "none") -> str:
    tracked = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in (gate, up))
    parts = 2 if up is None else 1
    name = _layers.size_class(gate, parts * (_LARGE_WITH_GRADIENTS if tracked else _LARGE))
    is_huge = tracked and name == "large" and gate.itemsize == 2 and gate.numel() >= parts * _HUGE_WITH_GRADIENTS
    return "huge" if is_huge else name


def _case(tokens: int, width: int, dtype: str = "bfloat16", **more: object) -> dict[str, Any]:
    return {"tokens": tokens, "width": width, "dtype": dtype, **more}


SWIGLU = [
    _case(1, 14336),  # Llama 3 8B, Mistral 7B
    _case(8192, 768, halves=True),  # the experts of Qwen3 30B-A3B
    _case(4096, 8192, grad=True),  # Llama 3.2 1B
    _case(6144, 8192, grad=True),
    _case(16, 11008, "float16"),  # Llama 2 7B
    _case(512, 11008, "float16"),
    _case(4096, 11008, "float16", grad=True),
    _case(4608, 11008, "float16", grad=True),
    _case(1024, 4864, "float32"),  # Qwen2.5 0.5B
    _case(8192, 4864, "float32", grad=True),
]
GEGLU = [
    _case(1, 14336, approximate="tanh"),  # Gemma 2 9B
    _case(512, 9216, approximate="tanh"),  # Gemma 2 2B
    _case(4096, 9216, approximate="tanh", grad=True),
    _case(5632, 9216, approximate="tanh", grad=True),
    _case(4096, 1152, "float16", halves=True),  # ModernBERT base
    _case(8192, 6912, "float32", approximate="tanh", grad=True),  # Gemma 3 1B
]
SWIGLU_EDGES = [_case(37, 72, halves=True, grad=True), _case(5, 8, padded=True, grad=True)]
GEGLU_EDGES = [_case(37, 72, halves=True, grad=True), _case(5, 8, approximate="tanh", padded=True, grad=True)]


def inputs(
    device: torch.device,
    tokens: int,
    width: int,
    dtype: str,
    halves: bool = False,
    padded: bool = False,
    grad: bool = False,
    **options: str,
) -> dict[str, Any]:
    def random(cols: int) -> torch.Tensor:
        whole = torch.empty(tokens, cols * (3 if padded else 1), device=device, dtype=getattr(torch, dtype))
        return whole.normal_(std=2)[:, :cols].requires_grad_(grad)

    tensors = {"gate": random(2 * width)} if halves else {"gate": random(width), "up": random(width)}
    return {**tensors, **options}


def traffic(tokens: int, width: int, dtype: str, grad: bool = False, **_: object) -> float:
    """The forward pass reads two tensors and writes one. The backward pass reads three and writes two."""
    return float((8 if grad else 3) * tokens * width * getattr(torch, dtype).itemsize)
