"""`experts=permuted` computes what transformers' `grouped_mm` does."""

import pytest
import torch
from tiny_models import assert_near, assert_same, built, served, step

import kernelgate

KINDS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 6},
    "olmoe": {"num_experts": 6},
    "gpt_oss": {"num_local_experts": 6},
}


def model_of(kind):
    model = built(kind, num_experts_per_tok=3, **KINDS[kind]).train()
    model.set_experts_implementation("grouped_mm")
    return model


def steps_of(tensor):
    waiting, seen = [tensor.grad_fn], set()
    for node in waiting:
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.name() for node in seen}


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "olmoe"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_training_step_keeps_its_loss_and_gradients(kind, checkpointed):
    model = model_of(kind)
    if checkpointed:
        model.gradient_checkpointing_enable()
    expected = step(model)
    kernelgate.apply(model, {"experts": "permuted"})
    with served() as calls:
        assert_near(step(model), expected)
    assert calls["swiglu"] == 2 * (1 + checkpointed)
    assert "_PermuteBackward" in steps_of(model(torch.tensor([[3, 4]])).logits)


def test_experts_with_a_bias_keep_transformers_code():
    model = model_of("gpt_oss")
    expected = step(model)
    kernelgate.apply(model, {"experts": "permuted"})
    assert_same(step(model), expected)


def test_under_autocast_it_is_as_close_to_fp32_as_transformers_is():
    model = model_of("qwen3_moe")
    layer, hidden = model.model.layers[0].mlp.experts, torch.randn(40, 32)
    weights, routes = torch.rand(40, 6).topk(3)
    exact = layer(hidden, routes, weights)
    with torch.autocast("cpu"):
        own = layer(hidden.bfloat16(), routes, weights)
        kernelgate.apply(model, {"experts": "permuted"})
        found = layer(hidden.bfloat16(), routes, weights)
    assert found.dtype == own.dtype and (found - exact).norm() < 1.5 * (own - exact).norm()


def test_an_idle_expert_and_a_route_to_another_rank_add_nothing():
    model = model_of("qwen3_moe")
    layer, routes = model.model.layers[0].mlp.experts, torch.tensor([[0, 6, 2], [6, 6, 6], [2, 0, 4]])
    hidden, weights = torch.randn(3, 32, requires_grad=True), torch.rand(3, 3, requires_grad=True)

    def results():
        output = layer(hidden, routes, weights)
        gradients = torch.autograd.grad(output.square().sum(), [hidden, weights, *layer.parameters()])
        return dict(enumerate([output.detach(), *gradients]))

    expected = results()
    kernelgate.apply(model, {"experts": "permuted"})
    assert_near(results(), expected)
