"""Decoding steps that are replayed from real CUDA graphs."""

import pytest
import torch
from tiny_models import assert_near, built, tokens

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


@pytest.mark.parametrize(("window", "python_steps"), [(64, 1), (6, 1), (16, 2)])
def test_a_sliding_window_is_graphed_before_and_after_it_is_full(window, python_steps):
    kinds = ["sliding_attention", "full_attention"]
    model, ids = (
        built("gemma3_text", sliding_window=window, layer_types=kinds, **SIZES).cuda().eval(),
        tokens(3, 9).cuda(),
    )

    def scores():
        seen = []
        model.generate(ids, max_new_tokens=20, logits_processor=[lambda _, given: seen.append(given.clone()) or given])
        return {"scores": torch.stack(seen)}

    expected = scores()
    applied, calls = kernelgate.apply(model, {"cache": "graphed"}), []
    for _ in range(3):
        assert_near(scores(), expected, 1e-3)
        calls.append(applied.calls()["kernelgate.geglu"][0])
    assert calls[-1] - calls[-2] == 2 * (1 + python_steps)


FACTORS = {
    "plain": lambda x: 2,
    "list": lambda x: torch.tensor([2.0], device="cuda"),
    "upload": lambda x: torch.ones(1).to(x.device),
    "branch": lambda x: 2 if x.sum() > 0 else 3,
    "tolist": lambda x: x.sum().sign().tolist(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("factor", FACTORS)
def test_a_step_is_captured_unless_it_waits_or_copies_from_the_host(factor, mode):
    model, ids = built(**SIZES).cuda().eval(), tokens(1, 9).cuda()
    forward, captured = model.model.norm.forward, []

    def scaled(x):
        captured.append(torch.cuda.is_current_stream_capturing())
        return forward(x) * FACTORS[factor](x)

    model.model.norm.forward = scaled
    expected = model.generate(ids, max_new_tokens=8)
    kernelgate.apply(model, {"cache": "graphed"})
    with mode():
        assert torch.equal(model.generate(ids, max_new_tokens=8), expected)
    assert any(captured) == (factor == "plain")


@pytest.mark.parametrize("after", [1, 5, 19, 20])
def test_the_host_runs_a_step_ahead_and_the_text_still_ends_where_it_should(after, monkeypatch):
    model, ids, replays = built(**SIZES).cuda().eval(), tokens(1, 9).cuda(), []
    options = {"max_new_tokens": 20, "no_repeat_ngram_size": 1}
    expected = model.generate(ids, **options)[:, : 9 + after]
    kernelgate.apply(model, {"cache": "graphed"})
    model.generate(ids, **options)
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    assert torch.equal(model.generate(ids, eos_token_id=int(expected[0, -1]), **options), expected)
    assert len(replays) == min(after, 19)
