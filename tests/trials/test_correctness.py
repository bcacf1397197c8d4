"""The ways in which a variant can be wrong, and ways in which it may differ and still be right."""

import contextlib
import dataclasses

import pytest
import torch

import kernelgate
from kernelgate.trials import correctness, replays, timing
from kernelgate.trials.calls import Call


def matrix(device):
    return (torch.randn(64, 300, device=device),)


def check(variant, baseline=lambda x: x * x, inputs=matrix, accepts=None, **options):
    op = kernelgate.op(cases=[{}], inputs=inputs, **options)(baseline)
    op.variant("v", accepts=accepts)(variant)
    return correctness.check(op, "v", {}, torch.device("cpu"), contextlib.nullcontext)


def one_element_off(x):
    out = x * x
    out[17, 5] += 0.01
    return out


def last_row_unwritten(x):
    (x * x).sum()  # leaves the right answer in freed memory
    out = torch.empty_like(x)
    torch.mul(x[:-1], x[:-1], out=out[:-1])
    return out


def remembering():
    answers = {}
    return lambda x: answers.setdefault(x.shape, x * x).clone()


BUFFER = torch.zeros(64, 300)


def reusing_its_output(x):
    return torch.mul(x, x, out=BUFFER)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.gradient = slope * x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gradient, None


def needing_grad(device):
    return (torch.randn(64, 300, device=device, requires_grad=True),)


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        (one_element_off, "an element of the output is off"),
        (last_row_unwritten, "output"),
        (lambda x: (x * x).bfloat16().float(), "is off by"),
        (lambda x: (x * x).double(), "torch.float64"),
        (lambda x: (x * x).flatten(), "[19200]"),
        (lambda x: (x * x,), "it returns (one value)"),
        (lambda x: None, "a NoneType"),
        (lambda x: x * x / 0, "wrongly NaN or infinite"),
        (lambda x: x.mul_(x), "changed its argument x"),
        (remembering(), "is off by"),
        (reusing_its_output, "overwrote the first call's output"),
        (lambda x: Square.apply(x, 3), "the gradient of x"),
    ],
)
def test_wrong(variant, reason):
    result = check(variant)
    assert result["status"] == "wrong"
    assert reason in result["reason"]


def test_a_view_is_no_stand_in_for_a_copy():
    for any_layout in (False, True):
        found = check(lambda x: x.T, lambda x: x.T.contiguous(), any_layout=any_layout)
        assert found["reason"] == "it returns a view of its argument x, and the baseline a new tensor"
    assert check(lambda x: x.transpose(0, 1), lambda x: x.T)["status"] == "right"


def test_a_contiguous_output_must_stay_so_unless_the_op_takes_any_layout():
    def by_columns(x):
        return (x * x).T.contiguous().T

    assert "with strides [1, 64], and the baseline a contiguous one" in check(by_columns)["reason"]
    assert check(by_columns, any_layout=True)["status"] == check(torch.square, by_columns)["status"] == "right"


def test_a_gap_is_found_even_where_fresh_memory_holds_the_right_answer():
    def zeros_unwritten(x):
        out = torch.empty(64)
        out[0] = 0
        return out.masked_fill_(~out.isnan(), 0)  # as if it came zeroed from the system, unless the check filled it

    assert "unwritten" in check(zeros_unwritten, lambda x: x.new_zeros(64))["reason"]


@pytest.mark.parametrize(
    ("variant", "status"),
    [
        (lambda x: Square.apply(x, 2), "right"),
        (lambda x: Square.apply(x, 2.1), "wrong"),
        (lambda x: x.detach() ** 2, "wrong"),
    ],
)
def test_inputs_that_need_gradients(variant, status):
    assert check(variant, inputs=needing_grad)["status"] == status


def test_a_forward_only_variant_is_right_where_no_gradient_is_needed():
    result = check(lambda x: x.detach() ** 2)
    assert (result["status"], result["details"]["gradients"]) == ("right", False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_another_order_of_summation_is_right(dtype):
    def inputs(device):
        return {"a": torch.randn(32, 2048, dtype=dtype), "b": torch.randn(2048, 32, dtype=dtype)}

    assert check(lambda a, b: a.flip(1) @ b.flip(0), lambda a, b: a @ b, inputs)["status"] == "right"
    assert check(lambda a, b: a[:, 8:] @ b[8:], lambda a, b: a @ b, inputs)["status"] == "wrong"


def test_tiny_outputs_are_judged_on_their_own_scale():
    assert check(torch.zeros_like, lambda x: x * 1e-20)["status"] == "wrong"


def test_integers_must_match_exactly_and_outputs_may_be_several():
    def baseline(x):
        return x.amax(-1), x.argmax(-1)

    assert check(lambda x: tuple(x.max(-1)), baseline)["status"] == "right"
    assert "output 1 differs" in check(lambda x: (x.amax(-1), x.argmin(-1)), baseline)["reason"]


@pytest.mark.parametrize("mutates", [["x"], [0]])
def test_declared_writes_are_compared_too(mutates):
    def scale(x):
        x.mul_(2)

    assert check(lambda x: x.add_(x).new_empty(0).grad, scale, mutates=mutates)["status"] == "right"
    assert "an input that it writes" in check(lambda x: None, scale, mutates=mutates)["reason"]


def test_a_baseline_that_writes_without_saying_so_is_the_ops_mistake():
    with pytest.raises(ValueError, match="mutates="):
        check(lambda x: x * 2, lambda x: x.mul_(2))


def test_the_ops_own_tolerance_reference_and_compare():
    assert check(lambda x: x * x * 1.01, tolerance=0.05)["status"] == "right"
    assert check(lambda x: x * x, reference=lambda x: x**3, tolerance=0.05)["status"] == "wrong"
    assert check(lambda x: (x * x).flip(0), compare=lambda a, b: abs(a.sum() / b.sum() - 1) < 1e-3)["status"] == "right"
    assert check(one_element_off, compare=lambda a, b: torch.testing.assert_close(a, b.float()))["status"] == "wrong"


def test_the_variant_sees_the_layout_that_the_bucket_names():
    seen = []

    def variant(x):
        seen.append((x.stride(), x.data_ptr() % 16))
        return x * x

    result = check(variant, inputs=lambda device: (torch.randn(8, 40)[:, 1:33].T,))
    assert result["bucket"] == "x=cpu:float32[32x8]:order10:padded:unaligned"
    assert set(seen) == {((1, 40), 4)}


def test_a_variant_that_declines_is_not_run():
    assert check(lambda x: 1 / 0, accepts=lambda x: x.ndim == 3)["status"] == "declined"


def into(device):
    return {"x": torch.randn(64, 300), "out": torch.empty(64, 300)}


def double(x, *, out=None):
    return torch.mul(x, 2, out=out)


def all_but_the_last_row(x, *, out=None):
    torch.mul(x[:-1], 2, out=out[:-1])
    return out


@pytest.mark.parametrize("reference", [None, lambda x, out=None: 2 * x])
def test_an_out_argument_needs_no_declaring(reference):
    def status(variant):
        return check(variant, double, into, reference=reference)["status"]

    assert status(lambda x, out=None: torch.add(x, x, out=out)) == "right"
    assert status(lambda x, out=None: x + x) == "wrong"
    assert status(lambda x, out=None: torch.add(x, x, out=out).clone()) == "wrong"
    assert status(all_but_the_last_row) == "wrong"


def test_a_reference_that_does_not_write_in_place_is_the_ops_mistake():
    def scale(x):
        x.mul_(2)

    with pytest.raises(ValueError, match="the reference must write"):
        check(scale, scale, mutates="x", reference=lambda x: None)


def test_kernels_that_autograd_does_not_see_are_forward_only_and_not_wrong():
    def in_place(x):
        x.data.mul_(2)
        return x

    assert check(in_place, lambda x: x.mul_(2), mutates="x")["status"] == "right"
    assert check(in_place, lambda x: x.mul_(2), needing_grad, mutates="x")["status"] == "wrong"
    assert check(lambda x: (x.detach() ** 2, x + 1), lambda x: (x * x, x + 1))["status"] == "right"
    assert check(lambda x: (x.detach() ** 2, x + 1), lambda x: (x * x, x + 1), needing_grad)["status"] == "wrong"


@dataclasses.dataclass(frozen=True)
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def test_dicts_in_any_order_and_dataclasses():
    def named(x):
        return {"low": x.amin(0), "high": x.amax(0)}

    assert check(lambda x: {"high": x.amax(0), "low": x.amin(0)}, named)["status"] == "right"
    assert check(lambda x: {"high": x.amin(0), "low": x.amax(0)}, named)["status"] == "wrong"
    assert check(lambda x: Pair(**named(x)), lambda x: Pair(x.amin(0), x.amax(0)))["status"] == "right"
    assert check(lambda x: Pair(x.amin(0), x.amin(0)), lambda x: Pair(**named(x)))["status"] == "wrong"

    def pair(device):
        return (Pair(torch.randn(9), torch.randn(9)),)

    assert (
        check(lambda p: p.low.mul_(2).sum(), lambda p: p.low.add_(p.low).sum(), pair, mutates="p")["status"] == "right"
    )
    assert check(lambda p: p.low.mul_(2).sum(), lambda p: 2 * p.low.sum(), pair)["status"] == "wrong"


def test_a_variant_that_lacks_a_parameter_is_the_ops_mistake():
    with pytest.raises(TypeError, match="lacks the baseline's parameter power"):
        check(lambda x: x * x, lambda x, power=2: x**power)


def test_an_op_that_works_in_place_is_timed_on_its_inputs_and_not_on_its_own_output():
    op = kernelgate.op(cases=[{}], inputs=matrix, mutates="x")(lambda x: x.zero_())
    call, fresh = Call.make(op, {}, torch.device("cpu")), []

    def noting(x):
        fresh.append(bool(x.any()))
        x.zero_()

    work = timing.workload(op, noting, call)
    found = timing.compare(work, work, torch.device("cpu"), None, timing.restorer(op, call))
    assert all(fresh[-4 * len(found["blocks"]) :])


def test_timing_hands_no_backward_pass_to_another_thread():
    seen, cpu = set(), torch.device("cpu")

    def work():
        seen.add(torch.autograd.is_multithreading_enabled())

    timing.compare(work, work, cpu, None)
    timing.sampler(work, cpu)()
    assert seen == {False} and torch.autograd.is_multithreading_enabled()


def test_neither_side_takes_the_operands_that_the_other_has_just_had():
    op, taken = kernelgate.op(cases=[{}], inputs=matrix)(lambda x: x), []
    calls = [Call.make(op, {}, torch.device("cpu")) for _ in range(3)]
    a, b = timing.in_turn(op, [lambda x: taken.append(x.data_ptr())] * 2, calls)
    for side in (a, b, b, a, a, b):
        side()
    assert len(set(taken)) == 3 and taken[:3] == taken[3:]


def test_an_out_that_isnt_given_leaves_a_call_its_copies(monkeypatch):
    monkeypatch.setattr(replays, "_cache_bytes", lambda device: 6000)
    op, x = kernelgate.op(cases=[{}], inputs=matrix)(lambda x, out=None: torch.neg(x, out=out)), torch.ones(1000)
    assert replays.eager_copies(op, Call((x,), {}), x.device) == 3
    assert replays.eager_copies(op, Call((x,), {"out": x.clone()}), x.device) == 1


def test_the_evidence_says_whether_a_variant_calls_torch_compile():
    assert check(torch.compile(lambda x: x * x, backend="eager"))["details"]["torch_compile"]
    assert not check(lambda x: x * x)["details"]["torch_compile"]
