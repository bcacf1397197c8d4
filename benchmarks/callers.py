"""What callers get from the public functions, against torch: in a CUDA graph, eagerly, and in time on the host.

    kernelgate check && python benchmarks/callers.py [--forced] [--out FILE] [GROUP ...]

The two sides take turns, on operands from a set larger than L2 where a call is large enough to notice. With `--forced`
the variants are forced on, and no check is needed. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from in_turn import GPU, Work, captured, copies, device_microseconds, host_microseconds, sets_for
from torch.nn import functional

import kernelgate
from kernelgate import kernels
from kernelgate.flags.ops import Op

Row = dict[str, Any]
GRAPH, EAGER, HOST = "in a graph", "eager", "host"

# Llama 3 8B's and Qwen3 1.7B's, as output and input features.
LLAMA = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
QWEN = (4096, 2048), (2048, 2048), (12288, 2048), (2048, 6144)
FP4_TARGETS = {GRAPH: {1: 2.8, 16: 2.3, 64: 1.3}, EAGER: {1: 1.8, 16: 1.8}}
NEVER_UNDER = 0.85
BASELINE_MICROSECONDS, VARIANT_MICROSECONDS = 1.5, 9


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=GPU, dtype=dtype)


def choice(op: Op, caller: str, *args: Any, **kwargs: Any) -> str:
    found = []
    work = [lambda: found.append(op.chosen(*args, **kwargs)) or torch.zeros(1, device=GPU)]
    captured(work) if caller == GRAPH else work[0]()
    return found[-1]


def race(what: str, caller: str, variant: str, theirs: dict[str, Work], ours: Work, target: float | None) -> Row:
    """Against the quickest of `theirs`."""
    sides = theirs | {"ours": ours}
    if caller == GRAPH:
        times = device_microseconds({name: captured(work) for name, work in sides.items()}, len(ours))
    else:
        times = host_microseconds({name: work * -(-30 // len(work)) for name, work in sides.items()}, wait=True)
    own = times.pop("ours")
    speedup = min(times.values()) / own
    row = {"what": what, "caller": caller, "variant": variant, "microseconds": own, "speedup": speedup}
    return row | {"target": target, "met": target is None or speedup >= target}


def host(force: Callable[..., Any]) -> Iterator[Row]:
    """On calls so small that the GPU keeps up with the host."""
    scores, x, weight, table = random(32, 64, dtype=torch.float32), random(1, 4096), random(4096), random(1, 1, 128)
    q, k, cache = random(1, 32, 1, 128), random(1, 8, 1, 128), random(1, 8, 256, 128)
    matrices = random(8, 512), random(512, 512).T
    packed = kernels.quantize(random(512, 512), "mxfp4")
    attend = functools.partial(functional.scaled_dot_product_attention, enable_gqa=True)
    for op, theirs, args in (
        (kernels.softmax, torch.softmax, (scores, -1)),
        (kernels.topk, torch.topk, (scores, 8)),
        (kernels.matmul, torch.mm, matrices),
        (kernels.attention, attend, (q, cache, cache)),
    ):
        with kernelgate.override({op.name: "baseline"}):
            times = host_microseconds({side: [functools.partial(side, *args)] * 200 for side in (op, theirs)}, 21)
        over = times[op] - times[theirs]
        row = {"what": op.__name__, "caller": HOST, "variant": "baseline", "microseconds": times[op], "over": over}
        yield row | {"speedup": times[theirs] / times[op], "met": over <= BASELINE_MICROSECONDS}
    for op, variant, args in (
        (kernels.softmax, "warp", (scores,)),
        (kernels.topk, "warp", (scores, 8)),
        (kernels.rms_norm, "fused", (x, weight)),
        (kernels.rope, "fused", (q, k, table, table)),
        (kernels.swiglu, "fused", (x, x)),
        (kernels.sample, "block", (scores, scores[:, 0].sigmoid())),
        (kernels.matmul, "wgmma", matrices),
        (kernels.quantized_linear, "streaming", (matrices[0], packed)),
        (kernels.reduce_sum, "plain", (random(64, 512), -1)),
        (kernels.transpose, "swizzled", (random(256, 256),)),
        (kernels.copy, "vector", (x,)),
        (kernels.quantize, "one_pass", (x,)),
        (kernels.dequantize, "one_pass", (packed,)),
    ):
        with kernelgate.override({op.name: variant}):
            time = host_microseconds({"ours": [functools.partial(op, *args)] * 200}, 21)["ours"]
        row = {"what": op.__name__, "caller": HOST, "variant": variant, "microseconds": time}
        yield row | {"met": time <= VARIANT_MICROSECONDS}


def fp4(force: Callable[..., Any]) -> Iterator[Row]:
    """Against a bf16 layer."""
    plain = [torch.nn.Linear(4096, 14336, bias=False, device=GPU, dtype=torch.bfloat16) for _ in range(8)]
    for format, kind, counts in (
        ("mxfp4", kernels.FP4Linear, (1, 16, 32, 64, 128, 256, 512, 1024, 4096)),
        ("nvfp4", kernels.FP4Linear, (1, 64)),
        ("mxfp6_e2m3", kernels.FP6Linear, (1, 64, 256)),
    ):
        layers = [kind.from_linear(one, format) for one in plain]
        for rows in counts:
            x = random(rows, 4096)
            theirs, ours = ([functools.partial(layer, x) for layer in side] for side in (plain, layers))
            with force(quantized_linear="streaming" if rows <= 16 else "wgmma", dequantize="one_pass"):
                for caller in (GRAPH, EAGER)[: 2 if rows <= 256 else 1]:
                    target = FP4_TARGETS[caller].get(rows, NEVER_UNDER) if format == "mxfp4" else None
                    variant = choice(kernels.quantized_linear, caller, x, layers[0].quantized_weight())
                    yield race(f"{format}, {rows} rows", caller, variant, {"bf16": theirs}, ours, target)


def matmul(force: Callable[..., Any]) -> Iterator[Row]:
    """Against cuBLAS."""
    speedups = []
    for shape in (*LLAMA, *QWEN):
        weights = [random(*shape).T for _ in range(sets_for(2 * shape[0] * shape[1]))]
        for x in (random(rows, shape[1]) for rows in (1, 8, 32)):
            theirs, ours = ([functools.partial(f, x, w) for w in weights] for f in (torch.mm, kernels.matmul))
            with force(matmul="wgmma"):
                for caller, target in ((GRAPH, 0.99), (EAGER, NEVER_UNDER)):
                    what = f"{shape[0]}×{shape[1]}, {len(x)} rows"
                    variant = choice(kernels.matmul, caller, x, weights[0])
                    yield (row := race(what, caller, variant, {"cuBLAS": theirs}, ours, target))
                    speedups += [row["speedup"]] * (caller == GRAPH and shape in LLAMA)
    mean = statistics.geometric_mean(speedups)
    yield {"what": "Llama 8B, geometric mean", "caller": GRAPH, "speedup": mean, "target": 1.07, "met": mean >= 1.07}


def router(force: Callable[..., Any]) -> Iterator[Row]:
    for tokens, experts in ((32, 8), (32, 256), (1024, 64), (4096, 128), (16384, 60), (16384, 256)):
        scores = [random(tokens, experts, dtype=torch.float32) for _ in range(sets_for(8 * tokens * experts))]
        for op, function, number in (
            (kernels.softmax, torch.softmax, -1),
            (kernels.topk, torch.topk, experts // 32 + 1),
        ):
            theirs, ours = ([functools.partial(f, x, number) for x in scores] for f in (function, op))
            with force(softmax="warp", topk="warp"):
                for caller in (GRAPH, EAGER):
                    what, variant = f"{op.__name__} {tokens}×{experts}", choice(op, caller, scores[0], number)
                    yield race(what, caller, variant, {"torch": theirs}, ours, NEVER_UNDER)


def decoding(force: Callable[..., Any]) -> Iterator[Row]:
    """Against a copy that moves as many bytes as the keys and values that are seen."""
    for batch, keys, target in ((32, 4096, 0.85), (1, 32768, None)):
        case = {"batch": batch, "queries": 1, "heads": "32/8x128", "keys": keys, "static": "lengths+key_mask"}
        calls = [kernels.attention.spec.inputs(GPU, **case) for _ in range(4)]
        seen = sum(int((c["key_mask"] & (torch.arange(keys, device=GPU) < c["lengths"][:, None])).sum()) for c in calls)
        ours = [functools.partial(kernels.attention, **call) for call in calls]
        with force(attention="split_keys"):
            variant, copy = choice(kernels.attention, GRAPH, **calls[0]), copies(seen / 4 * 2 * 8 * 128 * 2, 4)
            yield race(f"{batch} × {keys} keys", GRAPH, variant, copy, ours, target)


def packed(force: Callable[..., Any]) -> Iterator[Row]:
    """Against a copy."""
    for rows, width, segments in ((131072, 1024, 512), (32768, 1024, 300)):
        case = {"rows": rows, "width": width, "segments": segments, "dtype": "bfloat16"}
        calls = [kernels.packed_merge.spec.inputs(GPU, **case) for _ in range(4)]
        ours = [functools.partial(kernels.packed_merge, **call) for call in calls]
        with force(packed_merge="vectors"):
            variant, copy = choice(kernels.packed_merge, GRAPH, **calls[0]), copies(4 * rows * width, 4)
            yield race(f"{segments} segments, {rows * width >> 19} MiB", GRAPH, variant, copy, ours, 0.9)


GROUPS = {group.__name__: group for group in (host, fp4, matmul, router, decoding, packed)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--forced", action="store_true")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/callers.json")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group is named {unknown.pop()}")

    def force(**variants: str) -> contextlib.AbstractContextManager[None]:
        return kernelgate.override(variants if options.forced else {})

    groups: dict[str, list[Row]] = {}
    data = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "forced": options.forced, "groups": groups}
    for name in options.groups or GROUPS:
        with torch.no_grad():
            for row in GROUPS[name](force):
                groups.setdefault(name, []).append(row)
                figures = "".join(f"{row[key]:9.2f}" if key in row else " " * 9 for key in ("microseconds", "speedup"))
                words = f"{name:9}{row['what']:26}{row['caller']:11}{row.get('variant', ''):15}"
                print(words + figures + ("" if row["met"] else "  MISSES"))
        torch.cuda.empty_cache()
        options.out.write_text(json.dumps(data, indent=1) + "\n")
    return not all(row["met"] for rows in groups.values() for row in rows)


if __name__ == "__main__":
    sys.exit(main())
