"""The gated activations with no GPU: the baselines, their errors, and the kernels in emulation."""

import emulated
import layer_checks
import layer_suites
import pytest
import torch
from torch.nn import functional

from kernelgate.kernels._activation import cases, geglu, swiglu

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")


@pytest.fixture
def device():
    with emulated.cpu_as_gpu() as device:
        yield device


class TestInEmulation(layer_suites.Activations):
    pass


def test_the_baselines_are_what_models_write():
    gate, up = torch.randn(2, 5, 24, dtype=torch.bfloat16)
    both = torch.cat((gate, up), -1)
    assert torch.equal(swiglu(gate, up), functional.silu(gate) * up) and torch.equal(swiglu(both), swiglu(gate, up))
    assert torch.equal(geglu(gate, up), functional.gelu(gate) * up)
    assert torch.equal(geglu(both, approximate="tanh"), functional.gelu(both[:, :24], approximate="tanh") * up)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"gate": torch.ones(4, 8, dtype=torch.int64)}, TypeError, "gate must be bfloat16, .* not torch.int64"),
        ({"up": 2.0}, TypeError, "up must be a tensor, not float"),
        ({"up": torch.ones(8)}, ValueError, r"gate has shape \[4, 8\], and up \[8\]"),
        ({"up": torch.ones(4, 8).half()}, TypeError, "gate is torch.float32, and up torch.float16"),
        ({"up": torch.ones(4, 8, device="meta")}, ValueError, "up is on meta"),
        ({"gate": torch.ones(4, 9), "up": None}, ValueError, "last dimension must be even"),
        ({"approximate": "fast"}, ValueError, "'none' or 'tanh', not 'fast'"),
    ],
)
def test_wrong_arguments_are_refused_before_any_launch(device, wrong, error, message):
    for op in (geglu,) if "approximate" in wrong else (geglu, swiglu):
        with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
            op(**{"gate": torch.ones(4, 8), "up": torch.ones(4, 8)} | wrong)
    assert not emulated.launched


def test_each_pass_is_one_launch(device):
    swiglu(**layer_suites.gated_call(device, halves=True)).sum().backward()
    assert emulated.launched == ["gated_forward", "gated_backward"]


@pytest.mark.parametrize("op", [swiglu, geglu], ids=["swiglu", "geglu"])
def test_bf16_has_cases_for_decoding_prefill_and_training(op):
    wanted = {("bfloat16", "small", False), ("bfloat16", "large", False), ("bfloat16", "large", True)}
    assert layer_checks.timed_buckets(op) >= wanted | {("bfloat16", "huge", True)}


@pytest.mark.parametrize(
    ("tokens", "dtype", "trains", "expected"),
    [
        (6143, torch.bfloat16, True, "large"),
        (6144, torch.bfloat16, True, "huge"),
        (6144, torch.float16, True, "huge"),
        (6144, torch.float32, True, "large"),
        (6144, torch.bfloat16, False, "large"),
    ],
)
def test_training_calls_that_outlast_a_slow_host_have_their_own_bucket(tokens, dtype, trains, expected):
    both = torch.empty(tokens, 2 * 8192, dtype=dtype, device="meta", requires_grad=trains)
    assert cases.size_class(both) == cases.size_class(*both.chunk(2, 1)) == expected


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120a"])
def test_the_kernels_compile_with_wide_accesses(arch):
    with emulated.only_compiling(arch) as programs:
        swiglu(**layer_suites.gated_call("cpu"))
        geglu(**layer_suites.gated_call("cpu", dtype="float16"))
        geglu(**layer_suites.gated_call("cpu", dtype="float32", approximate="tanh"))
    assert len(programs) == 3 and all("ld.global.v4" in ptx and "st.global.v4" in ptx for ptx in programs)
