"""`tune` and `run` on a small Llama, with the bundled kernels and CUDA graphs."""

import itertools
import json
import shutil
import sys

import pytest
import torch
from helpers import Project

MODEL = """
    import torch, transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=4, eos_token_id=None, pad_token_id=0, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
"""
TRAIN = """
    import contextlib, sys, torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from llama import model

    steps, *back_end = sys.argv[1:]
    optimiser, losses = torch.optim.AdamW(model.parameters(), 3e-4), []
    for _ in range(int(steps)):
        ids = (torch.randint(500, (4, 1), device="cuda") + torch.arange(2048, device="cuda")) % 500
        ids += 500 * torch.randint(2, ids.shape, device="cuda")  # so that the loss stays above zero
        with sdpa_kernel(getattr(SDPBackend, back_end[0])) if back_end else contextlib.nullcontext():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    print(losses)
"""
GENERATE = """
    import torch
    from llama import model

    for _ in range(4):
        ids = torch.randint(1, 32000, (1, 64), device="cuda")
        print(model.eval().generate(ids, max_new_tokens=32, do_sample=True, top_k=50, top_p=0.9).shape[1])
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, checked):
    pytest.importorskip("transformers")
    project = Project(tmp_path_factory.mktemp("tune"))
    shutil.copytree(checked[0].home, project.home)
    for name, text in {"llama.py": MODEL, "train.py": TRAIN, "generate.py": GENERATE}.items():
        project.write(name, text)
    return project


def tuned(user, *arguments):
    [found] = user.json("tune", "--offline", "--", sys.executable, *arguments)["tunings"]
    assert found["outcome"] == "faster", found
    assert found["low"] > 1 and found["drift"] <= found["drift_limit"]
    return found


def test_training_gets_faster(user, room):
    assert tuned(user, "train.py", "5")["step"] == "training"


def test_200_steps_follow_eagers_loss_as_closely_as_two_back_ends_follow_each_other(user, room):
    program = sys.executable, "train.py", "200"
    commands = [(sys.executable, "-m", "kernelgate", "run", "--", *program), program]
    commands += [(*program, name) for name in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "MATH")]
    runs = [user.start(*command) for command in commands]
    said = [run.communicate() for run in runs]
    assert [run.returncode for run in runs] == [0] * len(runs) and "nothing was gained" not in said[0][1], said
    ours, eager, *back_ends = (torch.tensor(json.loads(stdout)) for stdout, _ in said)
    distance = float((ours - eager).abs().mean())
    apart = [float((one - other).abs().mean()) for one, other in itertools.combinations(back_ends, 2)]
    print(f"loss from {eager[0]:.2f} to {eager[-1]:.2f}; mean distance {distance:.2g}; between back ends {apart}")
    assert eager[-1] < eager[0] / 2 and 0 < distance <= max(apart)


def test_generating_gets_faster_with_a_static_cache(user, room):
    assert "cache" in tuned(user, "generate.py")["choices"]
    ran = user.run("run", "--", sys.executable, "generate.py")
    assert ran.stdout.split() == ["96"] * 4 and "nothing was gained" not in ran.stderr
