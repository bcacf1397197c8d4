"""A user's program for `models.py`: steps of a transformers model with random weights. It knows nothing of kernelgate.

    python benchmarks/model_steps.py MODEL train|generate [OPTION ...]

With `--steps 0` it makes as many steps as each line of its input asks for. It answers each batch with a line of JSON.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
MODELS = {
    "llama-1b": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), {"tie_word_embeddings": True}),
    "llama-8b": ("llama", (128256, 4096, 14336, 32, 32, 8, 128), {}),
    "qwen3": ("qwen3", (151936, 2048, 6144, 28, 16, 8, 128), {"tie_word_embeddings": True}),
    "gemma": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
    "experts": ("qwen3_moe", (151936, 2048, 6144, 8, 32, 4, 128), {"num_experts": 64, "moe_intermediate_size": 768}),
}
TINY = (512, 64, 128, 2, 4, 2, 16)
LENGTHS = (1.0, 0.6, 0.85, 0.7)  # of a padded batch's longest prompt, one step after another
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build(name: str, peer: str | None, *, tiny: bool) -> Any:
    kind, sizes, more = MODELS[name]
    settings = dict(zip(_NAMES.split(), TINY if tiny else sizes, strict=True)) | more
    settings |= {"num_experts": 8, "moe_intermediate_size": 32} if tiny and "num_experts" in more else {}
    config = transformers.AutoConfig.for_model(kind, **settings, eos_token_id=None, pad_token_id=0)
    maker: Any = transformers.AutoModelForCausalLM
    if peer == "liger":
        from liger_kernel.transformers import AutoLigerKernelForCausalLM

        maker = AutoLigerKernelForCausalLM
    torch.manual_seed(0)
    with DEVICE:
        return maker.from_config(config, dtype=torch.float32 if tiny else torch.bfloat16)


def training(model: Any, options: argparse.Namespace) -> Callable[[int], object]:
    words, length = model.config.vocab_size, 128 if options.tiny else 2048
    call = torch.compile(model.train()) if options.peer == "compiled" else model.train()

    def step(number: int) -> float:
        ids = torch.randint(1, words, (options.batch, length), device=DEVICE)
        loss = call(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        model.zero_grad()
        return float(loss.detach())

    return step


def generating(model: Any, options: argparse.Namespace) -> Callable[[int], object]:
    longest, new = (32, 4) if options.tiny else (512, options.new_tokens)
    settings = {"max_new_tokens": new, "do_sample": True, "top_k": 50, "top_p": 0.9}
    settings |= {"cache_implementation": "static"} if options.peer == "compiled" else {}  # which transformers compiles
    model.eval()

    def step(number: int) -> int:
        length = longest if options.batch == 1 else int(longest * LENGTHS[number % len(LENGTHS)])
        ids = torch.randint(1, model.config.vocab_size, (options.batch, length), device=DEVICE)
        padding = torch.arange(options.batch, device=DEVICE) * length // (2 * options.batch)
        mask = (torch.arange(length, device=DEVICE) >= padding[:, None]).long()
        return int(model.generate(input_ids=ids * mask, attention_mask=mask, **settings).sum())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("kind", choices=("train", "generate"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--peer", choices=("liger", "compiled"))
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    model = build(options.model, options.peer, tiny=options.tiny)
    step = (training if options.kind == "train" else generating)(model, options)
    for count in [options.steps] if options.steps else map(int, sys.stdin):
        seconds, results, peak = [], [], None
        for number in range(count):
            if DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            torch.manual_seed(number)
            began = time.perf_counter()
            results.append(step(number))  # reading a number waits for the GPU
            seconds.append(time.perf_counter() - began)
        if DEVICE.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()  # for the next side's turn
        print(json.dumps({"seconds": seconds, "results": results, "bytes": peak}), flush=True)


if __name__ == "__main__":
    main()
