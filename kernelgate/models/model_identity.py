"""The name of a model's flag."""

import hashlib
from typing import NamedTuple

from torch import nn

PREFIX = "model."
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Identity(NamedTuple):
    flag: str
    label: str


def identity(model: nn.Module) -> Identity:
    """It follows the layers and their parameters' shapes and dtypes: not the weights, the device or any wrapper."""
    model = unwrapped(model)
    digest = hashlib.sha256()
    for module in model.modules():
        if unwrapped(module) is module:
            parameters = [(name, tuple(one.shape), one.dtype) for name, one in module.named_parameters(recurse=False)]
            digest.update(repr((_class_name(module), parameters)).encode())
    count = sum(parameter.numel() for parameter in model.parameters())
    name = _class_name(model)
    return Identity(f"{PREFIX}{name}-{digest.hexdigest()[:10]}", f"{name}, {_in_short(count)} parameters")


def _in_short(count: int) -> str:
    rounded, units = float(f"{count:.3g}"), ((1e9, "B"), (1e6, "M"), (1e3, "k"))
    return next((f"{rounded / unit:g}{mark}" for unit, mark in units if rounded >= unit), str(count))


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of torch.compile, DDP, FSDP and checkpointing."""
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name in ("module",) if is_parallel else _WRAPPERS:
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def _class_name(module: nn.Module) -> str:
    """FSDP2 gives a module a subclass of its own."""
    return next(kind.__name__ for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed."))
