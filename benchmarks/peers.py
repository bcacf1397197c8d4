"""Forward passes against quack's and FlashInfer's, in CUDA graphs, in bf16. The variants are forced on.

    python benchmarks/peers.py [--out FILE] [CONTEST ...]

A peer that can't be imported or run is noted with the reason. `sample.py` has FlashInfer's sampling.
"""

import argparse
import functools
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from callers import GRAPH, race, random
from in_turn import GPU, sets_for

import kernelgate
from kernelgate import kernels

FORCED = dict.fromkeys(("rms_norm", "rope", "swiglu", "geglu"), "fused") | {"softmax": "block"}
Pair = tuple[Callable[[], Any], Callable[[], Any]]  # theirs and ours, on the same operands


def rms_norm(peer: Any, tokens: int) -> Pair:
    x, weight = random(tokens, 4096), random(4096)
    return functools.partial(peer.rmsnorm, x, weight), functools.partial(kernels.rms_norm, x, weight)


def softmax(peer: Any, tokens: int) -> Pair:
    x = random(tokens, 4096)
    return functools.partial(peer.softmax, x), functools.partial(kernels.softmax, x)


def swiglu(peer: Any, tokens: int) -> Pair:
    x = random(tokens, 2 * 14336)
    return functools.partial(peer.silu_and_mul, x), functools.partial(kernels.swiglu, x)


def geglu(peer: Any, tokens: int) -> Pair:
    x = random(tokens, 2 * 14336)
    return functools.partial(peer.gelu_tanh_and_mul, x), functools.partial(kernels.geglu, x, approximate="tanh")


def rope(peer: Any, tokens: int) -> Pair:
    q, k, angles = random(1, tokens, 32, 128), random(1, tokens, 8, 128), random(tokens, 64, dtype=torch.float32)
    cache, positions = torch.cat([angles.cos(), angles.sin()], 1), torch.arange(tokens, device=GPU)
    cos, sin = (half.repeat(1, 1, 2).bfloat16() for half in cache.chunk(2, 1))
    flat = q.view(tokens, -1), k.view(tokens, -1)
    theirs = functools.partial(peer.rope.apply_rope_with_cos_sin_cache, positions, *flat, 128, cache)
    return lambda: theirs()[0], lambda: kernels.rope(q, k, cos, sin, 2)[0]


CONTESTS = {
    f"{peer}.{make.__name__}": (peer, make)
    for peer, makers in {"quack": (rms_norm, softmax), "flashinfer": (rms_norm, swiglu, geglu, rope)}.items()
    for make in makers
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contests", nargs="*", metavar="CONTEST", help=", ".join(CONTESTS))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/peers.json")
    options = parser.parse_args()
    if unknown := set(options.contests) - set(CONTESTS):
        parser.error(f"no contest is named {unknown.pop()}")
    data: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": [], "not_run": {}}
    for name in options.contests or CONTESTS:
        peer, make = CONTESTS[name]
        try:
            make(module := importlib.import_module(peer), 8)[0]()
        except Exception as error:
            data["not_run"][name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            print(f"{name} can't run here: {data['not_run'][name]}")
        for tokens in () if name in data["not_run"] else (8192, 1):
            theirs, ours = zip(*(make(module, tokens) for _ in range(sets_for(tokens * 4096 * 4))), strict=True)
            with kernelgate.override(FORCED):
                torch.testing.assert_close(ours[0]().flatten(), theirs[0]().flatten(), rtol=0.05, atol=0.05)
                row = race(make.__name__, GRAPH, FORCED[make.__name__], {peer: list(theirs)}, list(ours), None)
            data["rows"].append(row | {"peer": f"{peer} {module.__version__}", "tokens": tokens})
            print(f"{name:22}{tokens:5} tokens{row['microseconds']:9.1f} µs{row['speedup']:7.2f}×")
        options.out.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
