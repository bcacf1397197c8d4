"""The REST API, over HTTP."""

import json
import subprocess
from urllib.parse import quote
from xml.etree import ElementTree

import feedparser
import pytest
from filled import CASES, HOSTILE, client_of, service_on, stack_id, statements
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select

from kernelgate.flags import file, paths
from kernelgate.service.reports.queries import probes, releases, stacks
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import InspectionRow, NoticeRow, ProbeRow, ReleaseRow, SourceRow, StackRow, now

OWN, SIGNED = stack_id(0), {"who": "on call", "why": "an incident"}
LISTS = "sources releases verdicts features stacks probes compiles benchmarks flags flips runs notices"
LISTS = [*LISTS.split(), "runs/1/logs"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """For the tests that change nothing."""
    with service_on(tmp_path_factory.mktemp("home"), releases=170) as service, client_of(service) as client:
        yield service, client


@pytest.fixture
def api(served):
    return served[1]


@pytest.fixture
def changing(home):
    with service_on(home, stacks=2, samples=0) as service, client_of(service) as client:
        yield service, client


def get(client, path, **params):
    reply = client.get(f"/api/v1/{path}", params=params or None)
    assert reply.status_code == 200, reply.text
    return reply.json()


def items(client, path, **params):
    return get(client, path, limit=500, **params)["items"]


def post(client, path, status=200, **body):
    reply = client.post(f"/api/v1/{path}", json=SIGNED | body)
    assert reply.status_code == status, reply.text
    return reply.json()


@pytest.mark.parametrize("path", LISTS)
def test_pages_join_up(api, path):
    whole = get(api, path, limit=500)
    assert 4 <= whole["total"] == len(whole["items"])
    size = whole["total"] // 3
    parts = [get(api, path, limit=size, offset=offset) for offset in range(0, whole["total"] + size, size)]
    assert [item for part in parts for item in part["items"]] == whole["items"]
    assert {part["total"] for part in parts} == {whole["total"]}
    assert parts[-1]["items"] == []


@pytest.mark.parametrize("path", LISTS)
def test_a_list_makes_few_queries_and_starts_nothing(api, path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    get(api, path)
    with statements() as asked:
        get(api, path, limit=500)
    assert 0 < len(asked) <= 6
    heavy = ("timings.details", "probes.details", ".output", "inspections.added", "stacks.catalogue", "posts.text")
    heavy += ("sources.state",)
    assert not [column for column in heavy if column in " ".join(asked)]


@pytest.mark.parametrize("path", ["/", "/releases", "/releases/triton", "/runs/1", "/api/v1/upgrades"])
def test_a_page_reads_its_verdicts_together(api, path):
    api.get(path).raise_for_status()
    with statements() as asked:
        api.get(path).raise_for_status()
    assert sum("attempts.details AS TEXT" in one for one in asked) == 1


@pytest.mark.parametrize(
    ("path", "filters"),
    [
        ("releases", {"source": "triton"}),
        ("releases", {"package": "torch", "channel": "nightly"}),
        ("verdicts", {"candidate": "triton==3.4.0", "status": "tried"}),
        ("features", {"priority": "high", "source": "cuda", "status": "supported"}),
        ("probes", {"stack": stack_id(3), "status": "absent"}),
        ("probes", {"feature": "triton.tma"}),
        ("compiles", {"arch": "sm_80", "toolchain": "triton", "release": "3.6.0"}),
        ("benchmarks", {"stack": OWN, "op": "kernelgate.softmax", "variant": "cluster", "purpose": "rerun"}),
        ("flags", {"kind": "op"}),
        ("flips", {"stack": OWN, "flag": "kernelgate.softmax", "run": 20}),
        ("runs", {"status": "failed", "command": "check"}),
        ("notices", {"kind": "regression"}),
    ],
)
def test_filters(api, path, filters):
    expected = [item for item in items(api, path) if filters.items() <= item.items()]
    assert expected
    assert items(api, path, **filters) == expected


def test_releases_are_as_the_command_lists_them(served):
    service, api = served
    with service.workspace() as workspace:
        known = releases.entries(workspace, "triton")
    found = items(api, "releases", source="triton")
    assert [(r["version"], r["latest"]) for r in found] == [(r["version"], r["latest"]) for r in known]
    assert [release["version"] for release in found[:3]] == ["3.11.0", "3.10.0", "3.9.0"]


def test_a_release_has_the_notes_diff_and_verdict_of_its_package(api):
    for source in ("triton", "triton-notes"):
        release = get(api, f"releases/{source}/3.4")
        assert [(note["source"], HOSTILE in note["text"]) for note in release["notes"]] == [("triton-notes", True)]
        [verdict] = release["verdicts"]
        assert (verdict["candidate"], verdict["regression"], verdict["against"]) == ("triton==3.4.0", False, [OWN])
        diff = get(api, f"releases/{source}/3.4.0/diff")
        assert (diff["against"], diff["removed"]["other"][0]) == ("3.3.0", "old_4_0")
    assert get(api, f"verdicts/{verdict['id']}")["details"]["gained"][0]["feature"] == "tma.swizzle_96b"
    assert {verdict["regression"] for verdict in items(api, "verdicts")} == {True, False}


def test_details(api):
    assert len(get(api, "benchmarks/1")["details"]["blocks"]) == 40
    assert "ptxas info" in get(api, "probes/1")["output"]
    assert {row["label"] for row in [get(api, "compiles/1"), *items(api, "compiles")]} == {"compiled, not run"}
    feature = get(api, "features/triton.tma")
    assert (feature["stacks"][OWN], sum(feature["counts"].values())) == ("supported", 4)
    assert get(api, f"stacks/{quote(stack_id(3))}")["ops"]["kernelgate.matmul"] == ["persistent_tma"]
    assert get(api, f"flags?stack={stack_id(3)}")["items"][0]["stack"] == stack_id(3)
    assert [stack["own"] for stack in items(api, "stacks", candidate=False)] == [True, False, False]
    assert {"nightly", "stable", "source:triton"} <= {schedule["name"] for schedule in items(api, "schedules")}
    assert [line["id"] for line in items(api, "runs/1/logs", after=28)] == [29, 30]


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("runs?limit=501", 400, "limit"),
        ("runs?limit=0", 400, "limit"),
        (f"runs?offset={10**30}", 400, "offset"),
        (f"runs/{2**63}", 400, "id"),
        (f"flips?run={'9' * 5000}", 400, "run"),
        ("runs?status=finished", 400, "'done'"),
        ("runs?command=%00", 400, "NUL"),
        ("stacks/a%00", 400, "NUL"),
        ("stacks/%ED%A0%80", 404, "no stack"),
        ("probes?stack=nothing", 404, "no stack"),
        ("runs/999", 404, "no run 999"),
        ("runs/999/logs", 404, "no run 999"),
        ("releases?source=tritn", 404, "did you mean 'triton'"),
        ("releases/triton/latest", 404, "no release"),
        ("releases/cutlass/3.1.0/diff", 404, "hasn't been looked inside"),
        ("flags/sofmax", 404, "did you mean"),
        ("nothing", 404, "nothing at this address"),
        ("flags/softmax/pin", 405, "Method"),
    ],
)
def test_errors_have_one_shape(api, path, status, words):
    reply = api.get(f"/api/v1/{path}")
    code = {400: "bad_request", 404: "not_found", 405: "method_not_allowed"}[status]
    assert (reply.status_code, reply.json()["error"], set(reply.json())) == (status, code, {"error", "message"})
    assert words in reply.json()["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"python": "/bin/sh"}, "python: unknown key"),
        ({"watchlist": "/etc/passwd"}, "watchlist: unknown key"),
        ({"command": "serve"}, "command"),
        ({"ops": ["os.system"]}, "no op"),
        ({"sources": ["http://127.0.0.1/"]}, "no source"),
        ({"command": "try", "source": "triton", "version": "/tmp/a.whl"}, "no version"),
        ({"why": " "}, "why"),
        ({"who": "a\0"}, "NUL"),
        ({"who": "\ud800"}, "surrogate"),
        ({"ops": ["\udfff"]}, "surrogate"),
        ({"\ud800": 1}, ""),
        ("[" * 50_000, "nested deeper than the limit"),
        ('{"full": ' + "9" * 5000 + "}", "pars"),
        ("{", "JSON object"),
        ("", "JSON object"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests_start_nothing(api, body, words):
    content = body if isinstance(body, str) else json.dumps(SIGNED | body)
    reply = api.post("/api/v1/runs", content=content, headers={"Content-Type": "application/json"})
    assert reply.status_code in (400, 404)
    assert words in reply.json()["message"]
    assert items(api, "runs", status="queued") == []


def test_starting_and_cancelling_a_run(changing):
    _, api = changing
    run = post(api, "runs", 202, command="check", ops=["softmax"])
    assert (run["status"], run["who"], run["why"]) == ("queued", "on call", "an incident")
    assert run["request"]["ops"] == ["kernelgate.softmax"]
    assert post(api, "runs", 202, ops=["softmax"])["id"] == run["id"]
    post(api, f"runs/{run['id']}/cancel", 202, who="release manager", why="not today")
    ended = get(api, f"runs/{run['id']}")
    assert (ended["status"], ended["cancelled_by"], ended["cancelled_why"]) == (
        "cancelled",
        "release manager",
        "not today",
    )
    assert post(api, "runs/1/cancel", 409)["error"] == "conflict"


def test_a_safety_pin_is_narrowed_only_on_request(changing):
    _, api = changing

    def models(change):
        return [pin["model"] for pin in change["flag"]["pins"]]

    assert models(post(api, "flags/softmax/pin", value="baseline", stack=OWN, only_this_stack=True)) == [None]
    model = get(api, f"stacks/{OWN}")["description"]["gpu"]
    assert models(post(api, "flags/softmax/pin", value="baseline", stack=OWN)) == [model]
    assert get(api, "export")["pins"] == {model: {"baseline": {"kernelgate.softmax": True}}}
    assert "a safety pin" in post(api, "flags/softmax/pin", 409, value="cluster")["message"]
    assert models(post(api, "flags/softmax/unpin")) == []

    form = {"action": "pin", "stack": OWN, "flag": "triton.tma", "value": "off", **SIGNED}
    for more, expected in (({"only_this_stack": "true"}, None), ({}, model)):
        api.post("/flags", data=form | more, headers={"Origin": str(api.base_url).rstrip("/")})
        assert [pin["model"] for pin in items(api, "pins")] == [expected]


def test_pin_unpin_and_roll_back(changing, home):
    (service, api), (first, second) = changing, CASES.values()

    def published():
        return file.read(paths.flags_file(home, OWN))[OWN]["flags"]["kernelgate.softmax"]

    change = post(api, "flags/softmax/pin", value="cluster", bucket=first)
    assert change["flag"] == get(api, "flags/kernelgate.softmax")
    assert change["flag"]["value"] == published() == {first: "cluster", second: "one_pass"}
    assert change["flag"]["pins"] == items(api, "pins")
    assert (
        post(api, "flags/softmax/unpin")["flag"]["value"] == published() == dict.fromkeys((first, second), "one_pass")
    )
    earliest = items(api, "flips", stack=OWN, flag="kernelgate.softmax")[-1]
    change = post(api, "flags/softmax/rollback", flip=earliest["id"], bucket=first)
    assert change["flag"]["value"] == published() == {second: "one_pass"}
    assert post(api, "flags/softmax/rollback", flip=earliest["id"])["flag"]["value"] == published() == {}
    history = [(flip["action"], flip["who"], flip["reason"]) for flip in get(api, "flips", limit=4)["items"]]
    assert history == [(action, *SIGNED.values()) for action in ("rollback", "rollback", "unpin", "pin")]

    assert "absent" in post(api, "flags/tma.swizzle_96b/pin", 409, value=True)["message"]
    assert "no variant" in post(api, "flags/softmax/pin", 400, value="fastest")["message"]
    assert "flip" in post(api, "flags/softmax/rollback", 400, flip=2**70)["message"]
    service.own_stacks = [OWN, stack_id(1)]
    assert "say which stack" in post(api, "flags/triton.tma/pin", 409, value=False)["message"]
    assert post(api, "flags/triton.tma/pin", value=False, stack=OWN)["flag"]["value"] is False


def test_what_is_remembered_follows_the_store(changing):
    service, api = changing

    def status():
        found = [probe["status"] for probe in items(api, "probes", stack=OWN, feature="triton.tma")]
        with service.workspace() as workspace:
            for stack in stacks.every(db := workspace.db):
                features = FlagStore(db, stack.id).catalogue().features
                rows = filter(None, map(EvidenceStore(db, stack.id).probe, features))
                assert probes.current(db)[stack.id] == {r.name: (r.id, r.status) for r in rows}
        return found

    assert status() == ["supported"]
    with service.workspace() as workspace:
        db, about = workspace.db, {"stack_id": OWN, "run_id": 1, "name": "triton.tma", "reason": "", "output": ""}
        for version, answer, expected in (("v1", "unknown", "supported"), ("v2", "wrong", "supported")):
            db.add(ProbeRow(**about, version=version, status=answer, details={}))
            db.commit()
            assert status() == [expected]
        stack = db.get(StackRow, OWN)
        features = [feature | {"version": "v2"} for feature in stack.catalogue["features"]]
        stack.catalogue, stack.last_seen = stack.catalogue | {"features": features}, now()
        db.commit()
        assert status() == ["wrong"]
        EvidenceStore(db, OWN).retire()
        db.commit()
        assert status() == []
        assert len(items(api, "probes", stack=OWN, feature="triton.tma", superseded=True)) == 3

        symbol = get(api, "features/triton.tma")["symbol"]
        assert get(api, "sources/triton")["latest"] == "3.3.0"
        source = db.scalars(select(SourceRow).filter_by(name="triton")).one()
        fields = {"channel": "stable", "builds": [], "yanked": False, "withdrawn": False, "first_seen": now()}
        db.add(release := ReleaseRow(source_id=source.id, version="9.0.0", **fields))
        source.last_success = now()
        db.commit()
        assert get(api, "sources/triton")["latest"] == items(api, "releases", source="triton")[0]["version"] == "9.0.0"
        db.add(found := InspectionRow(release_id=release.id, subjects={}, against=None, added=[], removed=[]))
        db.commit()
        assert get(api, "features/triton.tma")["looked_to"] != "9.0.0"
        found.subjects = {symbol: True}
        db.commit()
        assert get(api, "features/triton.tma")["looked_to"] == "9.0.0"


def test_openapi_types_every_reply_and_needs_no_cdn(api):
    document = api.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for operation in methods.values() if path.startswith("/api/") else ():
            for status, reply in operation["responses"].items():
                assert status == "304" or "$ref" in reply["content"]["application/json"]["schema"], path
    assert (api.get("/docs").status_code, api.get("/redoc").status_code) == (404, 404)


def test_the_feed_is_valid_and_text_stays_text(changing):
    service, api = changing
    before = feedparser.parse(api.get("/feed.atom").content)
    with service.workspace() as workspace:
        workspace.db.add(NoticeRow(kind="landed", title=HOSTILE, text=f"\ufffe{HOSTILE}"))
        workspace.db.commit()
    reply = api.get("/feed.atom", headers={"Host": "localhost"})
    feed = feedparser.parse(reply.content)
    assert (reply.headers["Content-Type"], feed.version, feed.bozo) == ("application/atom+xml", "atom10", False)
    assert [feed.feed.id, *(e.id for e in feed.entries[1:])] == [before.feed.id, *(e.id for e in before.entries)]
    assert len({entry.id for entry in feed.entries}) == len(feed.entries) == 11
    assert (feed.entries[0].title_detail.type, feed.entries[0].content[0].type) == ("text/plain", "text/plain")
    title = ElementTree.fromstring(reply.content).find("{*}entry/{*}title")
    assert (title.text, len(title)) == (HOSTILE.replace("\x1b", "?"), 0)


def test_metrics_have_bounded_labels(api):
    def scrape():
        families = text_string_to_metric_families(api.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    def wander(word):
        for path in (f"/api/v1/stacks/{word}", f"/{word}", f"/static/{word}"):
            api.get(path)
            api.request(word.upper(), path)

    wander("first")
    scrape()
    before = scrape()
    wander("second")
    after = scrape()
    assert after.keys() == before.keys()
    count = ("kernelgate_http_request_seconds_count", "4xx", "GET", "get_stack")
    assert after[count] == before[count] + 1
    assert after["kernelgate_runs", "check", "failed"] == 1
    assert after["kernelgate_source_failing", "triton"] == 0
    assert (after["kernelgate_flag_on", OWN, "triton.tma"], after["kernelgate_flag_on", OWN, "tma.swizzle_96b"]) == (
        1,
        0,
    )


def test_a_damaged_store_is_unhealthy(changing, home):
    _, api = changing
    assert api.get("/healthz").json() == {"status": "ok"}
    (home / "kernelgate.db").write_bytes(b"not a database" * 100)
    reply = api.get("/healthz")
    assert (reply.status_code, reply.json()) == (503, {"status": "unhealthy"})
    assert api.get("/api/v1/runs").json()["error"] == "unavailable"
