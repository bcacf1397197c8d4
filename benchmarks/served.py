"""The share of distinct calls that get a variant in a CUDA graph, in three models that gave the ops no cases.

    kernelgate check && python benchmarks/served.py [--out FILE]

Each model has its public sizes but two layers. It makes a training step, and samples from a static cache at two batch
sizes. The calls are those that `kernelgate.apply` offers to its ops, and the router's softmax and top-k.
Exits with 1 if the target is missed.
"""

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from callers import GRAPH, choice
from in_turn import GPU
from torch.utils._pytree import tree_map_only

import kernelgate
from kernelgate import kernels
from kernelgate.flags import lookup
from kernelgate.flags.ops import Op

TARGET = 0.85
_NAMES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
MODELS = {
    "Phi-3 mini": ("phi3", (32064, 3072, 8192, 32, 32), {}),
    "SmolLM3 3B": ("smollm3", (128256, 2048, 11008, 16, 4), {}),
    "OLMoE 1B-7B": ("olmoe", (50304, 2048, 1024, 16, 16), {"num_experts": 64, "num_experts_per_tok": 8}),
}

calls: dict[tuple[str, str], str] = {}


def note(op: Op, *args: Any, **kwargs: Any) -> None:
    """Stands in for `op.serving`, so the model runs its own code."""
    shown = tree_map_only(torch.Tensor, lambda x: (x.dtype, *x.shape, x.requires_grad), (args, kwargs))
    if (key := (op.__name__, str(shown))) not in calls:
        calls[key] = choice(op, GRAPH, *args, **kwargs)


class Routing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.__name__ == "softmax":
            note(kernels.softmax, args[0].to(result.dtype))
        elif function.__name__ == "topk":
            note(kernels.topk, args[0], result[0].shape[-1])
        return result


def run(kind: str, sizes: tuple[int, ...], more: dict[str, int]) -> None:
    settings = dict(zip(_NAMES, sizes, strict=True)) | more
    config = transformers.AutoConfig.for_model(kind, **settings, num_hidden_layers=2, eos_token_id=None, pad_token_id=0)
    with GPU:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    kernelgate.apply(model, {})
    for router in (module for name, module in model.named_modules() if name.endswith("mlp.gate")):
        router.forward = functools.partial(routed, router.forward)
    ids = torch.randint(1, config.vocab_size, (8, 1024), device=GPU)
    model(input_ids=ids[:4], labels=ids[:4], use_cache=False).loss.backward()
    for prompts in (ids[:1, :512], ids[:, :200]):
        sampling = {"do_sample": True, "top_k": 50, "top_p": 0.9, "max_new_tokens": 3}
        model.eval().generate(prompts, cache_implementation="static", disable_compile=True, **sampling)


def routed(forward: Any, *args: Any) -> Any:
    with Routing():
        return forward(*args)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/served.json")
    options = parser.parse_args()
    for op in lookup.registry.values():
        op.serving = functools.partial(note, op)
    for model in MODELS.values():
        run(*model)
    rows = [{"op": op, "call": call, "variant": variant} for (op, call), variant in calls.items()]
    left = [row for row in rows if row["variant"] == "baseline"]
    for row in left:
        print(f"baseline: {row['op']}{row['call']}")
    share = 1 - len(left) / len(rows)
    print(f"{len(rows) - len(left)} of {len(rows)} calls get a variant: {share:.0%}, of a target of {TARGET:.0%}")
    data = {"gpu": torch.cuda.get_device_name(), "models": list(MODELS), "share": share, "calls": rows}
    options.out.write_text(json.dumps(data, indent=1) + "\n")
    return share < TARGET


if __name__ == "__main__":
    sys.exit(main())
