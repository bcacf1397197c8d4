"""Graphed decoding, with a stand-in for CUDA graphs that replays torch's ops and none of the model's Python."""

import contextlib
import functools
import threading
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import WORDS, assert_near, built, served, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kernelgate
from kernelgate.models import decoding, running_ahead


class Graph(TorchDispatchMode):
    """As on a GPU, capturing changes no tensor, and a replay uses the captured addresses and numbers."""

    def __init__(self):
        super().__init__()
        self.ops, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.is_inference_mode_enabled():  # an op such as `to` is then called a view even when it copies
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        assert func is not torch.ops.aten._local_scalar_dense.default, "a capture can't wait for the GPU"
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.ops.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for func, args, kwargs, result in self.ops:
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                kept.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    def capture(function, device, lender):
        with Graph() as graph:
            outputs = function()
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)
        made.append(graph)
        return graph, outputs

    made = []
    monkeypatch.setattr(decoding, "_last", threading.local())
    monkeypatch.setattr(decoding, "_capture", capture)
    monkeypatch.setattr(decoding, "_on_capture_stream", contextlib.nullcontext)
    monkeypatch.setattr(
        "transformers.GenerationMixin._valid_auto_compile_criteria",
        lambda self, given, config: next(filter(decoding.is_cache, given.values())).is_compileable,
    )
    return made


def generated(model, batch, length):
    def keep(_, given):
        scores.append(given.clone())
        return given

    scores, mask = [], (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    text = model.generate(tokens(batch, length), attention_mask=mask, max_new_tokens=8, logits_processor=[keep])
    return {"text": text, "scores": torch.stack(scores)}


def replays(model, graphs, prompts=((3, 7), (3, 5), (1, 9))):
    expected = [generated(model, *prompt) for prompt in prompts]
    kernelgate.apply(model, {"cache": "graphed"})
    with served():
        for prompt, wanted in zip(prompts, expected, strict=True):
            assert_near(generated(model, *prompt), wanted)
    return [graph.replays for graph in graphs]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_each_generate_captures_once_and_replays_the_rest(graphs, kind):
    assert replays(built(kind).eval(), graphs) == [5, 7, 6]


def test_sizes_that_were_warmed_up_under_these_flags_are_captured_at_once(graphs):
    model = built().eval()
    assert replays(model, graphs, [(3, 7), (3, 7), (2, 7), (3, 7)]) == [5, 7, 6, 7]
    generated(model, 3, 7)
    assert graphs[-1].replays == 6


def test_experts_that_are_batched_are_captured_and_those_in_a_loop_arent(graphs):
    model = built("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16).eval()
    model.set_experts_implementation("eager")
    assert replays(model, graphs) == []
    kernelgate.apply(model).undo()
    model.set_experts_implementation("batched_mm")
    assert replays(model, graphs) == [5, 7, 6]


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
@pytest.mark.parametrize(("window", "expected"), [(32, [5, 7]), (4, [5, 7]), (10, [1, 2, 3, 4])])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_sliding_window_has_one_graph_until_it_is_full_and_another_after(graphs, kind, window, expected, batch):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if kind == "gemma3_text" else {}
    assert replays(built(kind, sliding_window=window, **layers).eval(), graphs, [(batch, 7)] * 2) == expected


def test_a_step_that_reads_a_windows_count_isnt_captured(graphs):
    model = built("mistral", sliding_window=4).eval()
    forward = model.model.forward
    model.model.forward = lambda position_ids, **inputs: forward(**inputs)  # it then counts for itself
    assert replays(model, graphs) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_that_depends_on_a_tensors_value_isnt_captured(graphs, mode):
    model = built(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).eval()
    with mode():
        assert replays(model, graphs) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "wait", [bool, torch.where, lambda x: x.to("meta"), lambda x: x.repeat_interleave(x.long()), lambda x: x[x > 0]]
)
def test_a_wait_is_seen_inside_another_op(mode, wait):
    with mode(), decoding._Waits() as waits:
        x = torch.ones(1).double().reshape(1)
        assert not waits.found
        wait(x)
    assert waits.found


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_steps_are_captured_in_inference_mode_too(graphs, kind, settings):
    model = built(kind, **settings).eval()
    with torch.inference_mode():
        assert replays(model, graphs) == [5, 7, 6]


def test_a_prompt_may_come_in_chunks_that_overflow_a_window(graphs):
    model, options = built("mistral", sliding_window=10).eval(), {"max_new_tokens": 8, "prefill_chunk_size": 2}
    expected = model.generate(tokens(2, 24), **options)
    kernelgate.apply(model, {"cache": "graphed"})
    assert torch.equal(model.generate(tokens(2, 24), **options), expected)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_call_with_a_configuration_is_graphed_with_no_warning_and_keeps_its_own(graphs, monkeypatch, by_name):
    model, config = built().eval(), transformers.GenerationConfig(max_new_tokens=8)
    args, kwargs = ((tokens(),), {"generation_config": config}) if by_name else ((tokens(), config), {})
    expected, before = model.generate(*args, **kwargs), config.to_dict()
    kernelgate.apply(model, {"cache": "graphed"})
    monkeypatch.setattr("transformers.generation.utils.logger", logger := mock.Mock())
    assert torch.equal(model.generate(*args, **kwargs), expected)
    assert (len(graphs), logger.mock_calls, config.to_dict()) == (1, [], before)


def test_a_models_own_generate_may_take_a_tensor_second_as_blip_2s_does(graphs):
    model, ids = built().eval(), tokens()
    usual = model.generate
    model.generate = lambda ids, mask: usual(ids, attention_mask=mask, max_new_tokens=8)
    expected = model.generate(ids, torch.ones_like(ids))
    kernelgate.apply(model, {"cache": "graphed"})
    assert torch.equal(model.generate(ids, torch.ones_like(ids)), expected)


def test_a_hook_still_sees_every_step(graphs):
    model, seen = built().eval(), []
    model.model.norm.register_forward_pre_hook(lambda *_: seen.append(None))
    assert replays(model, graphs, [(2, 5)]) == []
    assert len(seen) == 2 * 8


@pytest.fixture
def ahead(graphs, monkeypatch):
    """The CPU has no events, and needs none."""
    monkeypatch.setattr(torch, "Event", mock.Mock())
    monkeypatch.setattr(running_ahead, "_is_current", lambda *_, **__: True)
    monkeypatch.setattr(running_ahead, "_late_loop", running_ahead._late_loop.__wrapped__)
    return graphs


class Streamer(list):
    def put(self, given):
        self.append(given.tolist())

    def end(self):
        self.append("end")


def ending(model, ids, after):
    """Options under which each text ends within so many new tokens, and the longest just then."""
    text = model.generate(ids, max_new_tokens=after, no_repeat_ngram_size=1)
    options = {"max_new_tokens": 8, "no_repeat_ngram_size": 1, "eos_token_id": text[:, -1].tolist()}
    assert model.generate(ids, **options).shape == text.shape
    return options


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("after", [1, 2, 5, 7, 8])
def test_a_host_that_runs_ahead_makes_one_more_step_which_no_text_or_stream_shows(ahead, batch, after):
    model, ids, streams = built().eval(), tokens(batch, 7), (Streamer(), Streamer())
    options = ending(model, ids, after)
    expected = model.generate(ids, streamer=streams[0], **options)
    kernelgate.apply(model, {"cache": "graphed"})
    for _ in range(2):
        model.generate(ids, max_new_tokens=8)
    assert torch.equal(model.generate(ids, streamer=streams[1], **options), expected)
    assert streams[1] == streams[0]
    assert ahead[-1].replays == min(after, 7)


def test_running_ahead_keeps_the_fused_draw_and_reads_no_tensor_but_the_answer(ahead):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default or "lift_fresh" in func.__name__:
                reads.append(func)
            return func(*args, **(kwargs or {}))

    model, reads, counts = built().eval(), [], []
    kernelgate.apply(model, {"cache": "graphed"})
    with served() as calls:
        model.generate(tokens(), max_new_tokens=8, do_sample=True, top_k=5)
        assert calls["sample"] == 8
        for length in (8, 8, 12):
            reads.clear()
            with Reads():
                model.generate(tokens(), max_new_tokens=length, eos_token_id=1, min_new_tokens=0)
            counts.append(len(reads))
    assert counts[2] - counts[1] == 4


@pytest.mark.parametrize("way", ["processor", "criterion", "prefix", "hook", "own generate"])
def test_a_program_that_would_notice_the_extra_step_gets_none(ahead, way):
    model, ids, seen = built().eval(), tokens(1, 7), []
    options = ending(model, ids, 5) | {
        "processor": {"logits_processor": [lambda _, scores: seen.append(None) or scores]},
        "criterion": {"stopping_criteria": [lambda *_: seen.append(None) or torch.tensor([False])]},
        "prefix": {"prefix_allowed_tokens_fn": lambda *_: seen.append(None) or list(range(WORDS))},
    }.get(way, {})
    if way == "hook":
        model.lm_head.register_forward_hook(lambda *_: seen.append(None))
    if way == "own generate":
        own = functools.partial(type(model).generate, model)
        model.generate = lambda ids, **given: seen.append(given.get("custom_generate")) or own(ids, **given)
    expected, before = model.generate(ids, **options), seen.copy()
    kernelgate.apply(model, {"cache": "graphed"})
    assert torch.equal(model.generate(ids, **options), expected)
    assert seen == 2 * before


@pytest.mark.parametrize(
    "mode", [{"num_beams": 2}, {"use_mtp": True}, {"prompt_lookup_num_tokens": 2}, {"penalty_alpha": 0.5, "top_k": 3}]
)
def test_a_mode_that_reorders_or_crops_the_cache_keeps_its_own(mode):
    model = built().eval()
    assert decoding._leaves_the_cache_to_us(model, (tokens(),), {})
    assert not decoding._leaves_the_cache_to_us(model, (tokens(),), mode)
