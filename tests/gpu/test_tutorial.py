"""The tutorial's op on a Hopper GPU, from the files on its page. Run this by itself: trials wait for an idle GPU."""

import json
import sys

from helpers import Project
from tutorial import FILES

HIDDEN = "x=cuda:bfloat16[32768x4096] weight=cuda:bfloat16[4096] eps=1e-06"
HEADS = "x=cuda:bfloat16[32768x32x128] weight=cuda:bfloat16[128] eps=1e-06"


def check(project):
    report = project.json("check", "--offline")
    shown = {key: report[key] for key in ("probes", "trials", "flips", "benchmarks", "skipped")}
    print(json.dumps(shown, indent=1))
    return report, {flip["bucket"]: flip["new"] for flip in report["flips"] if not flip["taken_back"]}


def model(project, **environment):
    """It also compares each call's answer with the baseline's."""
    return dict(map(str.split, project.execute(sys.executable, "model.py", **environment).stdout.splitlines()))


def test_the_faster_variant_is_promoted_for_the_ops_case_and_then_for_a_recorded_shape(tmp_path):
    project = Project(tmp_path)
    for name, text in FILES.items():
        project.write(name, text)

    first, promoted = check(project)
    recording = model(project, KERNELGATE_RECORD="1")
    second, promoted_next = check(project)
    afterwards = model(project)

    assert [(probe["feature"], probe["status"]) for probe in first["probes"]] == [("fastnorm.rsqrt", "supported")]
    assert {row["status"] for row in first["trials"] + second["trials"] if row["kind"] == "check"} == {"right"}
    # The two are close on a row that fits in the cache. On narrow rows, only one packs several into a block.
    assert promoted.get(HIDDEN) in ("one_pass", "two_pass")
    assert recording == {"hidden": promoted[HIDDEN], "heads": "baseline"}
    assert {row["case"] for row in second["trials"]} == {"recorded x=bfloat16[32768x32x128] weight=bfloat16[128]"}
    assert promoted_next == {HEADS: "one_pass"}
    assert afterwards == {"hidden": promoted[HIDDEN], "heads": "one_pass"}
