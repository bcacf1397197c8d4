"""Decoding steps that are replayed from real CUDA graphs."""

import torch
from tiny_models import built, tokens

import kernelgate

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64}


def test_graphed_steps_give_the_same_text_and_reserve_no_more_memory_each_time():
    model, calls = built(**SIZES).cuda().eval(), []
    prompts = [tokens(batch, length).cuda() for batch, length in [(1, 9), (3, 20), (1, 9)]]
    expected = [model.generate(ids, max_new_tokens=20) for ids in prompts]
    applied = kernelgate.apply(model, {"cache": "graphed"})
    reserved = []
    for ids, text in [*zip(prompts, expected, strict=True)] * 3:
        assert torch.equal(model.generate(ids, max_new_tokens=20), text)
        reserved.append(torch.cuda.memory_reserved())
        calls.append(applied.calls()["kernelgate.swiglu"][0])
    assert calls[-1] - calls[-2] == 2 * 2  # two layers: the prompt and the capture
    assert reserved[-1] == reserved[5]
