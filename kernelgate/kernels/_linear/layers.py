"""Layers that stand in for torch.nn.Linear."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from kernelgate.kernels._launch import traceable
from kernelgate.kernels._linear.operands import autocast, is_autocast, pack, rounded
from kernelgate.kernels._linear.product import quantized_linear
from kernelgate.kernels._quantize import Quantized, dequantize
from kernelgate.kernels._quantize.formats import FORMATS


def _eager_input_gradient(
    grad: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    format: str,
    cols: int,
) -> torch.Tensor:
    return grad @ dequantize(Quantized(data, scales, format, cols, tensor_scale), grad.dtype)


# Choosing a variant looks at strides, which torch.compile forbids in a backward pass.
_input_gradient = traceable(
    "linear_input_gradient", _eager_input_gradient, lambda grad, *rest: grad.new_empty(*grad.shape[:-1], rest[-1])
)


class _StraightThrough(torch.autograd.Function):
    """The op with gradients, as if no rounding had happened. Only the packed weight is kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        master: torch.Tensor | None,
        bias: torch.Tensor | None,
        data: torch.Tensor,
        scales: torch.Tensor,
        tensor_scale: torch.Tensor | None,
        format: str,
        cols: int,
        quantize_input: bool,
    ) -> torch.Tensor:
        seen = None if master is None else rounded(x, format) if quantize_input else x
        ctx.save_for_backward(seen, data, scales, tensor_scale)
        ctx.format, ctx.cols = format, cols
        weight = Quantized(data, scales, format, cols, tensor_scale)
        # With more dimensions the baseline returns a view, which autograd wouldn't let the caller write to.
        return quantized_linear(x, weight, bias, quantize_input).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        seen, data, scales, tensor_scale = ctx.saved_tensors
        rows = grad.unsqueeze(0).flatten(0, -2)
        for_x = for_master = for_bias = None
        if ctx.needs_input_grad[0]:
            for_x = _input_gradient(grad, data, scales, tensor_scale, ctx.format, ctx.cols)
        if ctx.needs_input_grad[1]:
            for_master = rows.T @ seen.unsqueeze(0).flatten(0, -2)
        if ctx.needs_input_grad[2]:
            for_bias = rows.sum(0)
        return for_x, for_master, for_bias, None, None, None, None, None, None


class _PackedLinear(torch.nn.Module):
    _formats: ClassVar[tuple[str, ...]]  # the first is the default

    weight: torch.nn.Parameter | None  # the master weight, until the layer is frozen
    bias: torch.nn.Parameter | None
    weight_data: torch.Tensor | None
    weight_scales: torch.Tensor | None
    weight_tensor_scale: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str | None = None,
        trainable: bool = False,
        quantize_input: bool = False,
    ) -> None:
        super().__init__()
        self.format = self._formats[0] if format is None else format
        if self.format not in self._formats:
            raise ValueError(f"{type(self).__name__}'s format is {' or '.join(self._formats)}, not {format!r}")
        self.in_features, self.out_features, self.quantize_input = in_features, out_features, quantize_input
        for name in ("weight_data", "weight_scales", "weight_tensor_scale"):
            self.register_buffer(name, None)
        start = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self.register_parameter("weight", start.weight)  # type: ignore[arg-type]
        self.register_parameter("bias", start.bias)
        if not trainable:
            self.freeze()

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        format: str | None = None,
        *,
        trainable: bool = False,
        quantize_input: bool = False,
    ) -> Self:
        """A quantised copy of `linear`, on the same device. A `trainable` one keeps a master weight."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_linear takes a torch.nn.Linear, not a {type(linear).__name__}")
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, False, "meta", format=format, trainable=True, quantize_input=quantize_input)
        layer.train(linear.training)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        layer.weight = torch.nn.Parameter(linear.weight.detach().clone() if trainable else linear.weight.detach())
        return layer if trainable else layer.freeze()

    def quantized_weight(self) -> Quantized:
        """The weight that the layer multiplies by."""
        buffers = self._buffers  # a module's attributes take a microsecond each to find
        data, scales = buffers["weight_data"], buffers["weight_scales"]
        if data is not None and scales is not None:
            return Quantized(data, scales, self.format, self.in_features, buffers["weight_tensor_scale"])
        assert self.weight is not None
        return pack(self.weight, self.format)

    def freeze(self) -> Self:
        """Pack the master weight and drop it. The layer's output stays as it was."""
        weight = self.quantized_weight()
        self.weight_data, self.weight_scales, self.weight_tensor_scale = weight.data, weight.scales, weight.tensor_scale
        self.weight = None
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not is_autocast(x):
            return self._multiply(x, self.bias)
        x, bias = autocast(x, self.bias)
        with torch.autocast(x.device.type, enabled=False):  # so that the call falls in an ordinary bucket
            return self._multiply(x, bias)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        w = self.quantized_weight()
        if not torch.is_grad_enabled() or not any(getattr(t, "requires_grad", False) for t in (x, bias, self.weight)):
            return quantized_linear(x, w, bias, self.quantize_input)
        return _StraightThrough.apply(  # type: ignore[no-any-return, no-untyped-call]
            x, self.weight, bias, w.data, w.scales, w.tensor_scale, w.format, w.cols, self.quantize_input
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"format={self.format}, trainable={self.weight is not None}, quantize_input={self.quantize_input}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and their kin move the packed weight, and leave its types alone."""
        packed = list(self.buffers(recurse=False))

        def careful(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            is_spoilt = result.dtype != tensor.dtype and any(tensor is buffer for buffer in packed)
            return tensor.to(result.device) if is_spoilt else result

        return super()._apply(careful, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _layout(self) -> str:
        return f"{self.format} with {self.in_features} input features"

    def get_extra_state(self) -> torch.Tensor:
        """The two FP6 formats have the same shapes, so only this tells them apart. Any file can hold a tensor."""
        return torch.tensor(list(self._layout().encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """It was checked before anything was loaded."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved, errors = state_dict.get(f"{prefix}_extra_state"), args[-1]
        layout = self._layout() if saved is None else bytes(saved.byte().tolist()).decode(errors="replace")
        if layout == self._layout():
            super()._load_from_state_dict(state_dict, prefix, *args)
        else:
            errors.append(f"{prefix[:-1] or 'the layer'} was saved as {layout}, and this one is {self._layout()}")


class FP4Linear(_PackedLinear):
    """A linear layer whose weight takes four bits a value: "mxfp4", the default, or "nvfp4"."""

    _formats = tuple(name for name, form in FORMATS.items() if form.bits == 4)


class FP6Linear(_PackedLinear):
    """A linear layer whose weight takes six bits a value: "mxfp6_e2m3", the default, or "mxfp6_e3m2"."""

    _formats = tuple(name for name, form in FORMATS.items() if form.bits == 6)
