"""Matrix multiplication."""

from kernelgate.kernels._matmul.explicit import MatmulHeuristicResult, matmul_lt, warmup
from kernelgate.kernels._matmul.gated import matmul

__all__ = ["MatmulHeuristicResult", "matmul", "matmul_lt", "warmup"]
