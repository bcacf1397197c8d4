"""Repeating a model's real call, and what a search keeps, in this process."""

import contextlib
import itertools
import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny_models
import torch

from kernelgate.kernels import attention
from kernelgate.models import choices
from kernelgate.trials import blocks
from kernelgate.worker.programs import first_calls, profiling, search
from kernelgate.worker.programs.outputs import Incomparable, Reference
from kernelgate.worker.programs.replay import Replay, with_static_cache
from kernelgate.worker.programs.steps import Steps

GENERATE = {"max_new_tokens": 3, "do_sample": True, "top_k": 5}


def replay_of(model, *, generates=False):
    ids = tiny_models.tokens()
    call, more = (model.generate, GENERATE) if generates else (model, {"labels": ids})
    return Replay(model, call, ((ids,), more), generates=generates, backward=not generates)


@pytest.fixture
def searched(monkeypatch):
    """The model's own attention waits, unless `attention=sdpa` is in force. That option then runs `effect`."""
    monkeypatch.setattr(blocks, "FEWEST_BLOCKS", 3)

    def run(effect, held=None, **plan):
        model, is_on = tiny_models.built(attn_implementation="eager", num_hidden_layers=1), []
        model.lm_head.register_forward_hook(lambda _, __, out: effect(out) if is_on else time.sleep(0.02))

        @contextlib.contextmanager
        def setter(model, option):
            is_on.append(True)
            yield
            is_on.pop()

        with replay_of(model) as replay:
            found = {}
            one = search.Search(replay, {"search": held or {}, "margin": 1.02, "barred": []} | plan, found, lambda: 0)
            monkeypatch.setitem(choices._SETTERS, "attention", setter)
            one.run()
        return found

    return run


@pytest.mark.slow
def test_an_option_that_is_faster_and_keeps_the_outputs_is_kept(searched):
    found = searched(lambda logits: logits)
    assert found["choices"] == {"attention": "sdpa"} and found["blocks"] and found["drift"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (lambda logits: logits * 1.0001, "it changes the outputs by 0.0001, and the limit is"),
        (lambda logits: logits / 0, "it changes the outputs by inf"),
        (lambda logits: logits[9], "it fails: IndexError"),
        (lambda logits: time.sleep(0.08), "slower"),
    ],
)
def test_an_option_that_does_harm_is_dropped_even_if_the_flag_has_it(searched, effect, reason):
    found = searched(effect, {"attention": "sdpa"})
    [trial] = found["tried"]
    assert trial["reason"].startswith(reason) and trial["harmful"]
    assert found["choices"] == {} and "blocks" not in found


@pytest.mark.slow
@pytest.mark.parametrize("source", ["tried", "barred"])
def test_what_is_known_of_an_option_is_not_tried_again(searched, source):
    known = {"choice": "attention", "option": "sdpa", "kept": False, "reason": "known"}
    found = searched(lambda logits: pytest.fail("it was tried"), **{source: [known]})
    assert found["tried"] == [known] and found["choices"] == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "speedup", "options"),
    [(True, 3.0, ["graphed"]), (True, 1.1, ["graphed", "static"]), (False, None, ["graphed", "static"])],
)
def test_compiling_the_steps_is_tried_only_if_a_graph_gains_little(monkeypatch, kept, speedup, options):
    monkeypatch.setattr(search.models, "offered", lambda model: {"cache": ["graphed", "static"]})
    monkeypatch.setattr(search, "prove", lambda *_: [])
    graphed = {"choice": "cache", "option": "graphed", "kept": kept, "speedup": speedup}
    plan = {"search": {}, "margin": 1.02, "barred": [graphed, {"choice": "cache", "option": "static", "kept": False}]}
    with replay_of(tiny_models.built(num_hidden_layers=1).eval(), generates=True) as replay:
        search.Search(replay, plan, found := {}, lambda: None).run()
    assert [trial["option"] for trial in found["tried"]] == options


@pytest.mark.parametrize("generates", [False, True])
def test_torchs_other_attention_keeps_the_outputs_in_spite_of_dropout_and_sampling(generates):
    model = tiny_models.built(attn_implementation="eager", attention_dropout=0.5).train(not generates)
    with replay_of(model, generates=generates) as replay:
        modes = []
        model.model.layers[0].register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
        reference = Reference(replay)
        assert set(modes) == {not generates}  # or it wouldn't be checkpointed
        replay.use({"attention": "sdpa"})
        assert 0 < (drift := reference.drift()).error <= drift.limit < 1e-5
        model.model.norm.weight.data *= 1.001
        assert (drift := reference.drift()).error > drift.limit


def test_a_replay_leaves_buffers_gradients_arguments_and_random_numbers_alone():
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    model[1].weight.grad, x = (gradient := torch.ones(4)), torch.randn(8, 4)

    def state():
        return [one.clone() for one in (x, torch.get_rng_state(), *model.state_dict().values())]

    before = state()
    with Replay(model, model, ((x,), {}), generates=False, backward=True) as replay:
        replay.seconds()
    tiny_models.assert_same(state(), before)
    assert model[1].weight.grad is gradient and model[1].bias.grad is None


def test_outputs_that_change_by_themselves_prove_nothing():
    model, calls = torch.nn.Linear(4, 4), iter(range(100))
    replay = Replay(model, lambda x: model(x) + next(calls), ((torch.ones(2, 4),), {}), generates=False, backward=False)
    with replay, pytest.raises(Incomparable):
        Reference(replay)


def test_a_model_is_described_as_the_program_has_it(tmp_path):
    (plan := tmp_path / "plan.json").write_text('{"seconds": 20}')
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2)))
    Steps(str(plan), 0).found(model, model, first_calls.CALL)
    [found] = json.loads(next(tmp_path.glob("*.found")).read_text())["models"].values()
    assert found["features"] == ["compile.inductor"] and found["digest"]


def test_the_calls_of_a_static_cache_are_made_for_the_record_and_nothing_else_changes():
    model, key_masks = tiny_models.built().eval(), []
    given = {"attention_mask": (torch.arange(12) >= torch.tensor([[0], [3]])).long(), "max_new_tokens": 3}
    given |= {"do_sample": True, "logits_processor": [lambda *_: pytest.fail("the program's own code ran")]}
    seed = torch.get_rng_state()
    with (
        tiny_models.served(),
        mock.patch.object(attention, "serving", lambda *_, key_mask=None, **__: key_masks.append(key_mask)),
    ):
        with_static_cache(model, lambda ids, **more: model.generate(ids, **more), ((tiny_models.tokens(),), given))
    assert {tuple(mask.shape) for mask in key_masks} == {(2, 14)}  # a cache that grew would have had 13 too
    assert torch.equal(torch.get_rng_state(), seed) and "generate" not in vars(model)


@pytest.mark.parametrize(("after", "count"), [([2.0], 8), ([1.0], 3), ([9.0, 9.0, *[1.0] * 99], 25)])
def test_a_large_gain_that_one_block_contradicts_is_timed_for_longer(monkeypatch, after, count):
    class Scripted:
        now, side, times = 0.0, None, itertools.cycle(after)

        def use(self, choices):
            self.side = choices

        def seconds(self):
            self.now += 0.5
            return 2.0 if self.side is None else next(self.times)

    scripted = Scripted()
    monkeypatch.setattr(search, "time", SimpleNamespace(perf_counter=lambda: scripted.now))
    assert len(search.prove(scripted, {})) == count


def test_the_limit_is_measured_even_if_no_fused_back_end_takes_all_of_a_models_calls():
    """On a GPU that is so for Gemma, whose layers have either a mask or grouped heads."""

    def limit(has_odd_call):
        model = tiny_models.built(num_hidden_layers=12).bfloat16()
        if has_odd_call:
            q, attend = torch.ones(1, 1, 2, 8), torch.nn.functional.scaled_dot_product_attention
            model.lm_head.register_forward_hook(lambda _, __, out: out * attend(q, q, q[..., :1]).mean().item())
        with replay_of(model) as replay:
            return max(Reference(replay)._limits)

    assert limit(True) == limit(False) > 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wins_alone", "expected"), [(True, ["graphed off", "graphed"]), (False, ["graphed off", "", "graphed"])]
)
def test_a_graph_is_tried_before_the_layers_and_if_it_loses_after_them_too(monkeypatch, wins_alone, expected):
    def judge(_, trial, candidate, must_win):
        tried.append(" ".join(sorted(candidate.values())))
        trial.update(kept=wins_alone or "layers" not in candidate, speedup=1.0)

    tried = []
    monkeypatch.setattr(search.models, "offered", lambda model: {"cache": ["graphed"]})
    monkeypatch.setattr(search.Search, "_judge", judge)
    monkeypatch.setattr(search, "prove", lambda *_: [])
    with tiny_models.served(), replay_of(tiny_models.built(num_hidden_layers=1).eval(), generates=True) as replay:
        search.Search(replay, {"search": {}, "margin": 1.02, "barred": []}, found := {}, lambda: None).run()
    assert tried == expected and found["choices"] == {"cache": "graphed"}


def test_peak_memory_covers_the_tokens_that_a_profile_leaves_out():
    def peak(tokens):
        with Replay(model, model.generate, ((ids,), {"max_new_tokens": tokens}), generates=True, backward=False) as one:
            return profiling.peak_bytes(one)

    model, ids = tiny_models.built().eval(), tiny_models.tokens(2, 2)
    assert peak(40) > peak(20)
