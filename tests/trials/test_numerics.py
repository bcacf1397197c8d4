"""The quick measure of errors is the careful one, wherever it answers."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.trials import numerics
from kernelgate.trials.calls import wider

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
ODD = (None, math.nan, math.inf, -math.inf, 0.0, 1e5, 1e30)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([0, 1e-30, 1e-9, 1e-6, 1, 1e4, 1e17, 1e30]),
    noise=st.sampled_from([0, 1e-7, 1e-2, 10]),
    odd=st.tuples(st.sampled_from(ODD), st.sampled_from(ODD)),
    least=st.sampled_from([0.0, 1.0]),
    shape=st.sampled_from([(), (5,), (3, 30000)]),
)
def test_errors_are_the_same_either_way(dtype, scale, noise, odd, least, shape):
    torch.manual_seed(0)
    right = torch.randn(shape, dtype=wider(dtype)) * scale
    mine = (right * (1 + noise * torch.randn(shape))).to(dtype)
    for tensor, value in zip((mine, right), odd, strict=True):
        if value is not None:
            tensor.view(-1)[-1] = torch.tensor(value, dtype=torch.float64)
    before = mine.clone(), right.clone()
    careful = numerics._in_any_case(list(numerics._chunks(mine, right)), math.sqrt(mine.numel()), least)
    assert numerics.errors(mine, right, least) == pytest.approx(careful, rel=1e-4, abs=1e-11, nan_ok=True)
    torch.testing.assert_close((mine, right), before, rtol=0, atol=0, equal_nan=True)


def test_ordinary_values_take_the_quick_way():
    right = torch.randn(100)
    assert numerics._if_ordinary([(right.bfloat16(), right)], 10, 0.0).worst < 2**-8
