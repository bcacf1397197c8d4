"""With the loss fused, a program that reads the logits still gets them."""

import copy
import io
import weakref

import pytest
import torch
from tiny_models import HandWritten, assert_near, gradients, served, tokens
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import kernelgate
from kernelgate.kernels import linear_cross_entropy
from kernelgate.models import logits


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming


def after_a_step(model, output):
    output["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return output["logits"].detach()


def with_a_second_term(model, output):
    (output["loss"] + output["logits"].logsumexp(-1).square().mean()).backward()


def through_a_function(model, output):
    (output["loss"] + Doubled.apply(output["logits"]).square().mean() + output["logits"].exp().mean()).backward()


def with_its_gradient(model, output):
    half = output["loss"] / 2
    output["logits"].retain_grad()
    (half + output["logits"].square().mean()).backward()
    return output["logits"].grad


def with_a_hook(model, output):
    output["logits"].register_hook(lambda gradient: 3 * gradient)
    output["loss"].backward()


def asking_for_its_gradient(model, output):
    total = output["loss"] + output["logits"].square().mean()
    found = torch.autograd.grad(total, [model.guess.weight, output["logits"]])
    return torch.cat([one.flatten() for one in found])


def changed_in_place(model, output):
    logits = output["logits"].detach()
    last = output["logits"][:, -1]
    logits[..., :5] = -1
    return last.detach()


def saved(model, output):
    torch.save(output["logits"], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).detach()


def in_another_mode(model, output):
    with torch.inference_mode(), torch.autocast("cpu"):
        best = output["logits"].amax(-1)
    output["logits"].square().mean().backward()
    return best


READERS = [
    after_a_step,
    with_a_second_term,
    through_a_function,
    with_its_gradient,
    with_a_hook,
    asking_for_its_gradient,
    changed_in_place,
    saved,
    in_another_mode,
    lambda model, output: torch.tensor(output["logits"].tolist()),
    lambda model, output: torch.from_numpy(output["logits"].detach().numpy()),
    lambda model, output: torch.cat([output["logits"], output["logits"] / 2]).detach(),
    lambda model, output: copy.deepcopy(output["logits"].detach()),
    lambda model, output: output["logits"].data,
    lambda model, output: functional.cross_entropy(output["logits"].flatten(0, 1) / 3, tokens(seed=9).flatten()),
]


@pytest.mark.parametrize("read", READERS)
def test_a_reader(read):
    def run(model):
        output = model(tokens(), tokens())
        found = read(model, output)
        return (
            {"loss": output["loss"].detach()} | gradients(model) | ({} if found is None else {"read": found.detach()})
        )

    ours = HandWritten()
    kernelgate.apply(ours)
    with served() as calls:
        assert_near(run(ours), run(HandWritten()))
    assert calls["linear_cross_entropy"]


def test_a_step_that_doesnt_read_them_never_computes_them(monkeypatch):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.mm.default and result.shape[-1] == 97:
                rows.append(len(result))
            return result

    model, rows = HandWritten(), []
    kernelgate.apply(model)
    with served(), Shapes():
        output = model(tokens(), tokens())
        output["loss"].backward()
        assert (output["logits"].shape, output["logits"].dtype) == ((2, 12, 97), torch.float32)
    assert rows == [22]  # the op's own, for the tokens that have a label


def test_the_weight_is_copied_after_the_loss_and_freed_as_the_backward_pass_begins():
    hidden, weight, seen = torch.randn(6, 8, requires_grad=True), torch.nn.Parameter(torch.randn(11, 8)), []

    def fused(hidden, lent, *args, **options):
        seen.append(lent.data_ptr() == weight.data_ptr())
        return linear_cross_entropy.baseline(hidden, lent, *args, **options)

    projection = logits.Projection(hidden, weight, fused, borrow=True)
    loss = functional.cross_entropy(projection.logits(), torch.arange(6))
    kept = weakref.ref(projection.weight.untyped_storage())
    assert kept().data_ptr() != weight.data_ptr()
    del projection
    hidden.register_hook(lambda _: seen.append(kept() is None))
    loss.backward()
    assert seen == [True, True]
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_that_changes_before_it_is_copied_is_refused():
    weight = torch.nn.Parameter(torch.randn(11, 8))
    deferred = logits.Projection(torch.randn(6, 8, requires_grad=True), weight, None, borrow=True).logits()
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        deferred.sum()


def test_without_labels_they_are_an_ordinary_tensor():
    model = HandWritten()
    kernelgate.apply(model)
    with served():
        assert type(model(tokens())["logits"]) is torch.Tensor


def test_labels_of_the_wrong_length_get_torchs_error():
    model = HandWritten()
    kernelgate.apply(model)
    with served(), pytest.raises(ValueError, match="Expected input batch_size"):
        model(tokens(), tokens(length=5))
