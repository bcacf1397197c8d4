"""The answers of the commands about the stack, as tables."""

from collections.abc import Sequence

from kernelgate.cli import tuning_views
from kernelgate.cli.summary import stack_heading, stack_title
from kernelgate.cli.terminal import line, minute, table
from kernelgate.flags import graphs
from kernelgate.service.core.report import Entry, Report
from kernelgate.status import FAILURES


def probes(rows: Sequence[Entry], report: Report) -> None:
    for stack in report.stacks:
        mine = [row for row in rows if row["stack"] == stack["id"]]
        table(stack_title(stack["description"]), [(row["feature"], row["status"], row["reason"]) for row in mine])
    if not rows:
        line("The watchlist names no feature.")


def bench(rows: Sequence[Entry], report: Report) -> None:
    def rate(row: Entry) -> str:
        if "flops_per_second" in row:
            return f"{row['flops_per_second'] / 1e12:.3g} TFLOP/s"
        return f"{row['bytes_per_second'] / 1e9:,.0f} GB/s" if "bytes_per_second" in row else ""

    def speedups(row: Entry) -> tuple[str, ...]:
        if "low" not in row:
            return "", "", ""
        return f"{row['speedup']:.3f}×", f"{row['low']:.3f} to {row['high']:.3f}", f"{row['eager_speedup']:.2f}×"

    header = ("op", "case", "variant", "µs", "rate", "speedup", "99% interval", "eager")
    for stack in report.stacks:
        mine = [row for row in rows if row["stack"] == stack["id"]]
        cells = [(r["op"], r["case"], r["variant"], f"{r['microseconds']:.1f}", rate(r), *speedups(r)) for r in mine]
        table(stack_title(stack["description"]), cells, header, right=(3, 4, 5, 7))
    if not rows:
        line("No variant can run on this stack.")


def stressed(rows: Sequence[Entry], report: Report) -> None:
    def said(row: Entry) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in row["stressed"].items())
        return str(row["reason"] or (f"passed {counts}" if counts else ""))

    for stack in report.stacks:
        mine = [row for row in rows if row["stack"] == stack["id"]]
        table(stack_title(stack["description"]), [(r["variant"], r["case"], r["status"], said(r)) for r in mine])
    for row in rows:
        _output(f"Output of {row['variant']}", row["output"])
    if not rows:
        line("No variant can run on this stack.")


def flags(stacks: Sequence[Entry]) -> None:
    for stack in stacks:
        rows = []
        for name, value in stack["flags"].items():
            if isinstance(value, bool):
                rows.append((name, _word(value), ""))
            else:
                rows += [(name, variant, bucket) for bucket, variant in sorted(value.items())] or [
                    (name, "baseline", "")
                ]
        table(stack_heading(stack["stack"], stack), rows or [("no flags", "", "")])
        _pins(stack["pins"])
    if not stacks:
        line("No flags yet; run `kernelgate check`.")


def explanation(entries: Sequence[Entry]) -> None:
    for entry in entries:
        line(f"{entry['flag']} on stack {entry['stack']}: {stack_title(entry['description'])}", "bold")
        {"feature": _feature, "op": _op, "model": _model}[entry["kind"]](entry)
        _pins(entry["pins"])
        _flips("Latest flips (UTC)", entry["history"][-10:])
        line(f"Reproduce: {entry['reproduce']}")
        recorded = [(row["case"], row["calls"], row["skipped"] or "") for row in entry.get("recorded", [])]
        table("Recorded cases", recorded, ("case", "calls", "not trialled because"), right=(1,))


def history(flips: Sequence[Entry]) -> None:
    if flips:
        _flips(f"Flips on stack {flips[0]['stack']} (UTC)", flips)
    else:
        line("No flips yet.")


def changed(entry: Entry) -> None:
    _flips(f"Recorded on stack {entry['stack']} (UTC)", entry["flips"])
    _pins(entry["pins"])
    line("A running program keeps its flags until it restarts, or calls kernelgate.reload().")


def saved(entry: Entry) -> None:
    stacks = f"{len(entry['stacks'])} stack{'s' * (len(entry['stacks']) != 1)}"
    line(f"Wrote {stacks} to {entry['path']}." if entry["changed"] else f"{entry['path']} is up to date ({stacks}).")


def shadowed(stacks: Sequence[str]) -> None:
    if stacks:
        words = f"Until that file is deleted, lookups ignore this machine's own checks and pins on {', '.join(stacks)}."
        line(words, "yellow", stderr=True)


def _flips(title: str, flips: Sequence[Entry]) -> None:
    def why(flip: Entry) -> str:
        return (f"{flip['action']} by {flip['who']}: " if flip["action"] else "") + str(flip["reason"])

    rows = [
        (f["id"], minute(f["at"]), f["flag"], f"{_word(f['old'])} → {_word(f['new'])}", f["bucket"] or "", why(f))
        for f in flips
    ]
    table(title, rows, ("id", "when", "flag", "change", "bucket", "why"), right=(0,))


def _pins(pins: Sequence[Entry]) -> None:
    rows = [
        (
            pin["flag"],
            _word(pin["value"]),
            pin["bucket"] or ("" if isinstance(pin["value"], bool) else "all buckets"),
            _scope(pin) if pin["applies"] else f"doesn't apply: {pin['lapsed']}",
            f"{pin['who']}, {minute(pin['at'])}: {pin['why']}",
        )
        for pin in pins
    ]
    table("Pins", rows)


def _scope(pin: Entry) -> str:
    return f"applies on every {pin['model']}" if pin["model"] else "applies"


def _feature(entry: Entry) -> None:
    line(f"It is {_word(entry['value'])}. The probe says {entry['status']}: {entry['reason']}")
    table("Recorded", [(name, _brief(value)) for name, value in entry["details"].items()])
    _output("Output", entry["output"])


def _model(entry: Entry) -> None:
    table("In force", sorted(entry["value"].items()) or [("the model as the program has it",)])
    for tuning in entry["tunings"]:
        tuning_views.result(tuning)


def _op(entry: Entry) -> None:
    table("Variants", [(row["variant"], row["status"], row["reason"]) for row in entry["variants"]])
    table("Reproduce a rejection", [(row["reproduce"],) for row in entry["variants"] if row["reproduce"]])
    table("Stress cases that the op's author waived", list(entry["unchecked"].items()))
    limits = [
        (row["variant"], f"{most:,}", bucket)
        for row in entry["variants"]
        for bucket, most in row["limits"].items()
        if row["variant"] in (entry["value"].get(bucket), entry["value"].get(graphs.entry(bucket)))
    ]
    table("Checked up to this many elements; larger calls run the baseline", limits, right=(1,))
    rows = [
        (bucket["bucket"] if index == 0 else "", bucket["choice"] if index == 0 else "", f"{variant}: {why}")
        for bucket in entry["buckets"]
        for index, (variant, why) in enumerate(bucket["reasons"].items())
    ]
    table("Buckets (any other runs the baseline)", rows, ("bucket", "runs", "evidence"))
    kernels: dict[tuple[str, str], list[Entry]] = {}
    for check in entry["checks"]:
        for kernel in check["details"].get("kernels", []):
            kernels.setdefault((check["variant"], kernel["name"]), []).append(kernel | check["details"])
    columns = ("registers", "spill_bytes", "shared_bytes", "compile_seconds")
    most = [(*names, *(f"{round(max(k[c] for k in found), 1):g}" for c in columns)) for names, found in kernels.items()]
    table("Kernels (the most over all cases)", most, ("variant", "kernel", *columns), right=(2, 3, 4, 5))
    clocks = [reading for timing in entry["timings"] for reading in timing["details"].get("clocks", [])]
    if speeds := [reading["sm_mhz"] for reading in clocks if reading["sm_mhz"]]:
        throttled = ", ".join(sorted({reason for reading in clocks for reason in reading["throttled"]})) or "none"
        line(f"SM clock while timing: {min(speeds)} to {max(speeds)} MHz; throttling: {throttled}")
    for row in (*entry["checks"], *entry["timings"]):
        if row["status"] in FAILURES:
            _output(f"Output of {row['variant']}", row["output"])


def _output(title: str, output: str) -> None:
    table(title, [(row,) for row in output.strip().splitlines()[-15:]])


def _brief(value: object) -> str:
    return f"{' '.join(map(str, value[:32]))} …" if isinstance(value, list) and len(value) > 32 else str(value)


def _word(value: object) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
