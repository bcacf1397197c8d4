import torch

import kernelgate
from fastnorm import kernels


def inputs(device, rows, cols):
    return tuple(torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((rows, cols), (cols,)))


@kernelgate.op(cases=[{"rows": 32768, "cols": 4096}], edge_cases=[{"rows": 7, "cols": 3001}], inputs=inputs)
def rms_norm(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


rms_norm.variant("one_pass", requires=["fastnorm.rsqrt"], accepts=kernels.fits_in_registers)(kernels.one_pass)
rms_norm.variant("two_pass", requires=["fastnorm.rsqrt"], accepts=kernels.fits)(kernels.two_pass)
