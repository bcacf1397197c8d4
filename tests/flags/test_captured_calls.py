"""Which function a call gets inside a CUDA graph's capture. A switch stands in for the stream's state."""

import types

import pytest
import torch
from helpers import write_flags

import kernelgate
from kernelgate.flags import file, graphs, safety_pins

pytestmark = pytest.mark.usefixtures("no_gpu")
X = torch.zeros(60, 100)
BUCKET = "x=cpu:float32[64x128]"
CAPTURED = f"{BUCKET} (captured)"
NAMES = {0: "baseline", 1: "one", 2: "two"}


@pytest.fixture
def stream(monkeypatch):
    stream = types.SimpleNamespace(capturing=False, asked=0, mode=0)

    def is_capturing():
        stream.asked += 1
        return stream.capturing

    def exchange(mode):
        before, stream.mode = stream.mode, mode
        return before

    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", is_capturing)
    monkeypatch.setattr(graphs, "is_capturing", lambda: stream.capturing)
    monkeypatch.setattr(graphs, "_exchange_mode", exchange)
    return stream


def make(flag, **basis):
    @kernelgate.op(cases=[{}], inputs=lambda device: (X,))
    def mark(x):
        return x + 0

    mark.variant("one")(lambda x: x + 1)
    mark.variant("two", accepts=lambda x: len(x) % 2 == 0)(lambda x: x + 2)
    write_flags({mark.name: flag}, {mark.name: basis})
    return mark


def ran(op, stream, x=X):
    """Eagerly, and then captured. Each way of asking must agree, the first time and from the memo."""
    found = []
    for stream.capturing in (False, True, False, True):
        name, serving = NAMES[int(op(x).detach()[0, 0])], op.serving(x)
        assert op.chosen(x) == name == (NAMES[int(serving(x).detach()[0, 0])] if serving else "baseline")
        assert (serving is None) == (name == "baseline")
        found.append(name)
    assert found[:2] == found[2:]
    return found[:2]


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ({CAPTURED: "two"}, ["baseline", "two"]),
        ({BUCKET: "one", CAPTURED: "two"}, ["one", "two"]),
        ({BUCKET: "one", CAPTURED: "baseline"}, ["one", "baseline"]),
        ({BUCKET: "one"}, ["one", "one"]),
    ],
)
def test_a_captured_call_has_its_own_entry_or_else_its_buckets(stream, flag, expected):
    op = make(flag)
    assert ran(op, stream) == expected
    assert op.bucket(X) == (CAPTURED if CAPTURED in flag else BUCKET)
    stream.capturing = False
    assert op.bucket(X) == BUCKET


def test_what_the_captured_winner_declines_or_was_not_checked_on_gets_the_eager_answer(stream):
    op = make({BUCKET: "one", CAPTURED: "two"}, limits={BUCKET: {"two": 5000}})
    assert [ran(op, stream, x)[1] for x in (X[:50], X[:49], X)] == ["two", "one", "one"]


def test_only_a_key_with_two_answers_asks_the_stream(stream):
    op = make({CAPTURED: "two"})
    for x in (X[:4], X[:49], X[:4], X[:49]):
        op(x), op.serving(x)
    assert stream.asked == 0


def test_an_override_holds_captured_calls(stream):
    op = make({CAPTURED: "two"})
    for forced in ("baseline", "one"):
        with kernelgate.override({op.name: forced}):
            assert ran(op, stream) == [forced] * 2


def test_under_autocast_a_captured_call_is_cast_for_its_variant(stream):
    narrow = "x=cpu:bfloat16[64x128]"
    op = make({graphs.entry(narrow): "two"}, autocast={narrow: {"bfloat16": ["x:bfloat16"]}})
    with torch.autocast("cpu", torch.bfloat16):
        assert ran(op, stream) == ["baseline", "two"]
        assert (op(X).dtype, op.bucket(X)) == (torch.bfloat16, graphs.entry(narrow))


class Noting(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: Noting.modes.append(("forward", Noting.stream.mode)) or x + 1)
    backward = staticmethod(lambda ctx, dy: Noting.modes.append(("backward", Noting.stream.mode)) or dy)


def test_only_the_first_captured_call_and_its_backward_pass_may_load_kernels(stream):
    op = make({f"{BUCKET}:grad (captured)": "noting"})
    Noting.stream, Noting.modes = stream, (modes := [])
    op.variant("noting")(lambda x: Noting.apply(x).view_as(x))
    op.preparers["noting"] = lambda x: modes.append(("prepare", stream.mode))
    for stream.capturing in (False, True, True):
        op(X.clone().requires_grad_().sin()).sum().backward()
    assert modes == [("prepare", 2), ("forward", 2), ("backward", 2), ("forward", 0), ("backward", 0)]
    assert stream.mode == 0


def test_verifying_tries_a_captured_winner_on_the_eager_warm_up(stream, monkeypatch):
    monkeypatch.setenv("KERNELGATE_VERIFY", "100")
    op = make({CAPTURED: "two"})
    with torch.no_grad():
        with pytest.warns(kernelgate.FlagsWarning, match="variant two disagreed"):
            assert op(X)[0, 0] == 0
        stream.capturing = True
        assert (op(X)[0, 0], op.chosen(X)) == (0, "baseline")


@pytest.mark.slow
def test_a_compiled_call_gets_the_eager_answer(stream):
    op = make({BUCKET: "one", CAPTURED: "two"})
    assert torch.compile(lambda x: op(x), backend="eager", fullgraph=True)(X)[0, 0] == 1


@pytest.mark.parametrize(
    ("pinned", "left"),
    [(["a"], {"b (captured)": "two"}), (["a (captured)", "b (captured)"], {"a": "one", "a (captured)": "baseline"})],
)
def test_a_safety_pin_from_another_stack_holds_captured_calls(pinned, left):
    flag = {"a": "one", "a (captured)": "two", "b (captured)": "two"}
    entry = file.StackFlags(description={}, flags={"op": flag}, basis={})
    assert safety_pins.applied(entry, {"baseline": {"op": pinned}})["flags"]["op"] == left
