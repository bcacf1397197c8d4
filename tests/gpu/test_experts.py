"""`experts=permuted` on torch's grouped product, which the CPU only imitates."""

import torch
from tiny_models import built

import kernelgate


def test_it_is_as_close_to_fp32_as_transformers_grouped_product_is():
    model = built("qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=64).cuda().train()
    layer, hidden = model.model.layers[0].mlp.experts, torch.randn(999, 32, device="cuda")
    weights, routes = torch.rand(999, 15, device="cuda").topk(4)  # the last expert is idle

    def results(dtype):
        x, shares = hidden.to(dtype).detach().requires_grad_(), weights.to(dtype).detach().requires_grad_()
        output = layer.to(dtype)(x, routes, shares)
        gradients = torch.autograd.grad(output.float().square().sum(), [x, shares, *layer.parameters()])
        return output, *gradients

    model.set_experts_implementation("eager")
    exact = results(torch.float32)
    model.set_experts_implementation("grouped_mm")
    own = results(torch.bfloat16)
    kernelgate.apply(model, {"experts": "permuted"})
    found = results(torch.bfloat16)
    assert found[0].grad_fn.name() == "_UnpermuteBackward"
    for ours, theirs, right in zip(found, own, exact, strict=True):
        assert (ours - right).norm() < 1.5 * (theirs - right).norm()
