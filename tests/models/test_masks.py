"""A dense mask is served only by a call of `attention` that sees the same keys."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import assert_near, assert_same, built, served, step, tokens
from torch.nn import functional

import kernelgate
from kernelgate.kernels import attention
from kernelgate.models import masks

N = 9
AHEAD = torch.arange(N)[:, None] - torch.arange(N)


@pytest.fixture(autouse=True, scope="module")
def any_length():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_FEWEST_QUERIES", 1)
        yield


def window(size):
    return ((AHEAD >= 0) & (size > AHEAD))[None, None]


def keys_seen(options, batch):
    """With equal scores, and a value of its own for each key, the result shows them."""
    zeros, values = torch.zeros(batch, 1, N, N), torch.eye(N).expand(batch, 1, N, N)
    return attention.baseline(zeros, zeros, values, **options) > 0


PLACES = st.tuples(st.integers(0, 1), st.integers(0, N - 1), st.integers(0, N - 1))


@given(st.integers(1, N), st.lists(st.sets(st.integers(1, N - 1)), min_size=1, max_size=2), st.sets(PLACES, max_size=2))
def test_what_is_recognised_sees_exactly_the_masks_keys(size, starts, flipped):
    ids = torch.tensor([[at in row for at in range(N)] for row in starts]).cumsum(-1)
    mask = window(size) & (ids[:, None, :, None] == ids[:, None, None])
    for row, query, key in flipped:
        mask[row % len(mask), 0, query, key] ^= True
    options = masks.options(mask)
    assert options is not None or flipped
    assert options is None or torch.equal(keys_seen(options, len(mask)), mask)


@pytest.mark.parametrize("padding", [slice(0, 2), slice(-2, None)])
def test_padding_isnt_taken_for_a_document(padding):
    mask = window(N)
    mask[..., padding] = False
    assert masks.options(mask) is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_changed_in_place_is_read_again(mode):
    with mode():
        mask = window(3)
        assert masks.options(mask) == {"causal": True, "window": 3, "documents": None}
        mask.copy_(window(N))
        assert masks.options(mask) == {"causal": True, "window": None, "documents": None}


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_model_with_packed_documents_or_a_window_is_served(size, checkpointed):
    model = built("mistral", sliding_window=size).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    positions = torch.tensor([[*range(5), *range(7)], [*range(9), *range(3)]])
    for inputs in ({"position_ids": positions, "use_cache": False}, {}):
        expected = step(model, **inputs)
        applied = kernelgate.apply(model)
        assert_same(step(model, **inputs), expected)
        with served() as calls:
            assert_near(step(model, **inputs), expected)
        assert calls["attention"] == 2 * (1 + checkpointed)
        applied.undo()


def test_a_padded_batch_keeps_torchs_attention():
    model, mask = built(), (torch.arange(12) < torch.tensor([[12], [9]])).long()
    kernelgate.apply(model)
    with served() as calls:
        step(model, tokens(), attention_mask=mask)
    assert calls["rope"] and not calls["attention"]


class Masked(torch.nn.Module):
    def forward(self, x, mask):
        return functional.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_doesnt_fix_the_mask_that_it_saw():
    model, x = Masked(), torch.randn(1, 2, N, 8)
    expected = model(x, window(5))
    kernelgate.apply(model)
    with served() as calls:
        traced = torch.jit.trace(model, (x, window(2)), check_trace=False)
        assert_same(traced(x, window(5)), expected)
        assert not calls
        torch.testing.assert_close(model(x, window(5)), expected)
        assert calls["attention"] == 1
