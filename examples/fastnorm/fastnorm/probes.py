import torch
import triton
import triton.language as tl


@triton.jit
def rsqrt(x, out):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.rsqrt(tl.load(x + at)))


def rsqrt_is_accurate(device):
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise NotImplementedError("Triton needs a GPU")
    x, out = torch.logspace(-12, 12, 256, device=device), torch.zeros(256, device=device)
    rsqrt[(1,)](x, out)
    torch.testing.assert_close(out.double(), x.double().rsqrt(), rtol=1e-6, atol=0)
