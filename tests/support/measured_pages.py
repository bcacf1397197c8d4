"""Checks of the pages that show measurements, on any store: what each must say is read from the store's own rows.

Each check gives how many figures it compared. They need no browser, since a machine with a GPU may have none.
"""

import contextlib
import json
import lzma
import re
import sqlite3
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest
from bs4 import BeautifulSoup
from filled import client_of, service_at
from helpers import ROOT
from serving import stored

RECORDED = ROOT / "tests/recorded/gpu.sql.xz"
CEILINGS = {"bytes": "stack.copy", "flops": "stack.matmul"}
_MICROSECONDS = {"µs": 1, "ms": 1e3, "s": 1e6}
_RATES = {"bytes": ("GB/s", 1e3), "flops": ("TFLOP/s", 1e6)}


@contextlib.contextmanager
def pages_of(home):
    """On the installed stack that was seen last, a GPU's before the CPU's."""
    order = "json_extract(description, '$.gpu') IS NULL, last_seen DESC"
    own = [row["id"] for row in stored(home, f"SELECT id FROM stacks WHERE candidate IS NULL ORDER BY {order} LIMIT 1")]
    (watchlist := home / "nothing.yaml").write_text("{}")
    with service_at(home, watchlist, own) as service, client_of(service) as client:
        yield Pages(client, home, next(iter(own), None))


class Pages:
    def __init__(self, client, home, stack):
        self.client, self.home, self.stack = client, home, stack

    def check_benchmarks(self):
        """Each has its time, its rate and its speedup."""
        cards = {card.h2.contents[0].strip(): card for card in self._get("/benchmarks").select(".columns > .card")}
        timings = self._timings("stack.%")
        shown = {(name, case): figures for (name, case, _), figures in timings.items()}
        for (name, case), figures in shown.items():
            answer = _text(cards[name].select_one(".answer"))
            assert _text(cards[name].h2.small) == case
            amount, unit = answer.split()[:2]
            assert float(amount) * _MICROSECONDS[unit] == pytest.approx(figures["time"], rel=0.01), answer
            for kind, work in figures["work"].items():
                assert _rate(answer, kind) == pytest.approx(work / figures["time"], rel=0.01), answer
            assert (f"{figures['speedup']:.2f}× the speed of {figures['rival']}" in answer) == figures["compared"]
        return len(shown)

    def check_ceilings(self):
        """Each timed case of each op has its time, its speedup, its share of the ceiling, and its dot."""
        benchmarks = {name: figures for (name, _, _), figures in self._timings("stack.%").items()}
        measured = {kind: benchmarks[name] for kind, name in CEILINGS.items() if name in benchmarks}
        ceilings = {kind: figures["work"][kind] / figures["time"] for kind, figures in measured.items()}
        shares = 0
        for op in stored(self.home, "SELECT name, version FROM flags WHERE stack_id = ?", self.stack):
            if not (timings := self._timings(op["name"], op["version"], "baseline")):
                continue
            page = self._get(f"/ops/{op['name']}")
            rows, caption = _cases(page), " ".join(map(_text, page.select("figcaption")))
            assert rows.keys() == {(case, variant) for _, case, variant in timings}
            assert len(page.select_one(".chart").select("circle")) == len(rows)
            for (_, case, variant), figures in timings.items():
                cells, work = rows[case, variant], figures["work"]
                assert _number(cells["µs"]) == pytest.approx(figures["time"], rel=0.001, abs=0.051), (op, case)
                assert cells["Speedup"] == f"{figures['speedup']:.2f}×", (op, case)
                if not work or work.keys() - ceilings.keys():
                    assert cells["Of the ceiling"] == "", (op, case)
                    continue
                share = max(work[kind] / ceilings[kind] for kind in work) / figures["time"]
                assert _number(cells["Of the ceiling"]) == pytest.approx(100 * share, abs=1.5), (op, case)
                for kind in work:
                    assert _rate(caption, kind) == pytest.approx(ceilings[kind], rel=0.01), caption
                shares += 1
        return shares

    def check_compiled(self):
        """Each cell has its latest answer, and its evidence says that nothing ran."""
        answers = stored(self.home, "SELECT * FROM compiles WHERE status != 'unknown' ORDER BY id")
        latest = {(row["toolchain"], row["arch"], row["name"], row["release"]): row for row in answers}
        shown = {}
        for toolchain, arch in {key[:2] for key in latest}:
            address = f"/compiled?toolchain={toolchain}&arch={arch}"
            while address:
                page = self._get(address)
                for cell in page.select("td:has(a[data-evidence])"):
                    key = toolchain, arch, cell.parent.th.get_text(), cell["data-label"]
                    shown[key] = cell.a["href"], _text(cell).split()[-1]
                address = (link := page.select_one("[rel=next]")) and link["href"]
        assert shown == {key: (f"/compiled/{row['id']}", row["status"]) for key, row in latest.items()}
        for row in {(row["toolchain"], row["status"]): row for row in latest.values()}.values():
            evidence = _text(self._get(f"/compiled/{row['id']}").main)
            for words in ("Compiled, not run", *row["reason"].split(), f"probe {row['name']} --arch {row['arch']}"):
                assert words in evidence
        return len(shown)

    def _get(self, address):
        return BeautifulSoup(self.client.get(address).raise_for_status().text, "html.parser")

    def _timings(self, name, version="%", rival="%"):
        """By name, case and variant: the latest run's figures, which are its rerun's if it has one."""
        query = """SELECT * FROM timings WHERE stack_id = ? AND name LIKE ? AND version LIKE ? AND rival LIKE ?
            AND status = 'done' AND NOT retired AND purpose NOT LIKE 'graph%' ORDER BY id"""
        groups = defaultdict(list)
        for row in stored(self.home, query, self.stack, name, version, rival):
            groups[row["name"], row["case"], row["variant"]].append(row)
        return {
            key: _figures([row for row in rows if row["run_id"] == rows[-1]["run_id"]]) for key, rows in groups.items()
        }


def save(home, path):
    """A compact copy of a store, with no raw samples, logs or paths of this machine."""
    with contextlib.closing(sqlite3.connect(":memory:")) as copy:
        with contextlib.closing(sqlite3.connect(home / "kernelgate.db")) as db:
            db.backup(copy)
        copy.executescript("""
            UPDATE timings SET details = json_remove(details, '$.blocks', '$.eager_blocks', '$.clocks'), output = '';
            UPDATE checks SET output = ''; UPDATE probes SET output = ''; DELETE FROM logs;
        """)
        script = "\n".join(copy.iterdump())
    for folder in sorted({str(one) for one in (home.parent, sys.prefix, ROOT, Path.home())} - {"/"}, reverse=True):
        script = script.replace(folder, "/elsewhere")
    path.write_bytes(lzma.compress(script.encode()))


def restore(path, home):
    home.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(home / "kernelgate.db")) as db:
        db.executescript(lzma.decompress(path.read_bytes()).decode())
    return home


def _figures(rows):
    rows = [row for row in rows if row["purpose"] == "rerun"] or rows
    pairings, details = [json.loads(row["pairing"]) for row in rows], json.loads(rows[-1]["details"])
    times = [min(one["microseconds"], one["rival_microseconds"] / one["speedup"]) for one in pairings]
    rivals = [time * one["speedup"] for time, one in zip(times, pairings, strict=True)]
    speedup = median(one["speedup"] for one in pairings)
    return {
        "time": min(median(times), median(rivals) / speedup),
        "speedup": speedup,
        "rival": rows[-1]["rival"],
        "compared": rows[-1]["rival"] != rows[-1]["variant"],
        "work": {kind: details[kind] for kind in CEILINGS if details.get(kind)},
    }


def _cases(page):
    """The cells of an op's table, by case and variant, and then by heading."""
    found, case = {}, None
    for row in page.select("#buckets tbody tr:not(.group)"):
        case, cells = row.th.get_text() or case, {cell["data-label"]: _text(cell) for cell in row.select("td")}
        found[case, cells["Variant"]] = cells
    return found


def _text(element):
    return " ".join(element.get_text(" ").split())


def _number(text):
    return float(re.match(r"[\d,.]+", text)[0].replace(",", ""))


def _rate(text, kind):
    unit, scale = _RATES[kind]
    return _number(re.search(rf"[\d,.]+ {unit}", text)[0]) * scale
