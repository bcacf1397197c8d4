"""Small models with random weights, and a variant of each op that any call of theirs can be sent to."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import kernelgate
from kernelgate import kernels

NAMES = ("rms_norm", "rope", "swiglu", "geglu", "attention", "linear_cross_entropy", "sample")
OPS = {name: getattr(kernels, name) for name in NAMES}
WORDS = 97
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


@contextlib.contextmanager
def served(*more):
    """The layers' ops, and these, each have a winner that computes the baseline. Gives how many calls each one got."""
    calls, ops = Counter(), OPS | {name: getattr(kernels, name) for name in more}

    def counting(name, op):
        @functools.wraps(op.baseline)
        def variant(*args, **kwargs):
            calls[name] += 1
            return op.baseline(*args, **kwargs)

        return variant

    with contextlib.ExitStack() as stack:
        for name, op in ops.items():
            stack.enter_context(mock.patch.dict(op.variants))
            with mock.patch("kernelgate.flags.provenance.registered"):  # else this file would be the op's source
                op.variant("counting")(counting(name, op))
        stack.enter_context(kernelgate.override({op.name: "counting" for op in ops.values()}))
        yield calls


def built(kind="llama", **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return stirred(transformers.AutoModelForCausalLM.from_config(config))


def stirred(model):
    """A new model's ones and zeros would hide a wrong offset, and its small weights a wrong activation."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def tokens(batch=2, length=12, seed=2):
    return torch.randint(2, WORDS, (batch, length), generator=torch.Generator().manual_seed(seed))


def step(model, ids=None, **inputs):
    """The loss, the logits and every gradient of a training step."""
    ids = tokens() if ids is None else ids
    torch.manual_seed(3)
    model.zero_grad()
    output = model(input_ids=ids, **{"labels": ids} | inputs)
    output["loss"].backward()
    return {"loss": output["loss"].detach(), "logits": output["logits"].detach()} | gradients(model)


def gradients(model):
    return {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_near(found, expected, share=2e-5):
    """Each tensor is within a share of its own largest value."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        allowed = share * wanted.abs().max().item() + 1e-7
        torch.testing.assert_close(found[name], wanted, rtol=0, atol=allowed, msg=lambda said, at=name: f"{at}: {said}")


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.tiny = 1e-5

    def forward(self, h):
        return h / torch.sqrt((h * h).mean(-1, keepdim=True) + self.tiny) * self.gain


class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.both, self.back = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, h):
        switch, value = self.both(h).chunk(2, dim=-1)
        return self.back(value * functional.silu(switch))


def turn(q, k, cos, sin):
    def turned(h):
        first, second = h.chunk(2, -1)
        return h * cos + torch.cat((-second, first), -1) * sin

    return turned(q), turned(k)


class Looker(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, h, cos, sin):
        q, k, v = self.qkv(h).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        q, k = turn(q, k, cos, sin)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.looker, self.second, self.mixer = Scale(width), Looker(width), Scale(width), Mixer(width)

    def forward(self, h, cos, sin):
        h = h + self.looker(self.first(h), cos, sin)
        return h + self.mixer(self.second(h))


class HandWritten(nn.Module):
    """A language model that has none of transformers' names."""

    def __init__(self, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.last, self.guess = nn.RMSNorm(width), nn.Linear(width, WORDS, bias=False)
        stirred(self)

    def forward(self, input_ids, labels=None):
        h = self.words(input_ids)
        angles = torch.outer(torch.arange(h.shape[1]), 0.5 ** torch.arange(h.shape[-1] // 8)).repeat(1, 2)
        for block in self.blocks:
            h = block(h, angles.cos(), angles.sin())
        logits = self.guess(self.last(h))
        return {"logits": logits} | ({} if labels is None else {"loss": self.loss(logits, labels)})

    def loss(self, logits, labels):
        return functional.cross_entropy(logits[:, :-1].reshape(-1, WORDS), labels[:, 1:].reshape(-1))
