"""The norm, the rotation and the activations against a copy, eager torch, torch.compile and Liger, in bf16.

    python benchmarks/layers.py [--flags] [--out FILE] [WORKLOAD ...]

Calls go through the public functions, with the variants forced on, or with `--flags` as `check` left them. Device time
comes from CUDA graphs that are replayed in turn. Each takes operands from a set several times the size of L2, except at
one token, where a model's activations are in L2 too. Host time is an eager call's. Exits with 1 if a target is missed.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from in_turn import GPU, Work, captured, copies, device_microseconds, host_microseconds, sets_for

import kernelgate
from kernelgate.flags.ops import Op
from kernelgate.kernels._activation import geglu, swiglu
from kernelgate.kernels._norm import rms_norm
from kernelgate.kernels._rope import rope
from kernelgate.trials.calls import tensors

TOKENS = 8192
PASSES = {"forward": (TOKENS, False), "both ways": (TOKENS, True), "1 token": (1, False)}
FORCED = dict.fromkeys(("rms_norm", "rope", "swiglu", "geglu"), "fused")
RIVALS = ("torch", "compiled", "liger")


class Workload(NamedTuple):
    op: Op
    case: dict
    target: float  # of a copy's bandwidth
    liger: Callable  # takes Liger's module of functions, then the op's arguments


def liger_norm(liger, x, weight, cast_first, residual=None):
    if residual is None:
        return liger.liger_rms_norm(x, weight, 1e-6)
    return liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6)


def liger_rope(liger, q, k, cos, sin):
    return liger.liger_rope(q, k, cos, sin)


# The sizes of Llama 3 8B, Qwen3 8B's queries and Gemma 2 9B.
WORKLOADS = {
    "rms_norm": Workload(rms_norm, {"width": 4096, "cast_first": True}, 0.90, liger_norm),
    "add_rms_norm": Workload(rms_norm, {"width": 4096, "cast_first": True, "residual": True}, 0.90, liger_norm),
    "head_rms_norm": Workload(rms_norm, {"width": 128, "heads": 32, "cast_first": True}, 0.90, liger_norm),
    "rope": Workload(rope, {"batch": 1, "q_heads": 32, "k_heads": 8, "width": 128}, 0.85, liger_rope),
    "swiglu": Workload(swiglu, {"width": 14336}, 0.92, lambda liger, gate, up: liger.liger_swiglu(gate, up)),
    "geglu": Workload(
        geglu, {"width": 14336, "approximate": "tanh"}, 0.92, lambda liger, gate, up, **_: liger.liger_geglu(gate, up)
    ),
}

_FORK = multiprocessing.get_context("fork")
_turn = _FORK.Lock()
_ready = None  # a barrier, once the number of workloads is known


def traffic_of(op: Op, case: dict, tokens: int, backward: bool) -> float:
    return op.spec.bytes(**{"dtype": "bfloat16"} | case, tokens=tokens, grad=backward)


def operands(op: Op, case: dict, tokens: int) -> dict:
    """A long input needs gradients in either pass, as in training."""
    return op.spec.inputs(GPU, **{"dtype": "bfloat16"} | case, tokens=tokens, grad=tokens > 1)


def calls(function: Callable, op: Op, case: dict, tokens: int, backward: bool, count: int) -> Work:
    """Each side has operands of its own, since Liger writes to them."""

    def one() -> Callable[[], object]:
        call = operands(op, case, tokens)
        if not backward:
            return functools.partial(function, **call)
        inputs = [tensor for tensor in tensors(call) if tensor.requires_grad]
        incoming = [torch.randn_like(y) for y in tensors(op.baseline(**call))]
        return lambda: (outputs := function(**call), torch.autograd.grad(outputs, inputs, incoming))

    return [one() for _ in range(count)]


def prepare(op: Op, case: dict, liger: Callable) -> tuple[dict[str, Callable], dict[str, str]]:
    """The sides, with their kernels compiled; and why any rival is missing."""
    makers = {
        "ours": lambda: op,
        "torch": lambda: op.baseline,
        "compiled": lambda: torch.compile(op.baseline, fullgraph=True, dynamic=False),
        "liger": lambda: functools.partial(liger, importlib.import_module("liger_kernel.transformers.functional")),
    }
    sides, missing = {}, {}
    for name, make in makers.items():
        try:
            function = make()
            for tokens, backward in PASSES.values():
                calls(function, op, case, tokens, backward, 1)[0]()
            sides[name] = function
        except Exception as error:
            if name in ("ours", "torch"):
                raise
            missing[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    torch.cuda.synchronize()
    return sides, missing


def measure(op: Op, case: dict, sides: dict[str, Callable], tokens: int, backward: bool) -> dict:
    torch.cuda.empty_cache()
    traffic = traffic_of(op, case, tokens, backward)
    count = sets_for(traffic)
    work = {name: calls(function, op, case, tokens, backward, count) for name, function in sides.items()}
    host = host_microseconds(work)
    work |= copies(traffic, count)
    device = device_microseconds({name: captured(each) for name, each in work.items()}, count)
    device["copy"] = min(device.pop("memcpy"), device.pop("copy kernel"))
    variant = op.chosen(**operands(op, case, tokens))
    return {"tokens": tokens, "bytes": traffic, "variant": variant, "device_us": device, "host_us": host}


def run(name: str, forced: bool) -> dict:
    """In a process of its own. All compile at once, and then they take turns on the GPU."""
    op, case, target, liger = WORKLOADS[name]
    with kernelgate.override(FORCED) if forced else contextlib.nullcontext():
        try:
            sides, missing = prepare(op, case, liger)
            torch.cuda.empty_cache()
        finally:
            _ready.wait()
        with _turn:
            passes = {label: measure(op, case, sides, *how) for label, how in PASSES.items()}
            torch.cuda.empty_cache()
    return {"gpu": torch.cuda.get_device_name(), "case": case, "target": target, "missing": missing, "passes": passes}


def show(name: str, result: dict) -> bool:
    met = True
    for label, found in result["passes"].items():
        device, host = found["device_us"], found["host_us"]
        share = device["copy"] / device["ours"]
        ahead = all(device[rival] >= device["ours"] for rival in RIVALS if rival in device)
        meets = ahead and (found["tokens"] == 1 or share >= result["target"])
        met &= meets
        speedups = "".join(f"{device[r] / device['ours']:9.2f}" if r in device else f"{'-':>9}" for r in RIVALS)
        hosts = "".join(f"{host[side]:9.1f}" if side in host else f"{'-':>9}" for side in ("ours", *RIVALS))
        print(f"{name:14}{label:10}{device['ours']:8.1f}{share:7.3f}{speedups} |{hosts}{'' if meets else '  MISSES'}")
    for rival, reason in result["missing"].items():
        print(f"  no {rival}: {reason[:110]}")
    return met


def main() -> int:
    global _ready
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--flags", action="store_true")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/layers.json")
    options = parser.parse_args()
    names = list(dict.fromkeys(options.workloads or WORKLOADS))
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload is named {unknown.pop()}")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    _ready = _FORK.Barrier(len(names))
    with concurrent.futures.ProcessPoolExecutor(len(names), _FORK) as pool:
        futures = {name: pool.submit(run, name, not options.flags) for name in names}
    results = {name: future.result() for name, future in futures.items() if not future.exception()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps({"torch": torch.__version__, "workloads": results}, indent=1) + "\n")
    columns = "".join(f"{side:>9}" for side in RIVALS)
    print(f"{'':24}{'device µs, share of a copy, speedups':43}| µs on the host")
    print(f"{'':24}{'ours':>8}{'copy':>7}{columns} |{'ours':>9}{columns}")
    met = [show(name, result) for name, result in results.items()]
    for future in futures.values():
        future.result()  # a workload that failed raises only now, when the others' results are safe
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
