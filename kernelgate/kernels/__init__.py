"""The bundled ops. Each runs the ordinary PyTorch call until a variant has won on this stack."""

from kernelgate.kernels._matmul import MatmulHeuristicResult, matmul, matmul_lt, warmup
from kernelgate.kernels._softmax import softmax

__all__ = ["MatmulHeuristicResult", "matmul", "matmul_lt", "softmax", "warmup"]
