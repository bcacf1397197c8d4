"""The parts of the public interface that are seen by running it: each command's JSON, the routes, and metrics.

The commands, their workers, the candidates and the store are real. Only the measuring is played, since a stack with
the real torch would take minutes.
"""

import json
import re
from unittest import mock

from helpers import Upstream
from lab import BARE_TORCH
from prometheus_client.parser import text_string_to_metric_families
from released import declared
from released.machine import example_machine

from kernelgate.service.core import contests
from kernelgate.service.pipeline.upgrades import paired_timing

# A variant gives its microseconds, or None for a wrong answer.
TORCH = f"""{BARE_TORCH}
from kernelgate.flags.lookup import registry
from kernelgate.worker.tasks import TASKS

def took(task, side):
    return registry[task["op"]].function(task[side])()

def check(context, task):
    status = "right" if took(task, "variant") else "wrong"
    return {{"status": status, "bucket": task.get("bucket") or "all", "details": {{"stressed": {{"zeros": 1}}}}}}

def time(context, task):
    a, b = took(task, "rival"), took(task, "variant")
    blocks = [{{"order": "ABBA", "microseconds": [a, b, b, a]}}] * 12
    return {{"details": {{"blocks": blocks, "eager_blocks": blocks, "bytes": 1, "flops": 1}}}}

def sample(context, task):
    return {{"details": dict.fromkeys(("microseconds", "eager_microseconds"), took(task, "variant"))}}

TASKS.update(check=check, time=time, sample=sample)
"""
OPS = """
    import torch, triton, kernelgate

    op = kernelgate.op(cases=[{}], inputs=lambda device: ())
    new = hasattr(triton, "new")

    @op
    def rises(n=1):
        return 100

    rises.variant("fast")(lambda n=1: 10 if new else 50)
    rises.variant("mended")(lambda n=1: 200 if new else None)
    rises.variant("gated", requires=["t.never"])(lambda n=1: 1)

    @op
    def falls():
        return 100

    falls.variant("fast")(lambda: 80 if new else 50)
    falls.variant("risky")(lambda: None if new else 200)
"""
WATCHLIST = """
    sources:
      triton: {kind: index, package: triton}
      blog: {kind: blog, url: "%s/blog"}
      down: {kind: feed, url: "%s/down"}
    families: {all: ["triton.*"]}
    features:
      t.old: {source: triton, symbol: triton.old}
      t.new: {source: triton, symbol: triton.new, mentions: [news], actions: [Use it]}
      t.never: {symbol: triton.never}
    ops: [mine]
"""
POST = """<feed xmlns="http://www.w3.org/2005/Atom"><entry><id>%s</id><title>Some news</title>
    <link href="http://example.org/%s"/></entry></feed>"""
RECORDED = {"op": "mine.rises", "device": "", "bucket": "two", "call": "recorded n=2", "problem": "", "calls": 1}
SIGNED = ("--who", "on call", "--why", "a test")

# Their keys are data, such as the names of flags or packages.
MAPS = re.compile(
    r"\.(description|(installed_)?loaded|flags(\.\*)?|value|by_evidence|reasons|changed|added|removed|stacks|components"
    r"|basis|packages|fallbacks|stressed)$|report \.stacks\.\*$"
    r"|^file flags.json \.pins(\.\*\.(off|baseline))?$|\.(earlier|limits)(\.\*)?$"
)
FINDINGS = re.compile(r"\.(broken|lost|wrong|slower|larger|gained|fixed|faster|same|unanswered)\[]$")


def describe(found, folder):
    with example_machine(folder, TORCH) as machine, Upstream() as upstream:
        with mock.patch.object(contests, "PROCESSES", 1), mock.patch.object(paired_timing, "PROCESSES", 1):
            stack = _commands(found, machine, upstream)
        with machine.api(stack) as client:
            _service(found, client)
            _json(found, "json flags pull ", machine.ask("flags", "pull", client.base_url, "--output", "pulled.json"))


def _commands(found, machine, upstream):
    def run(command, *args, code=0, keyed=False):
        answer = machine.ask(*command.split(), *args, code=code)
        _json(found, f"json {command} ", {"*": answer.popitem()[1]} if keyed else answer)
        return answer

    run("init", "starter")
    run("init", "starter")
    machine.write("mine.py", OPS)
    machine.watch(WATCHLIST % (upstream.url, upstream.url))
    machine.write("home/recorded/1.json", json.dumps({"format": 1, "calls": [RECORDED]}))
    upstream.serve("/blog", POST % (1, 1))
    run("poll")
    upstream.serve("/blog", POST % (2, 2))
    machine.publish("triton", "2.0", "def new(): ...")
    stack = run("check")["stacks"][0]["id"]

    run("sources")
    run("releases", "triton")
    run("features")
    run("probe", "t.old")
    run("bench", "rises")
    run("stress", "rises", code=1)
    run("has", "triton==2.0", "triton.new", keyed=True)
    run("diff", "triton==1.0", "triton==2.0")
    machine.write("code/uses.py", "import triton\ntriton.old()\ntriton.neither()")
    run("scan", "code", "--from", "triton==1.0", "--to", "triton==2.0", code=1)
    machine.publish("demo", "1.0", "def a(): ...\ndef b(): ...\ndef c(): ...")
    machine.publish("demo", "2.0", "def a(): raise OSError\ndef b(x): ...")
    machine.write("code/more.py", "import demo\ndemo.a()\nif hasattr(demo, 'c'): demo.c()")
    run("diff", "demo==1.0", "demo==2.0", "--find-links", "wheels")
    run("scan", "code", "--from", "demo==1.0", "--to", "demo==2.0", "--find-links", "wheels", code=1)
    run("try", "triton==2.0", "--", "python -c 'from triton import old'", code=1)
    run("tune", "--", "python -c pass")
    machine.publish("torch", "2.0", "raise ImportError")
    run("try", "torch==2.0", code=1)  # check's own candidate has given every other kind of finding
    machine.publish("triton", "1.1", "def old(): ...")
    machine.publish("triton", "1.2", requires=["unpublished"])
    run("bisect", "triton==1.0", "triton==2.0", "--feature", "t.new")
    run("probe --arch", "sm_90a", "triton.kernel", "--offline")
    run("matrix")

    run("flags rollback", "falls", *SIGNED)
    run("flags unpin", "falls", *SIGNED)
    run("flags pin", "t.old", "off", *SIGNED)
    run("flags pin", "rises", "fast", "--bucket", "all", *SIGNED)
    run("flags")
    run("flags history")
    run("explain", "t.old")
    run("explain", "rises")
    run("report")
    run("flags export", "--output", "flags.json")
    _json(found, "file flags.json ", json.loads(machine.command("flags", "export")))
    return stack


def _service(found, client):
    declared.routes(found, client.get("/openapi.json").json())
    verdict = client.get("/api/v1/verdicts/1").json()["details"]  # which the schema leaves open
    _json(found, "route /api/v1/verdicts/{id} GET reply .details ", verdict)
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if family.name.startswith("kernelgate_") and not family.name.endswith("_created"):
            labels = {f"label {label}" for sample in family.samples for label in sample.labels}
            found.add(f"metric {family.name}", family.type, *labels)


def _json(found, name, value):
    if FINDINGS.search(name) and isinstance(value, dict):
        found.add(name, "a finding")
        name = "json finding "
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    found.add(name.strip(), *([] if value is None else [kinds[type(value)]]))
    if isinstance(value, list):
        for item in value:
            _json(found, f"{name}[]", item)
    elif isinstance(value, dict) and not name.endswith(".details"):  # each probe and trial has a form of its own
        for key, inner in value.items():
            _json(found, f"{name}.{'*' if MAPS.search(name) else key}", inner)
