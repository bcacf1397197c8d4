"""A call under autocast gets the flag of the plain call that it equals, and otherwise the baseline."""

import contextlib

import pytest
import torch
from helpers import write_flags

import kernelgate
from kernelgate import kernels
from kernelgate.flags import recording
from kernelgate.trials import correctness, stress
from kernelgate.trials.calls import Call
from kernelgate.trials.stress import autocasting
from kernelgate.trials.stress.judge import Judge

pytestmark = [pytest.mark.usefixtures("no_gpu"), pytest.mark.filterwarnings("ignore::kernelgate.FlagsWarning")]
CPU, BF16, FP16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float16, torch.float32
LOWERED = {"bfloat16": ["x:bfloat16", "w:bfloat16"]}
UNTOUCHED = {"bfloat16": [], "float16": []}


def draw(*dtypes, grad=False):
    return tuple(torch.randn(8, 8, dtype=dtype, requires_grad=grad) for dtype in dtypes)


def checked(baseline, *dtypes, grad=False, **options):
    """An op whose variant has won its one case, what the check found, and a list that the variant's calls go to."""
    op = kernelgate.op(cases=[{}], inputs=lambda device: draw(*dtypes, grad=grad), **options)(baseline)
    calls = []

    @op.variant("same")
    def same(*args, **kwargs):
        calls.append(torch.is_autocast_enabled("cpu"))
        return baseline(*args, **kwargs)

    found = correctness.check(op, "same", {}, CPU, contextlib.nullcontext, stress.Scope(["settings"]))
    bucket, casts = found["bucket"], found["details"]["autocast"]
    write_flags({op.name: {bucket: "same"}}, {op.name: {"autocast": {bucket: casts}}})
    kernelgate.reload()
    calls.clear()
    return op, casts, calls


def product(x, w):
    return x @ w


def scaled(x, w):
    return x * w


def with_bias(x, w, bias):
    return x @ w + bias


def raised(x):
    return torch.prod(x, -1)  # which autocast runs in fp32


def raised_within_a_kernel(x):
    return x.amax(-1).float() if torch.is_autocast_enabled("cpu") else x.amax(-1)


def widened_by_itself(x, w):
    return x.float() * w.float()


def between(x, w):
    return x.sin() @ w


def by_a_switch(x, w, multiply=False):
    return x @ w if multiply else x * w


@pytest.mark.parametrize(
    ("baseline", "dtypes", "expected"),
    [
        (product, (BF16, BF16), LOWERED),
        (product, (FP32, FP32), {}),
        (scaled, (FP32, BF16), UNTOUCHED),
        (with_bias, (BF16, BF16, BF16), LOWERED),
        (raised, (FP32,), {"bfloat16": ["x:float32"], "float16": ["x:float32"]}),
        (raised, (BF16,), {}),
        (raised_within_a_kernel, (FP32,), UNTOUCHED),
        (widened_by_itself, (FP32, FP32), UNTOUCHED),
        (between, (BF16, BF16), {"bfloat16": ["w:bfloat16"]}),
    ],
)
def test_every_mix_of_dtypes_gives_the_baselines_bits(baseline, dtypes, expected):
    op, casts, calls = checked(baseline, *dtypes)
    assert casts == expected
    for narrow in (BF16, FP16):
        for mix in torch.cartesian_prod(*[torch.arange(2)] * len(dtypes)).view(-1, len(dtypes)).tolist():
            args = draw(*((FP32, narrow)[wide] for wide in mix))
            with torch.autocast("cpu", narrow):
                torch.testing.assert_close(op(*args), baseline(*args), rtol=0, atol=0)
                assert torch.is_autocast_enabled("cpu")
    assert bool(calls) == bool(expected) and not any(calls)


def test_a_scalar_that_the_bucket_hides_may_change_what_autocast_does():
    assert checked(by_a_switch, FP32, FP32, bucket=lambda x, w, multiply=False: "all")[1] == {}


def test_it_has_the_bucket_of_the_dtypes_that_the_baseline_computes_in():
    op, _, calls = checked(product, BF16, BF16)
    plain, (x, w) = op.bucket(*draw(BF16, BF16)), draw(FP32, FP32)
    for _ in range(2):  # the second time, from the op's memo
        with torch.autocast("cpu", BF16):
            assert (op.bucket(x, w), op.chosen(x, w=w), op(x, w=w).dtype) == (plain, "same", BF16)
        with torch.autocast("cpu", FP16):
            assert op.bucket(x, w).endswith(" autocast") and op(x, w=w).dtype == FP16
        assert op(x, w=w).dtype == FP32
    assert len(calls) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_arguments_in_their_own_dtypes(compiled):
    op, _, calls = checked(product, BF16, BF16, grad=True)
    function = torch.compile(lambda x, w: op(x, w), backend="aot_eager", fullgraph=True, dynamic=True)
    args, results = draw(FP32, FP32, grad=True), []
    for side in (function if compiled else op, product):
        with torch.autocast("cpu", BF16):
            out = side(*args)
        results.append((out, *torch.autograd.grad(out.square().sum(), args)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert calls == [False]


def test_a_variant_that_raises_leaves_autocast_on():
    op, _, _ = checked(product, BF16, BF16)
    with torch.autocast("cpu", BF16):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            op(torch.randn(8, 7), torch.randn(8, 8))
        assert torch.is_autocast_enabled("cpu")


def test_a_call_into_an_out_that_the_bucket_does_not_see_keeps_the_baseline():
    def into(x, w, out=None):
        return torch.mm(x, w, out=out) if out is not None else torch.mm(x, w)

    op, casts, calls = checked(into, BF16, BF16, unbucketed=["out"], bucket=lambda x, w, out=None: "all")
    x, w, out = draw(FP32, FP32, FP32)
    with torch.autocast("cpu", BF16):
        op(x, w, out)
    assert casts == LOWERED and not calls and torch.equal(out, x @ w)


def test_a_call_is_recorded_with_the_casts_that_other_buckets_have(monkeypatch):
    monkeypatch.setenv("KERNELGATE_RECORD", "1")
    monkeypatch.setattr(recording, "_recorder", recording._Recorder())
    op, _, _ = checked(product, BF16, BF16)
    with torch.autocast("cpu", BF16):
        op(torch.randn(100, 8), torch.randn(8, 8))
    assert [key[3] for key, _ in recording._recorder._tallies()] == ["recorded x=bfloat16[100x8] w=bfloat16[8x8]"]


def bundled_calls():
    x, weight, q = *draw(BF16, BF16), torch.randn(1, 2, 8, 8, dtype=BF16)
    packed = kernels.quantize.baseline(weight.repeat(1, 4))
    yield kernels.matmul, (x, weight), ["a:bfloat16", "b:bfloat16"]
    yield kernels.attention, (q, q + 1, q - 1), ["q:bfloat16", "k:bfloat16", "v:bfloat16"]
    yield kernels.linear_cross_entropy, (x, weight, torch.arange(8)), ["hidden:bfloat16", "weight:bfloat16"]
    yield kernels.quantized_linear, (x.repeat(1, 4), packed), ["x:bfloat16"]
    yield kernels.rms_norm, (x.float(), weight[0].float()), []
    yield kernels.swiglu, (x, weight), []
    yield kernels.topk, (x.float(), 2), []


@pytest.mark.parametrize(
    ("op", "args", "expected"), list(bundled_calls()), ids=lambda value: getattr(value, "name", "")
)
def test_the_bundled_ops_can_be_served_under_autocast(op, args, expected):
    call = Call(args, {})
    judge = Judge(op, next(iter(op.variants)), call, CPU, contextlib.nullcontext, ())
    assert autocasting.casts(judge, call)["bfloat16"] == expected


def test_a_check_lets_a_training_step_under_autocast_use_the_winner(project):
    ops = """
        import time, torch, kernelgate

        def inputs(device):
            return tuple(torch.randn(8, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))

        @kernelgate.op(cases=[{}], inputs=inputs)
        def project(x, w):
            time.sleep(0.003)
            return x @ w

        project.variant("prompt")(lambda x, w: x @ w)
    """
    step = """
        import torch, mine
        x, w = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
        with torch.autocast("cpu", torch.bfloat16):
            print(mine.project.chosen(x, w), (out := mine.project(x, w)).dtype)
        out.sum().backward()
        print(w.grad.dtype)
    """
    project.write("mine.py", ops)
    project.write("watchlist.yaml", "ops: [mine]")
    project.run("check")
    assert project.python(step).stdout.split() == ["prompt", "torch.bfloat16", "torch.float32"]


@pytest.mark.parametrize("mask", [{"window": 8}, {"ids": "int64"}, {"static": "lengths+key_mask"}])
def test_attention_with_grouped_heads_and_a_mask_only_has_its_arguments_cast(mask):
    call = Call.make(kernels.attention, {"batch": 1, "queries": 24, "heads": "4/2x16", **mask}, CPU)
    judge = Judge(kernels.attention, "banded", call, CPU, contextlib.nullcontext, ())
    assert autocasting.casts(judge, call)["bfloat16"] == ["q:bfloat16", "k:bfloat16", "v:bfloat16"]
