"""Unmodified transformers models under `kernelgate run`, against eager torch, Liger and torch.compile.

    python benchmarks/models.py [--tiny] [--rounds N] [--out FILE] [ROW ...]

Run `kernelgate check` first. For each row it times `kernelgate tune` on `model_steps.py`, which flips flags in your
state folder. It then starts that script for each side, with empty compile caches, and the sides take turns in a
shuffled order. A turn is an untimed step and four timed ones. Start-up is what the first turn takes beyond a later one.
Exits with 1 if a target is missed, except with `--tiny`, which only tries the method on small models.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from kernelgate.flags import gpus

KERNELGATE = [sys.executable, "-m", "kernelgate"]
OURS, IDLE = "kernelgate", "no flags"
STEPS = 5
OTHERS, BRIEFLY = ("qwen3", "gemma", "experts"), "--new-tokens 16"


class Row(NamedTuple):
    arguments: str
    speedups: dict[str, float]  # over each side; at least 1 over one that isn't named
    startup_seconds: float | None = None
    tune_seconds: float | None = None
    tuned_on: str | None = None  # other arguments: the result belongs to the model, whatever command runs it


ROWS = {
    "llama-train": Row("llama-1b train --batch 4", {"eager": 1.4, "liger": 1.1, "compiled": 1.1}, tune_seconds=300),
    "llama-generate": Row("llama-8b generate", {"eager": 3.5, "compiled": 1.25}, 15, 300),
    "llama-batch": Row("llama-8b generate --batch 16", {}, tuned_on="llama-8b generate"),
    **{f"{model}-train": Row(f"{model} train --batch 4", {}) for model in OTHERS},
    **{f"{model}-generate": Row(f"{model} generate", {}, tuned_on=f"{model} generate {BRIEFLY}") for model in OTHERS},
}
Figures = dict[str, Any]


@contextlib.contextmanager
def started(side: str, program: list[str]) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {name: f"{folder}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        variables |= {"KERNELGATE_HOME": folder, "KERNELGATE_FLAGS": ""} if side == IDLE else {}
        command = [*KERNELGATE, "run", "--"] if side in (OURS, IDLE) else []
        command += [*program, "--steps", "0", *(["--peer", side] if side in ("liger", "compiled") else [])]
        with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as one:
            yield one


def turn(process: subprocess.Popen[str]) -> Figures | None:
    """None if it has failed."""
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), b"%d\n" % STEPS)
    return next((json.loads(line) for line in process.stdout if line.startswith('{"seconds"')), None)


def race(program: list[str], sides: list[str], rounds: int) -> dict[str, Figures]:
    with contextlib.ExitStack() as stack:
        processes = {side: stack.enter_context(started(side, program)) for side in sides}
        turns = {side: [turn(processes[side])] for side in sides}  # one at a time, so that none slows another's start
        order = random.Random(0)
        for _ in range(rounds):
            for side in order.sample(sides, len(sides)):
                turns[side].append(turn(processes[side]))
    return {side: summary([one for one in each if one]) for side, each in turns.items() if all(each)}


def summary(turns: list[Figures]) -> Figures:
    first, *later = turns
    return {
        "milliseconds": 1000 * median(sum(one["seconds"][1:]) / (STEPS - 1) for one in later),
        "startup_seconds": max(0.0, sum(first["seconds"]) - median(sum(one["seconds"]) for one in later)),
        "bytes": later[-1]["bytes"],
        "results": later[-1]["results"],
    }


def targets(name: str, found: dict[str, Figures], tune_seconds: float) -> Iterator[tuple[str, bool]]:
    row, ours = ROWS[name], found[OURS]
    for side in ("eager", "liger", "compiled"):
        if side in found:
            speedup, least = found[side]["milliseconds"] / ours["milliseconds"], row.speedups.get(side, 1.0)
            yield f"{speedup:.2f}× {side}; at least {least}×", speedup >= least
        elif side in row.speedups:
            yield f"{side} didn't run", False
    if row.startup_seconds:
        seconds = ours["startup_seconds"]
        yield f"start-up in {seconds:.1f} s; at most {row.startup_seconds}", seconds <= row.startup_seconds
    if row.tune_seconds:
        yield f"tuned in {tune_seconds:.0f} s; at most {row.tune_seconds}", tune_seconds <= row.tune_seconds
    if IDLE in found and "eager" in found:
        ratio = found[IDLE]["milliseconds"] / found["eager"]["milliseconds"]
        yield f"{ratio:.3f} of eager's time with no flags; at most 1.01", ratio <= 1.01
        yield "the same losses to the bit with no flags", found[IDLE]["results"] == found["eager"]["results"]
    if name == "llama-train" and "liger" in found:
        yield "no more memory than Liger", ours["bytes"] <= found["liger"]["bytes"]


def command_for(arguments: str, tiny: bool) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("model_steps.py")), *arguments.split(), *["--tiny"] * tiny]


@functools.cache
def tune(*program: str) -> tuple[float, list[Figures]]:
    began, command = time.monotonic(), [*KERNELGATE, "tune", "--offline", "--json", "--", *program]
    tuned = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    return time.monotonic() - began, json.loads(tuned.stdout or "{}").get("tunings", [])


def measure(name: str, options: argparse.Namespace) -> Figures:
    row, has_liger = ROWS[name], bool(gpus.visible() and importlib.util.find_spec("liger_kernel"))
    tuned = tune(*command_for(row.tuned_on or row.arguments, options.tiny))
    sides = ["eager", *["liger"] * has_liger, "compiled", OURS, *[IDLE] * (name == "llama-train")]
    return report(name, sides, race(command_for(row.arguments, options.tiny), sides, options.rounds), *tuned)


def report(
    name: str, sides: list[str], found: dict[str, Figures], tune_seconds: float, tunings: list[Figures]
) -> Figures:
    print(f"{name}: " + "; ".join(str(one["reason"] or one["choices"]) for one in tunings))
    for side in sides:
        if one := found.get(side):
            memory = f", {one['bytes'] / 2**30:.1f} GiB" if one["bytes"] else ""
            print(f"  {side:12}{one['milliseconds']:10.1f} ms, after {one['startup_seconds']:.1f} s{memory}")
        else:
            print(f"  {side:12}failed")
    judged = dict(targets(name, found, tune_seconds)) if OURS in found else {"it runs under kernelgate": False}
    for what, met in judged.items():
        print(f"  {'meets' if met else 'MISSES'}: {what}")
    tunings = [{key: value for key, value in one.items() if key not in ("command", "swapped")} for one in tunings]
    return {"sides": found, "tune_seconds": tune_seconds, "tunings": tunings, "targets": judged}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is named {', '.join(sorted(unknown))}")
    if not (options.tiny or gpus.visible()):
        parser.error("the models need a GPU; without one, give --tiny")
    results = {}
    for name in options.rows or ROWS:
        results[name] = measure(name, options)
        if options.out:
            options.out.write_text(json.dumps(results, indent=1))
    return int(not options.tiny and not all(all(one["targets"].values()) for one in results.values()))


if __name__ == "__main__":
    sys.exit(main())
