"""A call's bucket: the class of calls that one piece of evidence stands for.

torch.compile traces `describe`, perhaps with symbolic sizes. So it uses only comparisons, which become guards, and
returns plain tuples; `label` turns those into the bucket's name outside the trace.
"""

from collections.abc import Iterable
from typing import Any

Facts = tuple[Any, ...]

ALIGNMENT = 16  # bytes: the widest vector access, and what TMA asks for


def describe(
    torch: Any, arguments: Iterable[tuple[str, Any]], size_class: tuple[Any] | None, by_layout: bool
) -> tuple[Facts, Any]:
    """The facts that make up the bucket, and the call's device. An op's own class replaces sizes and scalars."""
    tensors: list[Any] = []
    facts = []
    for name, value in arguments:
        before = len(tensors)
        fact = _value(torch, value, size_class is None, by_layout, tensors)
        if size_class is None or len(tensors) > before:
            facts.append((name, fact))
    device = None
    for tensor in tensors:
        if device is None or device.type == "cpu":
            device = tensor.device
    modes = []
    if device is not None and device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        modes.append("autocast")
    if tensors and torch.autograd.forward_ad._current_level >= 0:
        modes.append("forward_ad")
    own = None if size_class is None else _value(torch, size_class[0], True, by_layout, [])
    return (tuple(facts), own, tuple(modes)), device


def label(facts: Facts) -> str:
    arguments, own, modes = facts
    text = " ".join([*(f"{name}={_text(fact)}" for name, fact in arguments), *modes])
    return text if own is None else f"{text} | {_text(own)}"


def is_lazy(tensor: Any) -> bool:
    """Whether torch has yet to conjugate or negate its memory, as in `z.conj()` and `z.conj().imag`."""
    return bool(tensor.is_conj() or tensor.is_neg())


def _value(torch: Any, value: Any, detailed: bool, by_layout: bool, tensors: list[Any]) -> Facts:
    if torch is not None and isinstance(value, torch.Tensor):
        tensors.append(value)
        return _tensor(torch, value, detailed, by_layout)
    if isinstance(value, (list, tuple)):
        return ("list", tuple([_value(torch, item, detailed, by_layout, tensors) for item in value]))
    if isinstance(value, dict):
        return ("dict", tuple([(key, _value(torch, value[key], detailed, by_layout, tensors)) for key in value]))
    if not detailed:
        return ("scalar", "_")
    if isinstance(value, (bool, int, float)):
        if torch is not None and torch.compiler.is_dynamo_compiling():
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return ("scalar", value)
    if value is None or isinstance(value, str) or (torch is not None and isinstance(value, torch.dtype)):
        return ("scalar", value)
    if hasattr(type(value), "__members__"):  # an enum
        return ("scalar", value.name)
    return ("scalar", "<" + type(value).__name__ + ">")


def _tensor(torch: Any, tensor: Any, detailed: bool, by_layout: bool) -> Facts:
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        return ("scalar", "<" + type(tensor).__name__ + ">")
    if tensor.layout != torch.strided or tensor.is_nested:
        return ("scalar", "<not strided>")
    tags = _layout(tensor) if by_layout and not tensor.is_contiguous() else []
    # A traced tensor has no address. Inductor aligns a graph's inputs.
    if not torch.compiler.is_dynamo_compiling():
        try:
            if tensor.data_ptr() % ALIGNMENT and by_layout:
                tags.append("unaligned")
        except RuntimeError:  # inside vmap and its kin
            tags.append("transformed")
        if is_lazy(tensor):
            tags.append("lazy")
    if tensor.requires_grad and torch.is_grad_enabled():
        tags.append("grad")
    sizes = tuple([size_bound(size) for size in tensor.shape]) if detailed else None
    return ("tensor", tensor.device.type, tensor.dtype, sizes, tuple(tags))


def _layout(tensor: Any) -> list[str]:
    strides = tensor.stride()
    order, span, has_unit_stride = "order", 1, False
    for size, stride in zip(tensor.shape, strides):  # noqa: B905
        position = 0
        for other in strides:
            if other > stride:
                position += 1
        order += str(position)
        span += (size - 1) * stride
        if stride == 1:
            has_unit_stride = True
    tags = [order]
    if span > tensor.numel():
        tags.append("padded" if has_unit_stride else "stepped")
    elif span < tensor.numel():
        tags.append("broadcast")
    return tags


def size_bound(size: int) -> int:
    """The largest size in the same bucket."""
    if size == 0:
        return 0
    bound = 1
    while bound < size:
        bound *= 2
    return bound


def _text(fact: Facts) -> str:
    match fact:
        case ("tensor", device, dtype, sizes, tags):
            shape = "" if sizes is None else f"[{'x'.join(map(str, sizes))}]"
            return ":".join([device, str(dtype).removeprefix("torch.") + shape, *tags])
        case ("list", items):
            return f"({','.join(map(_text, items))})"
        case ("dict", items):
            return "{" + ",".join(sorted(f"{key}={_text(item)}" for key, item in items)) + "}"
    return str(fact[1])
