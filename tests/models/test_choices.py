"""Whole-model choices: each needs its features, follows the model's flag, and keeps the results."""

import functools

import pytest
import torch
from helpers import write_flags
from tiny_models import HandWritten, assert_near, assert_same, built, served, step, tokens
from torch._dynamo.testing import CompileCounter

import kernelgate
from kernelgate import models
from kernelgate.models.decoding import is_cache

FEATURES = dict.fromkeys(["torch.cudnn_attention", "torch.grouped_mm", "compile.inductor", "graphs.capture"], True)


def experts(**settings):
    return built("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, **settings)


def test_an_option_is_offered_only_with_its_features():
    model = experts()
    model.set_experts_implementation("eager")
    assert models.offered(model) == {"experts": ["batched_mm"]}
    write_flags(FEATURES)
    kernelgate.reload()
    assert models.offered(model) == {
        "attention": ["cudnn"],
        "experts": ["batched_mm", "grouped_mm", "permuted"],
        "blocks": ["compiled"],
        "cache": ["graphed", "static"],
    }
    assert models.offered(HandWritten()) == {"blocks": ["compiled"]}


def test_sdpa_isnt_offered_where_it_would_drop_a_soft_cap():
    model = built("gemma2")
    model.set_attn_implementation("eager")
    assert "attention" not in models.offered(model)


@pytest.mark.parametrize(
    "choice", [{"experts": "eager"}, {"experts": "batched_mm"}, {"experts": "permuted"}, {"attention": "cudnn"}]
)
def test_a_choice_keeps_the_results_and_is_undone(choice):
    model = experts()
    expected = step(model)
    applied = kernelgate.apply(model, choice)
    assert applied.choices == choice
    assert_near(step(model), expected)
    applied.undo()
    assert_same(step(model), expected)


def test_batched_experts_leave_a_large_batch_to_the_models_own(monkeypatch):
    monkeypatch.setattr("kernelgate.models.experts._MOST_COPIED_BYTES", 0)
    model, seen = experts(num_hidden_layers=1), []
    model.set_experts_implementation("eager")
    layer = model.model.layers[0].mlp.experts
    layer.act_fn.register_forward_hook(lambda *_: seen.append(model.config._experts_implementation))
    kernelgate.apply(model, {"experts": "batched_mm"})
    for length, option in ((2, "batched_mm"), (3, "eager"), (1, "batched_mm")):
        model(tokens(1, length))
        assert seen[-1] == option


def test_the_models_flag_chooses_until_its_feature_or_everything_is_turned_off():
    model = experts()
    model.set_experts_implementation("eager")
    write_flags(FEATURES | {models.identity(model).flag: {"experts": "grouped_mm"}})
    kernelgate.apply(model)

    def in_force():
        model(tokens())
        return model.config._experts_implementation

    assert in_force() == "grouped_mm"
    for name in ("torch.grouped_mm", "all"):
        with kernelgate.override({name: False}):
            assert in_force() == "eager"
        assert in_force() == "grouped_mm"


def test_a_program_that_asks_for_attention_weights_gets_them():
    model = built()
    model.set_attn_implementation("eager")
    expected = model(tokens(), output_attentions=True).attentions
    assert kernelgate.apply(model, {"attention": "sdpa"}).choices == {"attention": "sdpa"}
    assert_same(model(tokens(), output_attentions=True).attentions, expected)


@pytest.mark.parametrize("build", [HandWritten, functools.partial(built, num_hidden_layers=3)])
def test_all_blocks_share_one_compilation(monkeypatch, build):
    torch.compiler.reset()
    counter, model = CompileCounter(), build()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    expected = step(model)
    kernelgate.apply(model, {"blocks": "compiled"})
    assert_near(step(model), expected)
    assert counter.frame_count == 1


def test_compiled_blocks_still_fill_the_cache(monkeypatch):
    def continued():
        cache = model(tokens()).past_key_values
        return {"logits": model(tokens(length=2), past_key_values=cache).logits}

    model = built()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    expected = continued()
    kernelgate.apply(model, {"blocks": "compiled"})
    assert_near(continued(), expected)


def test_a_static_cache_is_used_unless_the_program_would_see_it():
    model, caches = built().eval(), []
    expected = model.generate(tokens(), max_new_tokens=4)
    kernelgate.apply(model, {"cache": "static"})
    model.model.register_forward_pre_hook(
        lambda _, args, given: caches.extend(filter(is_cache, given.values())), with_kwargs=True
    )
    assert_same(model.generate(tokens(), max_new_tokens=4), expected)
    assert type(caches[-1]).__name__ == "StaticCache"
    model.generate(tokens(), max_new_tokens=4, return_dict_in_generate=True)
    assert type(caches[-1]).__name__ == "DynamicCache"


def test_linear_layers_call_matmul_for_a_few_rows_without_gradients():
    model = built("qwen2").eval()  # three of each block's seven have a bias
    with torch.no_grad():
        expected = model(tokens()).logits
    assert "linear" not in models.offered(model)
    with served("matmul") as calls:
        assert models.offered(model)["linear"] == ["matmul"]
        applied = kernelgate.apply(model, {"linear": "matmul"})
        model(tokens())
        with torch.no_grad():
            model(tokens(6, 11))
            with torch.autocast("cpu"):
                model(tokens())
            assert not calls["matmul"]
            assert_near({"logits": model(tokens()).logits}, {"logits": expected})
            assert calls["matmul"] == 2 * 4
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                model.model.layers[0].mlp.up_proj(torch.ones(2, 16))
    with torch.no_grad():
        applied.undo()
        assert_same(model(tokens()).logits, expected)
