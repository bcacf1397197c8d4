"""What the tests of `linear_cross_entropy` share. Each check takes the function to test and a device."""

import pytest
import torch

from kernelgate.kernels._cross_entropy import cases, chunked, linear_cross_entropy
from kernelgate.trials.calls import Call
from kernelgate.trials.numerics import require_close
from kernelgate.trials.runs import same_bytes

baseline = linear_cross_entropy.baseline


def small(device, dtype="float32", tokens=6, words=300, **more):
    return cases.inputs(device, tokens, 16, words, dtype, **{"ignored": 0.3} | more)


def results(function, call, incoming):
    loss = call.run(function)
    trained = [call.kwargs[name] for name in ("hidden", "weight") if call.kwargs[name].requires_grad]
    return loss, *(torch.autograd.grad(loss, trained, torch.full_like(loss, incoming)) if trained else ())


def assert_right(function, arguments, incoming=0.7):
    """By a check's own rule: about as near to the reference as the baseline is, with NaN in the same places."""
    call = Call((), arguments)
    given = call.copy()
    found = results(function, given, incoming), results(baseline, call, incoming)
    for position, triple in enumerate(zip(*found, results(baseline, call.widened(), incoming), strict=True)):
        require_close(f"result {position}", *triple, None)
    assert all(same_bytes(arguments[name], given.kwargs[name]) for name in ("hidden", "weight", "labels"))


def extreme_values(function, device, dtype):
    power = 5 if dtype == "float16" else 40
    changes = [
        lambda a: a["hidden"].mul_(2.0**power),
        lambda a: a["weight"].mul_(2.0**-power),
        lambda a: a["hidden"].add_(64),
        lambda a: a["hidden"][::2].zero_(),
        lambda a: (a["hidden"].round_(), a["weight"].round_()),
        lambda a: a["labels"].fill_(-100),
        lambda a: a["labels"].fill_(299),
        lambda a: a["labels"][-1].fill_(300),
        lambda a: a["labels"][-1].fill_(-(2**40)),
        lambda a: a.update(ignore_index=7, labels=a["labels"].clamp(min=7)),
        lambda a: a.update(divisor=a["labels"].fill_(-100).new_zeros(1)),
        lambda a: a["hidden"][0, 3].fill_(torch.nan),  # an ignored token's
        lambda a: a["weight"][5, 3].fill_(torch.nan),
        lambda a: a["hidden"][-1].fill_(-torch.inf),
    ]
    for softcap in (None, 30.0):
        for change in changes:
            arguments = small(device, dtype, softcap=softcap)
            with torch.no_grad():
                change(arguments)
            assert_right(function, arguments)


def loss_scaling(function, device):
    """In fp16, these gradients exist only once the incoming one has multiplied them."""
    assert_right(function, small(device, "float16") | {"divisor": 2.0**24}, incoming=2.0**24)


def backward_passes(function, device):
    arguments = small(device)
    trained, incoming = (arguments["hidden"], arguments["weight"]), torch.full((), 3.0, device=device)
    expected, loss = torch.autograd.grad(baseline(**arguments), trained), function(**arguments)
    first = torch.autograd.grad(loss, trained, incoming, retain_graph=True)
    batched = torch.autograd.grad(loss, trained, incoming.expand(2), retain_graph=True, is_grads_batched=True)
    second = torch.autograd.grad(loss, trained)
    for right, once, both, again in zip(expected, first, batched, second, strict=True):
        torch.testing.assert_close((once, both[1], again), (3 * right, 3 * right, right))
    assert incoming == 3
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def second_derivative_with_tied_embeddings(function, device):
    arguments = small(device)
    weight, found = arguments["weight"], []
    for one in (function, baseline):
        loss = one(weight[:6].view(2, 3, -1), weight, arguments["labels"].view(2, 3))
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        found.append((gradient, *torch.autograd.grad(loss + gradient.square().sum(), weight)))
    torch.testing.assert_close(*found)


def autocast(function, device):
    arguments = small(device)
    for hidden in (arguments["hidden"], arguments["hidden"].half()):
        with torch.autocast(device.type, torch.float16):
            losses = [one(**arguments | {"hidden": hidden}) for one in (function, baseline)]
        found = [(loss, *torch.autograd.grad(64 * loss, (hidden, arguments["weight"]))) for loss in losses]
        torch.testing.assert_close(*found, rtol=5e-3, atol=2e-2)


def compiling(function, device, backend):
    compiled = torch.compile(lambda **given: function(**given), fullgraph=True, dynamic=True, backend=backend)
    for more in ({"divisor": "number", "softcap": 30.0}, {"tokens": 9, "train": "hidden"}, {"train": "none"}):
        assert_right(compiled, small(device, **more))


def rows_alone(device, words, softcap):
    logits = (5 * torch.randn(3, -(-words // 64) * 64, device=device))[:, :words]
    labels, found = torch.tensor([0, -100, words - 1], device=device), torch.empty(3, device=device)
    exact = logits.double().requires_grad_()
    capped = exact if softcap is None else softcap * (exact / softcap).tanh()
    wanted = torch.nn.functional.cross_entropy(capped, labels, reduction="none")
    wanted.sum().backward()
    chunked.row_losses(logits, labels, found, torch.ones((), device=device), -100, softcap, True)
    torch.testing.assert_close((found, logits), (wanted.float(), exact.grad.float()), rtol=1e-4, atol=1e-5)
