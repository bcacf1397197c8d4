"""`apply` changes only what a model's calls run, and only until `undo`."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from tiny_models import HandWritten, assert_near, assert_same, built, served, step, tokens

import kernelgate
from kernelgate import models


def attributes(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}


def test_classes_globals_parameters_and_random_numbers_are_left_alone():
    model = built()
    owners = [*{type(module) for module in model.modules()}, inspect.getmodule(type(model))]
    before = [dict(vars(owner)) for owner in owners], [*model.state_dict(keep_vars=True).items()]
    signature, seed = inspect.signature(model.forward), torch.get_rng_state()
    kernelgate.apply(model)
    assert ([dict(vars(owner)) for owner in owners], [*model.state_dict(keep_vars=True).items()]) == before
    assert inspect.signature(model.forward) == signature
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("choices", [None, {"cache": "graphed", "attention": "cudnn"}])
def test_undo_leaves_nothing(choices):
    model = built()
    before = attributes(model)
    applied = kernelgate.apply(model, choices)
    with kernelgate.override({"all": False}):  # which undoes the choices, from under other patches
        model(tokens())
        assert b"kernelgate" not in pickle.dumps(model)
    model(tokens())
    assert kernelgate.apply(model) is applied
    applied.undo()
    applied.undo()
    assert attributes(model) == before
    with served() as calls:
        step(model)
    assert not calls


def test_applying_it_to_a_part_and_then_to_the_whole_serves_each_call_once():
    model = HandWritten()
    kernelgate.apply(model.blocks[0])
    assert not kernelgate.apply(model).skipped
    with served() as calls:
        step(model)
    assert calls["rms_norm"] == 5


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_plain_model_with_its_own_weights(copied):
    model = built()
    before, expected = attributes(model), step(model)
    kernelgate.apply(model)
    assert b"kernelgate" not in pickle.dumps(model)
    twin = copied(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert attributes(twin) == before
    assert_same(step(twin), expected)


def test_save_pretrained_writes_the_same_files(tmp_path):
    model = built()
    model.save_pretrained(tmp_path / "before")
    kernelgate.apply(model)
    model.save_pretrained(tmp_path / "after")
    before, after = ({file.name: file.read_bytes() for file in (tmp_path / at).iterdir()} for at in ("before", "after"))
    assert before == after


def test_every_hook_sees_what_it_saw():
    def seen(model):
        found = {}
        for name, module in model.named_modules():
            module.register_forward_hook(lambda _, given, out, name=name: found.update({name: out}))
        step(model)
        return {name: out.detach() for name, out in found.items() if isinstance(out, torch.Tensor)}

    model = built()
    kernelgate.apply(model)
    with served() as calls:
        assert_near(seen(model), seen(built()))
    assert calls["rms_norm"]


def test_the_kill_switch_and_a_models_own_flag_turn_it_off():
    model = HandWritten()
    expected = step(model)
    kernelgate.apply(model)
    with served() as calls:
        for name in ("all", models.identity(model).flag):
            with kernelgate.override({name: False}):
                assert_same(step(model), expected)
        assert not calls
        step(model)
    assert calls


def test_a_models_flag_follows_its_layers_and_not_its_weights_or_wrappers():
    model = built()
    flag = models.identity(model).flag
    assert flag.startswith("model.LlamaForCausalLM-")
    assert models.identity(torch.compile(transformers.AutoModelForCausalLM.from_config(model.config))).flag == flag
    assert len({flag, models.identity(built(intermediate_size=64)).flag, models.identity(model.half()).flag}) == 3


def test_a_model_on_the_meta_device_is_served_once_it_has_weights():
    plain = built()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(plain.config)
        applied = kernelgate.apply(model)
    assert applied.swapped == kernelgate.apply(built()).swapped
    model.load_state_dict(plain.state_dict(), assign=True)
    model.model.rotary_emb = plain.model.rotary_emb
    with served() as calls:
        assert_near(step(model), step(plain))
    assert len(calls) == 5


def test_it_works_inside_the_programs_modes():
    model = HandWritten()
    with torch.inference_mode(), torch.autocast("cpu"):
        applied = kernelgate.apply(model)
    assert applied.swapped == kernelgate.apply(HandWritten()).swapped
    with served(), torch.inference_mode():
        assert_near(dict(model(tokens(), tokens())), HandWritten()(tokens(), tokens()))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not a str"):
        kernelgate.apply("llama")
    with pytest.raises(ValueError, match="attention=flash is no choice; there are attention: sdpa, cudnn"):
        kernelgate.apply(HandWritten(), {"attention": "flash"})


@pytest.mark.slow
def test_it_is_silent_and_needs_no_transformers(project):
    program = (
        "import sys, torch, kernelgate; print(kernelgate.apply(torch.nn.RMSNorm(8)), 'transformers' in sys.modules)"
    )
    ran = project.python(program)
    assert (ran.stdout, ran.stderr) == ("<kernelgate: 1 layers swapped, 0 skipped> False\n", "")


@pytest.mark.parametrize(("count", "size"), [(999, "999"), (1000, "1k"), (999_885_952, "1B"), (1_235_814_400, "1.24B")])
def test_a_models_label_rounds_its_size(count, size):
    assert models.identity(torch.nn.Linear(count, 1, bias=False, device="meta")).label == f"Linear, {size} parameters"
