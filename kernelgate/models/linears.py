"""Plain linear layers, in the calls of a few rows that decoding makes."""

from typing import Any

import torch
from torch import nn

from kernelgate.kernels import matmul
from kernelgate.models import patching
from kernelgate.models.gates import Gate

_MOST_ROWS = 64


def find(model: nn.Module) -> list[nn.Module]:
    return [one for one in model.modules() if type(one) is nn.Linear and one.bias is None]


def has_winners() -> bool:
    return Gate(matmul, lambda: True).has_work()


def served(layer: nn.Module) -> patching.Patch:
    return patching.wrap(layer, "forward", _project)


def _project(own: patching.Method, layer: nn.Linear, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_inference = not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
    if is_inference and len(args) == 1 and type(x := args[0]) is torch.Tensor and not x.is_nested:
        weight, shape = layer.weight, x.shape
        is_plain = type(weight) is nn.Parameter and layer.bias is None and shape[-1:] == weight.shape[1:]
        if is_plain and 0 < x.numel() <= _MOST_ROWS * shape[-1]:
            rows, columns = x.reshape(-1, shape[-1]), weight.T
            if (variant := matmul.serving(rows, columns)) is not None:
                return variant(rows, columns).view(*shape[:-1], -1)
    return own(layer, *args, **kwargs)
