"""The FP4 and FP6 layers against a bf16 layer, which is cuBLAS, interleaved. Exits with 1 on a missed target.

    python benchmarks/linear.py

The error is ‖ours - bf16‖ / ‖bf16‖, for normally distributed weights and inputs.
"""

import sys

import torch
from paired import GPU, pair, show

import kernelgate
from kernelgate.kernels import FP4Linear, FP6Linear

TARGETS = {FP4Linear: 2.0, FP6Linear: 1.6}
SHAPES = {(14336, 4096): True, (4096, 14336): False}  # (output features, input features): whether it has a target


def against_bf16(original: torch.nn.Linear, layer: torch.nn.Module, rows: int, target: float | None) -> bool:
    x = torch.randn(rows, original.in_features, device=GPU, dtype=torch.bfloat16)
    expected = original(x).float()
    error = (layer(x) - expected).norm() / expected.norm()
    label = f"{layer.format}, {rows} × {original.out_features}×{original.in_features}, error {error:.1%}"
    return show(label, pair(original, layer, x), target)


def main() -> int:
    print(f"{torch.cuda.get_device_name(GPU)}: bf16 → ours")
    met = []
    with kernelgate.override({"quantized_linear": "streaming"}), torch.no_grad():
        for (features, cols), has_target in SHAPES.items():
            original = torch.nn.Linear(cols, features, bias=False, device=GPU, dtype=torch.bfloat16)
            original.weight.normal_(std=0.02)
            for layer_type, target in TARGETS.items():
                for format in layer_type._formats:
                    layer = layer_type.from_linear(original, format)
                    met += [against_bf16(original, layer, rows, target if has_target else None) for rows in (1, 16)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
