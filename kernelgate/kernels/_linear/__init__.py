"""Linear layers with FP4 and FP6 weights, and the op beneath them."""

from kernelgate.kernels._linear.layers import FP4Linear, FP6Linear
from kernelgate.kernels._linear.product import quantized_linear

__all__ = ["FP4Linear", "FP6Linear", "quantized_linear"]
