"""A prepared launch keeps nothing of its first call but the shapes."""

import pytest
import torch

import kernelgate
from kernelgate import kernels
from kernelgate.trials import runs
from kernelgate.trials.calls import Call

GPU = torch.device("cuda:0")
OPS = ("reduce_sum", "transpose", "copy", "quantize", "dequantize")
NOT_ON_HOPPER = ("hardware_fp4", "hardware_fp6", "torch_cast")


@pytest.mark.parametrize(
    ("name", "variant"),
    [(op, one) for op in OPS for one in getattr(kernels, op).variants if one not in NOT_ON_HOPPER],
)
def test_later_calls_follow_their_own_large_tensors(name, variant):
    op = getattr(kernels, name)
    cases = *op.spec.cases, *op.spec.edge_cases
    with kernelgate.override({name: variant}):
        case = next(case for case in cases if Call.make(op, case, GPU).run(op.chosen) == variant)
        calls = [Call.make(op, case, GPU) for _ in range(3)]
        for call, ours in [(call, runs.run(op, op, call.copy(), GPU)) for call in calls]:
            runs.compare(op, call, ours, runs.run(op, op.baseline, call.copy(), GPU), GPU)
