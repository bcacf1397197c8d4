"""packed_merge and packed_split against a copy and PyTorch on this GPU, interleaved. Exits with 1 on a miss.

    kernelgate check && python benchmarks/packed.py

They are called through the public functions, with the flags that `check` set. Lengths are random, and on the GPU with
their totals unless a line says otherwise.
"""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from paired import GPU, pair, show

from kernelgate.flags.ops import Op
from kernelgate.kernels import packed_merge, packed_split

OPS = {"merge": packed_merge, "split": packed_split}
SIZE = 2**28  # bytes of the merged tensor
TARGET, NEVER_UNDER = 0.9, 0.98
UNSEEN_SHAPES = 10  # for each op


def draw(op: Op[..., Any], segments: int, width: int, lengths: str = "int64") -> dict[str, Any]:
    case = {"rows": SIZE // (2 * width), "width": width, "segments": segments, "lengths": lengths}
    return op.spec.inputs(GPU, dtype="bfloat16", **case)


def copy_like(given: dict[str, Any]) -> Callable[[], object]:
    first = given["a" if "a" in given else "x"]
    return first.new_empty(given["a_total"] + given["b_total"], first.shape[1]).normal_().clone


def against_a_copy(name: str, op: Op[..., Any]) -> bool:
    met = []
    shapes = [(segments, width) for segments in (8, 4096) for width in (128, 1024, 8192)] + [(512, 2049)]
    for segments, width in shapes:
        given = draw(op, segments, width)
        label, ours = f"{name}, {segments} segments × {width}, {op.chosen(**given)}", functools.partial(op, **given)
        met.append(show(f"{label}: a copy", pair(copy_like(given), ours), TARGET))
        if (segments, width) in ((8, 8192), (4096, 128)):
            show(f"{label}: torch", pair(functools.partial(op.baseline, **given), ours))
    for segments in (8, 256, 4096):
        given = draw(op, segments, 1024, "list")
        found = pair(copy_like(given), functools.partial(op, **given))
        show(f"{name}, lists of {segments} × 1024, {op.chosen(**given)}: a copy", found)
        print(f"  {found.eager_speedup:.3f}× with the host's time")
    return all(met)


def each_variant(name: str, op: Op[..., Any]) -> None:
    for segments, width in ((4096, 128), (64, 8192)):
        given = draw(op, segments, width)
        copy = copy_like(given)
        # Both ops share the Triton kernel, and narrow rows tell as much about one as about the other.
        for variant in op.variants if op is packed_merge or width > 128 else ("vectors", "bulk"):
            ours = functools.partial(op.function(variant), **given)
            show(f"{name}, {segments} segments × {width}, forced {variant}: a copy", pair(copy, ours))


def unseen_shapes(name: str, op: Op[..., Any]) -> bool:
    """A bucket's flag is set on a few cases and then applies to all its shapes. Is that borne out?"""
    rng, met = random.Random(name), []
    for _ in range(UNSEEN_SHAPES):
        width = round(2 ** rng.uniform(0, 13))
        width = -(-width // 8) * 8 if rng.random() < 0.5 else width
        rows, segments = max(1, round(2 ** rng.uniform(4, 26)) // width), round(2 ** rng.uniform(0, 15))
        dtype = rng.choice(("bfloat16", "float16", "float32"))
        given = op.spec.inputs(GPU, rows=rows, width=width, segments=segments, dtype=dtype)
        if (chosen := op.chosen(**given)) != "baseline":
            found = pair(functools.partial(op.baseline, **given), functools.partial(op, **given))
            met.append(show(f"{name}, {dtype} {rows}×{width} in {segments}, {chosen}: torch", found, NEVER_UNDER))
    return all(met)


def main() -> int:
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {SIZE >> 20} MiB of bf16; medians, 99% intervals"
    )
    met = [against_a_copy(name, op) for name, op in OPS.items()]
    for name, op in OPS.items():
        each_variant(name, op)
    met += [unseen_shapes(name, op) for name, op in OPS.items()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
