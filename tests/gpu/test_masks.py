"""A model's dense masks, served by the kernel that skips what they hide."""

import pytest
import torch
from tiny_models import built, step, tokens

import kernelgate


@pytest.mark.parametrize(("window", "is_packed"), [(100, False), (None, True), (100, True)])
def test_a_window_and_packed_documents_train_as_they_did(window, is_packed):
    model = built("mistral", sliding_window=window, head_dim=64, max_position_embeddings=512).cuda()
    ids, inputs = tokens(2, 384).cuda(), {"use_cache": False}
    if is_packed:
        inputs["position_ids"] = torch.tensor([[*range(150), *range(234)], [*range(383), 0]], device="cuda")
    exact = step(model, ids, **inputs)
    own = step(model.bfloat16(), ids, **inputs)
    applied = kernelgate.apply(model)
    with kernelgate.override({"attention": "banded"}):
        found = step(model, ids, **inputs)
    assert applied.calls()["kernelgate.attention"] == (2, 2)
    for name in exact.keys() - {"loss"}:
        assert (found[name] - exact[name]).norm() < 2 * (own[name] - exact[name]).norm(), name
