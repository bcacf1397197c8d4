"""Fused attention keeps each row's log-sum in fp32. That is honest, and the scales of a check must allow for it."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import kernelgate
from kernelgate.trials import correctness, stress
from kernelgate.trials.calls import Call
from kernelgate.trials.stress.case import Magnitude, Stress
from kernelgate.trials.stress.judge import Judge, StressMismatch


def shares_of(scores, log_sums):
    """As a fused multiply-add gives them: the product isn't rounded, and the log-sum was."""
    return (scores.double() * math.log2(math.e) / 8 - log_sums.double()).exp2().float()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        scores = q.float() @ k.float().mT
        peak = scores.amax(-1, keepdim=True) * (math.log2(math.e) / 8)
        shares = shares_of(scores, peak)
        out = (shares @ v.float() / shares.sum(-1, keepdim=True)).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, scores, peak + shares.sum(-1, keepdim=True).log2())
        return out

    @staticmethod
    def backward(ctx, upstream):
        q, k, v, out, scores, log_sums, g = (tensor.float() for tensor in (*ctx.saved_tensors, upstream))
        shares = shares_of(scores, log_sums)
        d_scores = shares * (g @ v.mT - (g * out).sum(-1, keepdim=True)) / 8
        return tuple(d.to(upstream.dtype) for d in (d_scores @ k, d_scores.mT @ q, shares.mT @ g))


@pytest.mark.parametrize("tokens", [48, 200])
def test_attention_with_an_fp32_log_sum_passes_at_every_scale(tokens):
    case = {"tokens": tokens, "width": 64}

    def inputs(device, tokens, width):
        return tuple(torch.randn(1, 1, tokens, width, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))

    op = kernelgate.op(cases=[case], inputs=inputs)(lambda q, k, v: scaled_dot_product_attention(q, k, v, scale=1 / 8))
    op.variant("fused", accepts=lambda q, k, v: q.shape[-1] == 64)(lambda q, k, v: Fused.apply(q, k, v))
    found = correctness.check(op, "fused", case, torch.device("cpu"), contextlib.nullcontext, stress.Scope(["scale"]))
    assert found["status"] == "right", found["reason"]
    # How many the baseline copes with follows the CPU's instructions: 20 to 22 with AVX2, and 21 to 24 without.
    assert found["details"]["stressed"]["scale"] >= 20


@pytest.mark.parametrize(("unlucky", "counts"), [(lambda draw: draw > 1, False), (lambda draw: False, True)])
def test_a_saturated_gradient_counts_only_if_the_baseline_copes_with_every_incoming_one(unlucky, counts):
    draws = itertools.count(1)

    def with_error(x, error):
        y = x * 2
        if x.dtype == torch.float32 and x.abs().max() > 1000:
            y.register_hook(lambda gradient: gradient * (1 + error()))
        return y

    cpu, x = torch.device("cpu"), torch.randn(64, requires_grad=True)
    op = kernelgate.op(cases=[{}], inputs=tuple)(lambda x: with_error(x, lambda: unlucky(next(draws))))
    op.variant("v")(lambda x: with_error(x, lambda: 2))
    judge = Judge(op, "v", Call((x,), {}), cpu, contextlib.nullcontext, ())
    large = Stress("scale", "x times 2^16", Call(((x * 2**16).detach().requires_grad_(),), {}), Magnitude.ENLARGED)
    with pytest.raises(StressMismatch, match="the gradient of x") if counts else contextlib.nullcontext():
        assert not judge.test(large)
