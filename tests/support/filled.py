"""A made-up store, shaped as a year of use would leave it, and a server on it. Its figures are no measurements."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import random
import threading
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from unittest import mock

import httpx
import uvicorn
import yaml
from sqlalchemy import Engine, event, func, insert, select

from kernelgate.service.config import watchlist
from kernelgate.service.core import pairing
from kernelgate.service.core.records import Catalogue
from kernelgate.service.pipeline.upgrades.verdict import Finding, Verdict
from kernelgate.service.scheduler.service import Service
from kernelgate.service.store import database, locks, schema, sources
from kernelgate.service.web import server
from kernelgate.service.web.app import create_app

HOSTILE = "<script>alert(1)</script> & ]]> \x1b[31m"
OPS = {"kernelgate.softmax": {"one_pass": 1.9, "cluster": 1.3}, "kernelgate.matmul": {"persistent_tma": 1.04}}
NEEDS = {"cluster": ["cluster.size_16"], "persistent_tma": ["triton.tma"]}
CASES = {"rows=4096 cols=4096": "cuda bf16 4096x4096", "rows=1024 cols=131072": "cuda bf16 1024x131072"}
SAMPLES_PER_TIMING = 4 * (40 + 12)
_GPUS = {"NVIDIA H200": "9.0", "NVIDIA H100 80GB HBM3": "9.0", "NVIDIA B200": "10.0", "NVIDIA A100": "8.0"}
_WORDS = "the kernel now runs faster with fewer registers and fixes a crash in autograd on some shapes".split()  # noqa: SIM905


def stack_id(number):
    """Every fourth is a candidate, and the first of those is of the form ID+HASH."""
    return f"{stack_id(0)}+0badcafe" if number == 3 else f"s1-{hashlib.sha256(str(number).encode()).hexdigest()[:16]}"


def fill(home, releases=60, stacks=4, samples=20_000, url=None, ops=(), ceilings=False):
    """Gives the watchlist's path. It has the bundled features, and sources at `url`, or else in empty folders.

    There are at least `samples` raw samples. Stack 0 has every feature on but `tma.swizzle_96b`. With `ceilings`,
    each stack has the benchmarks that ops are held against.
    """
    home = Path(home)
    path = _write_watchlist(home, url, ops)
    with database.connect(home) as db:
        filler = _Filler(watchlist.load(path))
        filler.runs(max(3, stacks * 5))
        rows = {name: sources.add(db, name, source) for name, source in filler.watchlist.sources.items()}
        for row in rows.values():
            row.last_success = filler.now
        filler.releases(rows, releases, url)
        for number in range(stacks):
            filler.stack(number, -(-samples // (stacks * SAMPLES_PER_TIMING)))
            if ceilings:
                filler.ceilings(number)
        filler.compiles()
        for table in schema.Base.metadata.sorted_tables:
            if filler.rows[table.name]:
                told = {"noticed": True} if "noticed" in table.columns else {}
                db.execute(insert(table), [told | row for row in filler.rows[table.name]])
                if locks.is_shared(db.get_bind()) and table.autoincrement_column is not None:
                    sequence = func.pg_get_serial_sequence(table.name, "id")  # the rows came with their own ids
                    db.execute(select(func.setval(sequence, len(filler.rows[table.name]))))
        db.commit()
    return path


def _write_watchlist(home, url, ops):
    bundled = yaml.safe_load((Path(__file__).parents[2] / "watchlist.yaml").read_text())
    packages = watchlist.Watchlist.model_validate(bundled)
    for name, source in bundled["sources"].items():
        if url:
            source["url"] = f"{url}/{name}"
        else:
            (home / "wheels" / name).mkdir(parents=True, exist_ok=True)
            source = {"kind": "folder", "package": packages.package_of(name), "path": f"wheels/{name}"}
        source.pop("since", None)
        bundled["sources"][name] = source | ({"try": False} if source["kind"] in ("index", "folder") else {})
    home.mkdir(parents=True, exist_ok=True)
    (path := home / "watchlist.yaml").write_text(yaml.safe_dump(bundled | {"ops": list(ops)}, sort_keys=False))
    return path


class _Filler:
    def __init__(self, watched):
        self.watchlist, self.now, self.rng = watched, schema.now(), random.Random(0)
        self.rows = defaultdict(list)
        self.features = {name: feature for name, feature in watched.features.items() if "*" not in name}
        self.features["tma.swizzle_96b"] = watched.features["tma.swizzle_*"]

    def add(self, table, **row):
        rows = self.rows[table]
        rows.append({"id": len(rows) + 1} | row if table not in ("flags", "inspections") else row)
        return len(rows)

    def runs(self, count):
        for number in range(count):
            at, failed = self.now - timedelta(hours=8 * (count - number)), number % 50 == 1
            run = self.add(
                "runs",
                command="check",
                python="/usr/bin/python3",
                trigger="schedule",
                started=at,
                finished=at + timedelta(minutes=4),
                status="failed" if failed else "done",
                error=f"the stack can't be looked at: {HOSTILE}" if failed else None,
            )
            for line in range(30):
                self.add("logs", run_id=run, text=f"Probing features ({line})", at=at)
            title = HOSTILE if failed else f"kernelgate.softmax flipped to one_pass in run {run}"
            self.add("notices", kind="regression" if failed else "flip", title=title, text=title, at=at, run_id=run)

    def releases(self, rows, count, url):
        names = [name for name in rows if name not in ("torch-pulls", "nvidia-blog")]
        each = -(-count // len(names))
        for step, name in itertools.islice(itertools.product(range(each), names), count):
            package, at = self.watchlist.package_of(name), self.now - timedelta(days=each - step)
            stable, nightly = f"{3 + step // 20}.{step % 20}.0", "nightly" in name
            version = f"{3 + each // 20}.{each % 20}.0.dev{at:%Y%m%d}" if nightly else stable
            has_wheel = name in ("cuda", "nvrtc", "torch", "triton", "nccl-wheels") or nightly
            filename = f"{package.replace('-', '_')}-{version}-py3-none-any.whl"
            release = self.add(
                "releases",
                source_id=rows[name].id,
                version=version,
                channel="nightly" if nightly else "stable",
                builds=[],
                yanked=step % 97 == 96,
                withdrawn=False,
                published=at,
                first_seen=at,
                url=f"https://example.org/{name}/{version}",
                wheel={"filename": filename, "location": f"{url or ''}/files/{filename}"} if has_wheel else None,
            )
            if has_wheel or name == "cutlass":
                self.add("events", release_id=release, kind="new", at=at)
            if has_wheel:
                self._inspection(release, package, step, each)
                if step and (step % 4 == 0 or step == each - 1):
                    self._attempt(package, version, at, regression=step % 3 == 0)
            elif "notes" in name or name == "cutlass":
                self._post(rows[name].id, version, at)

    def _inspection(self, release, package, step, each):
        package_of = self.watchlist.package_of
        symbols = [
            f.symbol for f in self.features.values() if f.symbol and f.source and package_of(f.source) == package
        ]
        first = {symbol: at * 7 % each for at, symbol in enumerate(symbols)}
        self.add(
            "inspections",
            release_id=release,
            subjects={symbol: step >= first[symbol] for symbol in symbols},
            against=f"{3 + (step - 1) // 20}.{(step - 1) % 20}.0" if step else None,
            added=[s for s in symbols if step == first[s]] + [f"new_{step}_{n}" for n in range(60)] if step else [],
            removed=[f"old_{step}_{n}" for n in range(5)] if step else [],
        )

    def _post(self, source, version, at):
        mention = self.rng.choice([phrase for feature in self.features.values() for phrase in feature.mentions])
        lines = [f"Adds {mention}. {HOSTILE}", *(" ".join(self.rng.choices(_WORDS, k=14)) for _ in range(40))]
        about = {"key": f"v{version}", "title": f"Release notes {version}", "url": f"https://example.org/v{version}"}
        self.add("posts", source_id=source, text="\n".join(lines), published=at, **about)

    def _attempt(self, package, version, at, regression):
        label, old = f"{package}=={version}", stack_id(0)
        speed = {"op": "kernelgate.softmax", "case": next(iter(CASES)), "before": "one_pass", "after": "one_pass"}
        findings = [Finding("same", old, feature=name, before="supported", after="supported") for name in self.features]
        findings += [
            Finding("gained", old, feature="tma.swizzle_96b", before="absent", after="supported"),
            Finding("faster", old, **speed, before_microseconds=120.0, microseconds=100.0, speedup=1.2),
        ]
        if regression:
            findings.append(Finding("lost", old, feature="triton.tma", before="supported", after="crashed"))
        described = {"description": {"gpu": "NVIDIA H200"}, "installed_loaded": {}, "loaded": {}}
        compared = [{"installed": old, "candidate": stack_id(3), **described}]
        details = Verdict(label, "/usr/bin/python3", {package: ("3.0.0", version)}, compared, findings).entry()
        fields = {"candidate": label, "against": old, "ops": [], "wheel": "", "status": "tried", "reason": ""}
        self.add("attempts", run_id=1 + len(self.rows["attempts"]) // 12, details=details, at=at, **fields)

    def stack(self, number, timings):
        gpu, at = list(_GPUS)[number % 3 + (number % 10 == 9)], self.now - timedelta(days=number)
        description = {"gpu": gpu, "capability": _GPUS[gpu], "size": "132 SMs", "driver": "580.65"}
        description |= {"torch": f"2.{11 + number % 4}.0", "triton": f"3.{6 + number // 4}.0"}
        self.add(
            "stacks",
            id=stack_id(number),
            description=description,
            catalogue=self._catalogue(),
            last_seen=at,
            published=at,
            loaded={name: description[name] for name in ("torch", "triton")},
            candidate=f"triton=={description['triton']}" if number % 4 == 3 else None,
        )
        about = {"stack_id": stack_id(number), "run_id": max(1, len(self.rows["runs"]) - number), "at": at}
        evidence = {**about, "version": "v1", "output": "", "details": {}}
        on = set()
        for name in self.features:
            status = "supported"
            if number or name == "tma.swizzle_96b":
                others = ["absent", "unsupported", "emulated", "unknown", "declared", "crashed"]
                status = self.rng.choices(["supported", *others], [60, 15, 15, 4, 3, 2, 1])[0] if number else "absent"
            reason = HOSTILE if status == "crashed" else "it ran, and gave the right answer" * (status == "supported")
            self.add("probes", **evidence | {"output": "ptxas info\n" * 20}, name=name, status=status, reason=reason)
            self._flag(about, name, status == "supported", f"{status}: {reason}")
            on |= {name} if status == "supported" else set()
        for op, variants in OPS.items():
            usable = [variant for variant in variants if on >= set(NEEDS.get(variant, []))]
            self._flag(about, op, dict.fromkeys(CASES.values(), usable[0]) if usable else {}, "it is faster")
        contests = [(op, variant, case) for op, variants in OPS.items() for variant in variants for case in CASES]
        for op, variant, case in contests:
            fields = {"name": op, "variant": variant, "case": case, "bucket": CASES[case]}
            self.add("checks", **evidence, **fields, status="right", reason="")
        rounds = itertools.chain(["trial"] * 3, ["rerun"], itertools.repeat("bench"))
        plan = ((purpose, *contest) for purpose in rounds for contest in contests)
        for purpose, op, variant, case in itertools.islice(plan, max(timings, 4 * len(contests))):
            self._timing(evidence, purpose, op, variant, "baseline", case, OPS[op][variant])
        self._timing(evidence, "bench", "stack.graph", "graph", "eager", "100 launches", 5)

    def ceilings(self, number):
        about = {"stack_id": stack_id(number), "run_id": 1, "at": self.now, "version": "v1", "output": ""}
        for name, work in (("stack.copy", {"bytes": 9e8 + 1e7 * number}), ("stack.matmul", {"flops": 13e10})):
            self._timing(about, "bench", name, "torch", "torch", "large", 1, work)

    def _catalogue(self):
        same = {"version": "v1", "packages": {}}
        features = [{"name": name, "symbol": f.symbol, "run": None, **same} for name, f in self.features.items()]
        ops = [
            {"name": op, "digest": "0" * 16, "files": [], "cases": [{"label": case} for case in CASES], **same}
            | {"variants": [{"name": variant, "requires": NEEDS.get(variant, [])} for variant in variants]}
            for op, variants in OPS.items()
        ]
        return Catalogue(features=features, ops=ops).model_dump()

    def _flag(self, about, name, value, reason):
        self.add("flags", stack_id=about["stack_id"], name=name, version="v1", value=value, basis={})
        changes = [(b, "baseline", v) for b, v in value.items()] if isinstance(value, dict) else [(None, False, value)]
        for bucket, old, new in changes:
            if new:
                self.add("flips", **about, flag=name, bucket=bucket, old=old, new=new, taken_back=False, reason=reason)

    def _timing(self, evidence, purpose, op, variant, rival, case, speedup, work=None):
        def blocks(count):
            times = (200, 200 / speedup, 200 / speedup, 200)
            return [
                {"order": "ABBA", "microseconds": [round(t * self.rng.gauss(1, 0.004), 3) for t in times]}
                for _ in range(count)
            ]

        details = {"blocks": blocks(40), "eager_blocks": blocks(12), "steady": True, "clocks": []}
        details |= work or ({"flops": 10**11} if op.endswith("matmul") else {"bytes": 4 * 10**8})
        summary = dataclasses.asdict(pairing.summarise(details["blocks"], details["eager_blocks"]))
        fields = {"name": op, "purpose": purpose, "variant": variant, "rival": rival, "case": case, "pairing": summary}
        self.add("timings", **evidence | {"details": details}, **fields, status="done", reason="")

    def compiles(self):
        releases = {"triton": ["3.6.0", "3.7.1"], "nvrtc": ["13.0.88", "13.2.86"]}
        for name, arch in itertools.product(list(self.features)[::2], self.watchlist.architectures):
            toolchain = "triton" if name.startswith("triton.") else "nvrtc"
            for release in releases[toolchain]:
                status = "unsupported" if arch == "sm_80" else "compiles"
                about = {"toolchain": toolchain, "release": release, "loaded": {toolchain: release}, "arch": arch}
                fields = {"name": name, "version": "v1", "status": status, "reason": "(compiled, not run)"}
                self.add("compiles", run_id=1, output="", at=self.now, **about, **fields)


@contextlib.contextmanager
def statements():
    """The SQL that this process runs meanwhile."""
    found = []

    def note(connection, cursor, statement, *_):
        found.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield found
    finally:
        event.remove(Engine, "before_cursor_execute", note)


@contextlib.contextmanager
def client_of(service, token=None):
    """A client of the real web server, in this process. The service isn't started, so it runs nothing."""
    with server.listen("127.0.0.1", 0, token) as listener:
        running = uvicorn.Server(server.config_for(create_app(service, token)))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            with httpx.Client(base_url=server.address_of(listener), timeout=120, trust_env=False) as client:
                yield client
        finally:
            running.should_exit = True
            thread.join()


def service_on(home, **sizes):
    """A service on a newly filled store, whose own stack is the first."""
    return service_at(home, fill(home, **sizes), [stack_id(0), "s1-the-cpu"])


@contextlib.contextmanager
def service_at(home, watchlist_path, own_stacks):
    with mock.patch.dict(os.environ, KERNELGATE_HOME=str(home)), contextlib.closing(Service(watchlist_path)) as service:
        service.own_stacks = own_stacks
        yield service
