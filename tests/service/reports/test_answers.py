"""One answer for each release, in the report, alerts and the API."""

import contextlib
import json
import os
import re
from datetime import timedelta
from xml.etree import ElementTree

import pytest
from answered import HOSTILE, LOST, WATCHLIST, Store, feature, kernel, line, scanned, workload
from databases import _either  # noqa: F401 (a fixture)
from filled import client_of
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from seeded import examples
from sqlalchemy import select

from kernelgate.service.pipeline.upgrades import verdict_markdown, verdict_text
from kernelgate.service.pipeline.upgrades.verdict import Verdict
from kernelgate.service.reports import digest, digest_text
from kernelgate.service.reports.alerts import notices, wording
from kernelgate.service.reports.queries import stacks, upgrades, verdicts
from kernelgate.service.scheduler.service import Service
from kernelgate.service.store import attempts
from kernelgate.service.store.schema import EventRow, NodeRow, NoticeRow, StackRow, now
from kernelgate.service.workspace import open_workspace


@pytest.fixture
def workspace(project, monkeypatch):
    monkeypatch.setenv("KERNELGATE_HOME", str(project.home))
    with open_workspace(project.write("watchlist.yaml", WATCHLIST)) as workspace:
        yield workspace


@pytest.fixture
def store(workspace):
    return Store(workspace)


def outcomes(workspace):
    return {one.candidate: one.outcome for one in upgrades.answers(workspace, upgrades.in_use(workspace.db))}


def report(workspace):
    return digest_text.markdown(digest.gather(workspace, digest.start_of("30d")))


def sent(workspace):
    notices.collect(workspace)
    rows = workspace.db.scalars(select(NoticeRow).filter_by(to_send=True).where(NoticeRow.kind != "source")).all()
    for row in rows:
        row.to_send = False
    return rows


def test_the_report_gives_the_decision_first_and_then_the_reasons_by_name(store, project):
    store.of_each_kind()
    text = project.run("report").stdout
    assert text.startswith(
        "# Can we upgrade?\n\n**Yes, to triton 3.7.1. Not to triton 3.9.0. Not known yet for 2 releases.**\n\n"
        "- **Wait** `triton 3.9.0`: it breaks 2 lines in kernels/attention.py, kernels/scan.py;"
    )
    in_order = ["`kernels/attention.py:41`", "q = tl.make_block_ptr(Q", "test_causal", "E       NotImplementedError"]
    in_order += ["12.1 s → 14.0 s", "410 MB → 812 MB", "### Features lost", "`triton.unsafe_gain`", "`mine.softmax"]
    in_order += ["Covered: 120 source files, the workloads “tests”, “train” (214 tests)", "## **Upgrade** triton 3.7.1"]
    assert [text.index(part) for part in in_order] == sorted(text.index(part) for part in in_order)
    assert all(f"- `{name}`" in text for name in LOST)
    assert "tirton" not in text + json.dumps(project.json("report"))
    assert "withdrawn_gain" not in text and "mine.noise" not in text and "None." not in text


def test_no_line_of_the_report_is_long(store, workspace):
    names = [f"family.feature_number_{number}" for number in range(150)]
    store.tried("triton==3.9.0", *(feature("lost", name) for name in names[:60]), code=scanned(line(source="x" * 9999)))
    store.release("torch", "2.12.0")
    store.attempt("torch==2.12.0", "failed", {}, "because it depends on something that is nowhere, " * 80)
    for name in names:
        store.flip(name, None, False, True)
        store.flip("mine.op", name, "baseline", "fused", "it is faster, " * 60)
    text = report(workspace)
    assert max(map(len, text.splitlines())) <= 200 and len(text.splitlines()) < 200
    assert all(f"`{name}`" in text for name in names) and "runs `fused` in 150 buckets" in text


def test_only_a_flip_that_is_in_force_is_a_change(store, workspace):
    store.flip("mine.kept", "all", "baseline", "fused")
    store.flip("mine.rerun", "all", "baseline", "fused", "taken back: 0.80×", taken_back=True)
    store.flip("mine.held", "all", "baseline", "fused", pin="held")
    store.flip("mine.undone", "all", "baseline", "fused")
    store.flip("mine.undone", "all", "fused", "baseline")
    store.add(StackRow(id="s1-c", description={"gpu": "X"}, loaded={}, catalogue={}, last_seen=now(), candidate="x==2"))
    store.flip("mine.candidate", "all", "baseline", "fused", stack_id="s1-c")
    changes, _, taken_back = report(workspace).partition("## Tried, and taken back")
    assert re.findall(r"mine\.\w+", changes) == ["mine.kept"]
    assert re.findall(r"mine\.\w+", taken_back) == ["mine.rerun"] and "→" not in taken_back


@pytest.mark.usefixtures("either")
def test_the_report_alerts_and_the_api_give_the_same_answers(store, workspace):
    store.of_each_kind()
    assert outcomes(workspace) == {
        "triton==3.9.0": "wait",
        "triton==3.7.1": "upgrade",
        "torch==2.12.0": "unfinished",
        "einops==0.9.0": "untried",
        "triton==3.8.0": "withdrawn",
        "triton==3.6.0": "installed",
    }
    reported = digest.gather(workspace, digest.start_of("30d"))["upgrades"]
    summaries = {one["candidate"]: one["summary"] for one in reported}
    assert summaries["triton==3.8.0"] == "Wait: it was withdrawn."
    with contextlib.closing(Service(workspace.loaded.path)) as service, client_of(service) as client:
        assert client.get("/api/v1/upgrades").json()["items"] == reported
        assert client.get("/api/v1/upgrades", params={"stack": "s1-none"}).status_code == 404
        listed = {one["candidate"]: one for one in client.get("/api/v1/verdicts").json()["items"]}
        for one in (one for one in reported if one["verdict"]):
            assert listed[one["candidate"]]["answer"] == one["answer"]
            assert client.get(f"/api/v1/verdicts/{listed[one['candidate']]['id']}").json() == one["verdict"]
    alerts = {row.title.split()[1].rstrip("."): row for row in sent(workspace)}
    assert alerts.keys() == {f"triton==3.{minor}" for minor in ("6.0", "7.1", "8.0", "9.0")}
    for candidate, row in alerts.items():
        word, _, why = summaries[candidate].partition(": ")
        assert row.title.startswith(f"{word}: {candidate}") and why[1:15] in row.title
    body = wording.message([alerts["triton==3.9.0"]]).body
    assert all(part in body for part in ("attention.py:41", "test_causal", "812 MB", LOST[0], "Covered: 120"))


def test_a_release_that_is_withdrawn_after_it_passed_is_an_alert(store, workspace):
    release = store.release("triton", "3.7.1")
    store.tried("triton==3.7.1", feature("gained", "triton.topk"))
    assert [row.kind for row in sent(workspace)] == ["verdict"]
    release.yanked = True
    store.add(EventRow(release_id=release.id, kind="yanked"))
    [row] = sent(workspace)
    assert (row.title, row.text[:5]) == ("triton 3.7.1 was yanked", "Wait:")
    assert upgrades.decision(upgrades.answers(workspace, upgrades.in_use(store.db))).startswith("There is no newer")


def test_lines_that_break_are_told_once_even_of_a_release_that_was_not_run(store, workspace):
    for number, told in ((41, ["regression"]), (57, [])):
        store.attempt("triton==3.9.0", "deferred", {"code": scanned(line(number=number))}, "it is a day old")
        assert [row.kind for row in sent(workspace)] == told
        assert outcomes(workspace) == {"triton==3.9.0": "wait"}
    store.attempt("triton==3.9.0", "deferred", {"code": scanned()}, "it is a day old")
    assert (outcomes(workspace), sent(workspace)) == ({"triton==3.9.0": "unfinished"}, [])


def test_a_regression_stands_until_what_showed_it_is_run_again(store, workspace):
    def after(*findings, **more):
        store.tried("triton==3.9.0", *findings, **more)
        return outcomes(workspace)["triton==3.9.0"]

    passed = workload("same", "tests", "exit", "0", "0")
    assert after(ops=["mine.a"]) == "unfinished"
    assert after(passed, left_out=["train"]) == "unfinished"
    assert after(passed) == "upgrade"
    assert after(ops=["mine.a"]) == "upgrade"
    assert after(kernel("slower", "mine.a", 0.5), ops=["mine.a"]) == "wait"
    assert after(ops=["mine.b"]) == "wait"
    assert after(workload("broken", "tests", "exit", "0", "1")) == "wait"
    assert after() == "wait"
    store.attempt("triton==3.9.0", "failed", {}, "the network is down")
    assert outcomes(workspace)["triton==3.9.0"] == "wait"
    assert after(passed) == "upgrade"
    assert after(workload("broken", "command", "exit", "0", "1")) == "wait"
    assert after(passed) == "wait"
    assert after(workload("same", "command", "exit", "0", "0")) == "upgrade"


def test_a_release_is_no_upgrade_once_it_or_a_later_one_is_installed(store, workspace):
    for version in ("0.7.0", "0.9.0", "1.0", "1.1"):
        store.tried(f"einops=={version}")
    store.stack.catalogue = {"installed": {"einops": "1.0"}}
    expected = {"0.7.0": "older", "0.9.0": "older", "1.0": "installed", "1.1": "upgrade"}
    assert outcomes(workspace) == {f"einops=={version}": outcome for version, outcome in expected.items()}

    description = store.stack.description | {"triton": "3.9.0"}
    store.add(StackRow(id="s1-next", description=description, loaded={}, catalogue={}, last_seen=now()))
    assert outcomes(workspace) == {} and "## Tried on earlier stacks" in report(workspace)


def test_the_newest_release_keeps_its_answer_however_long_ago_it_was_tried(store, workspace):
    for version in ("3.7.1", "3.9.0"):
        store.release("triton", version)
        store.tried(f"triton=={version}").at = now() - timedelta(days=90)
    assert outcomes(workspace) == {"triton==3.9.0": "upgrade"}


def test_a_verdict_that_an_earlier_release_stored_has_an_answer(store):
    row = store.tried("triton==3.9.0", feature("lost", "triton.tma"))
    added = ("answer", "larger", "covered", "unfinished", "workloads", "left_out", "code")
    row.details = {key: value for key, value in row.details.items() if key not in added}
    assert verdicts.page(store.db).items[0].answer == "wait"
    assert verdicts.one(store.db, row.id).summary == "Wait: it loses triton.tma."


@pytest.mark.usefixtures("either")
def test_what_is_kept_of_verdicts_follows_every_kind_of_change(store):
    def answers():
        listed = verdicts.page(store.db).items
        assert [verdicts.one(store.db, one.id).answer for one in listed] == [one.answer for one in listed]
        return [one.answer for one in listed]

    release = store.release("triton", "3.9.0")
    assert answers() == []
    store.tried("triton==3.9.0")
    assert answers() == ["upgrade"]
    release.yanked = True
    put_off = store.attempt("torch==2.14.1", "deferred", {})
    assert answers() == ["unfinished", "wait"]
    attempts.add_details(store.db, put_off, put_off.run_id, {"code": scanned(line("a.py", 1))})
    release.yanked = False
    assert answers() == ["wait", "upgrade"]


@pytest.mark.usefixtures("either")
def test_the_kept_list_of_stacks_follows_every_kind_of_change(store):
    store.db.commit()
    assert stacks.every(store.db)[0] is stacks.every(store.db)[0]
    for name, value in {"candidate": "torch==3", "description": {"cpu": "x"}, "last_seen": now()}.items():
        setattr(store.stack, name, value)
        assert getattr(stacks.every(store.db)[0], name) == value
    node = {"cluster": "c", "name": "n", "address": "", "gpus": 1, "present": True, "last_seen": now()}
    store.add(NodeRow(stack_id=store.stack.id, **node))
    assert stacks.every(store.db)[0].nodes == ["n"]
    assert [stacks.every(store.db, [own])[0].own for own in (store.stack.id, "another")] == [True, False]


def test_a_workload_that_gave_no_answer_is_shown_with_its_output(store, workspace):
    more = {"reason": "it fails on both stacks", "output": "KeyError: 'DATA'", "reproduce": "python train.py"}
    store.tried("triton==3.9.0", workload("unanswered", "train", "exit", "1", "1", **more))
    text = report(workspace)
    assert "**Unfinished** `triton 3.9.0`: train: it fails on both stacks." in text
    assert "KeyError: 'DATA'" in text.partition("### Not answered")[2]


def test_a_name_that_is_not_unicode_stops_no_view(store, workspace, project):
    name = os.fsdecode(b"caf\xe9.py")
    failed = workload("broken", "tests", "test", "passed", "failed", test=name, reason=name, reproduce=name)
    store.tried("triton==3.9.0", failed, code=scanned(line(name, source=name, hint=name)))
    assert ".py:41" in project.run("report").stdout and ".py:41" in sent(workspace)[0].text
    with contextlib.closing(Service(workspace.loaded.path)) as service, client_of(service) as client:
        for path in ("/api/v1/upgrades", "/api/v1/verdicts/1", "/verdicts/1"):
            assert "py:41" in client.get(path).raise_for_status().text


def test_source_and_output_stay_text(store, workspace, project):
    store.of_each_kind()
    page = project.run("report", "--format", "html").stdout
    assert page.count("``` &lt;script&gt;alert(1)&lt;/script&gt; [x](http://example.org) @everyone") == 2
    assert not re.search(r"<script|<a |<img|<link|\x1b|\u202e|<h1>end", page)
    [verdict] = [one for one in verdicts.latest(store.db, digest.start_of("1d")) if one.candidate == "triton==3.9.0"]
    failures = [one.text or "" for one in ElementTree.fromstring(verdict_text.junit(verdict.details)).iter("failure")]
    assert len(failures) == 10 and sum("<script>" in text for text in failures) == 2
    store.tried("einops==0.9.0", workload("broken", "tests", "exit", "0", "1", reason=HOSTILE))
    message = wording.message(sent(workspace)[-1:])
    assert "everyone" in message.body and not re.search(r"[<@`\x1b\u202e]|://", message.title + message.body)


_PIECES = st.sampled_from(["\n", "\r", " ", "    ", "`", "```", "~~~", "# ", "- ", "1. ", "> ", "<b>", "*a*", "[a](b)",
                           "---", "===", "|", "\\", "word " * 21, "<http://a.b>", "&amp;"])  # fmt: skip


@examples(100)
@given(st.lists(_PIECES, max_size=12).map("".join))
def test_outside_text_adds_no_markup(text):
    def shape(words):
        more = {"test": f"t{words}", "reason": f"r{words}", "output": f"o{words}", "reproduce": f"c{words}"}
        failed = workload("broken", "tests", "test", "passed", "failed", **more)
        code = scanned(line(f"p{words}", source=f"s{words}", hint=f"h{words}")) | {"error": words}
        source = verdict_markdown.markdown(Verdict("x==1", "", {}, findings=[failed], code=code).entry())
        tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
        kinds = (token.type for block in tokens for token in (block, *(block.children or ())))
        return [kind for kind in kinds if kind not in ("text", "softbreak")]

    assert shape(f"{text}.") == shape("plain")
