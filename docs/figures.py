"""The tables and the chart of performance.md, from the data files in benchmarks/results. tables.py writes them."""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import leather

RESULTS = Path(__file__).resolve().parents[1] / "benchmarks/results"
GRAPH, EAGER = "in a graph", "eager"

Row = dict[str, Any]
Table = tuple[tuple[str, ...], list[tuple[str, ...]]]  # its heading and its rows


def _read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def _marked(text: str, met: bool) -> str:
    return text if met else f"**{text}**"


def _span(rows: Iterable[Row]) -> str:
    """The least and the greatest speedup."""
    found = sorted((row["speedup"], row.get("met", True)) for row in rows)
    ends = [_marked(f"{speedup:.2f}×", met) for speedup, met in found[:1] + found[-1:]]
    return " to ".join(dict.fromkeys(ends))


def few_rows() -> Table:
    found: dict[str, list[Row]] = {}
    for row in _read("callers")["groups"]["matmul"]:
        found.setdefault(re.sub(r", \d+ rows", "", row["what"]), []).append(row)
    return ("Weight, against cuBLAS", "In a graph", "Eager"), [
        (what, *(_span(row for row in rows if row["caller"] == caller) for caller in (GRAPH, EAGER)))
        for what, rows in found.items()
    ]


def packed_weights() -> Table:
    found: dict[str, dict[str, Row]] = {}
    for row in _read("callers")["groups"]["fp4"]:
        format, count, _ = row["what"].replace(",", "").split()
        found.setdefault(f"`{format}`, {row['caller']}", {})[count] = row
    counts = "1", "16", "64", "256", "1024"
    return ("14336×4096 against bf16, by rows", *counts), [
        (what, *(_span([rows[count]]) if count in rows else "" for count in counts)) for what, rows in found.items()
    ]


def host() -> Table:
    found: dict[str, dict[bool, str]] = {}
    for row in _read("callers")["groups"]["host"]:
        is_baseline = row["variant"] == "baseline"
        text = f"{row['over']:.1f} ({row['speedup']:.2f}×)" if is_baseline else f"{row['microseconds']:.1f}"
        found.setdefault(row["what"], {})[is_baseline] = _marked(text, row["met"])
    heading = "Host time, µs", "A variant (target 9)", "The baseline, over torch (target 1.5)"
    return heading, [(f"`{op}`", cells.get(False, ""), cells.get(True, "")) for op, cells in found.items()]


def layers() -> Table:
    rows: list[tuple[str, ...]] = []
    for name, workload in _read("layers")["workloads"].items():
        times = {label: one["device_us"] for label, one in workload["passes"].items()}
        cells = []
        for rival, least in (("copy", workload["target"]), ("compiled", 1), ("liger", 1)):
            timed = [one for label, one in times.items() if rival in one and (rival, label) != ("copy", "1 token")]
            ratios = [one[rival] / one["ours"] for one in timed]
            cells.append(", ".join(_marked(f"{ratio:.2f}", round(ratio, 2) >= least) for ratio in ratios))
        rows.append((f"`{name}`", *cells))
    return ("Op", "Of a copy", "Against `torch.compile`", "Against Liger 0.8.7"), rows


def others() -> Table:
    groups, peers = _read("callers")["groups"], _read("peers")["rows"]
    rows: list[tuple[str, ...]] = [
        (f"A router's `{op}`, {caller}", "torch", _span(r for r in groups["router"] if _is(r, op, caller)))
        for op in ("softmax", "topk")
        for caller in (GRAPH, EAGER)
    ]
    rows += [(f"Masked decoding, {row['what']}", "A copy", _span([row])) for row in groups["decoding"]]
    rows.append(("`packed_merge`, hundreds of segments", "A copy", _span(groups["packed"])))
    rows.append(("`sample`, 1 to 256 rows", "transformers", _span(_read("sample")["rows"])))
    for row in _read("cross_entropy")["rows"]:
        memory = f"{row['extra_bytes'] >> 20:,} MiB against {row['rival_extra_bytes'] >> 20:,}"
        rows.append(("`linear_cross_entropy`", row["rival"], f"{_span([row])}; {memory}"))
    for peer in dict.fromkeys(row["peer"] for row in peers):
        own = [row for row in peers if row["peer"] == peer]
        rows.append((", ".join(dict.fromkeys(f"`{row['what']}`" for row in own)), peer, _span(own)))
    return ("Call", "Against", "Speedup"), rows


def models() -> Table:
    sides = {"eager": "Eager", "liger": "Liger", "compiled": "`torch.compile`", "kernelgate": "`run`"}

    def cell(name: str, side: Row) -> str:
        memory = f", {side['bytes'] / 2**30:.1f}" if name.endswith("train") else ""
        startup = "" if side["startup_seconds"] is None else f" ({side['startup_seconds']:.0f})"
        return f"{side['milliseconds']:.0f}{memory}{startup}"

    rows: list[tuple[str, ...]] = []
    for name, row in _read("models").items():
        found = row["sides"]
        best = min(found.keys() - {"kernelgate"}, key=lambda side: found[side]["milliseconds"])
        gain = f"{found[best]['milliseconds'] / found['kernelgate']['milliseconds']:.2f}×"
        met = next(met for what, met in row["targets"].items() if what.startswith(f"{gain} {best}"))
        cells = (cell(name, found[side]) if side in found else "" for side in sides)
        rows.append((f"`{name}`", *cells, _marked(gain, met)))
    return ("ms, GiB (start-up seconds)", *sides.values(), "Over the best peer"), rows


def _is(row: Row, op: str, caller: str) -> bool:
    return bool(row["what"].startswith(op) and row["caller"] == caller)


def chart() -> str:
    rows = [row for row in _read("callers")["groups"]["fp4"] if _is(row, "mxfp4", GRAPH)]
    drawn = leather.Chart("An MXFP4 layer in a CUDA graph, 14336×4096")
    drawn.add_x_axis(name="Rows")
    drawn.add_y_axis(name="Speedup over bf16")
    drawn.add_columns([(row["what"].split()[1], round(row["speedup"], 2)) for row in rows], fill_color="#2a6fb0")
    svg = io.StringIO()
    drawn.to_svg(svg, 640, 300)
    return svg.getvalue()


TABLES = {table.__name__: table for table in (packed_weights, few_rows, host, layers, others, models)}
