"""Sources, polled from a loopback server into a real database."""

import contextlib
import json
import os
import socket
import threading

import pytest
from filled import statements
from helpers import shared
from pypi_simple import PYPI_SIMPLE_ENDPOINT
from watcher import Watcher

from kernelgate.service.upstream import http, settings
from kernelgate.service.upstream.sources import web


@pytest.fixture
def watch(tmp_path, upstream):
    def build(package=None, **more):
        source = {"kind": "index", "package": package, "url": f"{upstream.url}/simple"}
        source = source if package else {"kind": "feed", "url": f"{upstream.url}/releases.atom"}
        return Watcher(tmp_path / "watchlist.yaml", s=source | more)

    return build


def test_polling_loads_no_host_unless_a_source_follows_cuda(project):
    project.write("watchlist.yaml", "sources: {demo: {kind: folder, package: demo, path: .}}")
    program = "from kernelgate.cli.main import app, sys; app(['poll'], standalone_mode=False); print(*sys.modules)"
    loaded = set(project.python(program).stdout.split())
    assert "kernelgate.service.pipeline.poll" in loaded
    assert not loaded & {f"kernelgate.service.{name}" for name in ("execution", "fleet", "upstream.locate")}


def test_a_poll_reads_every_state_in_one_query(upstream, watch):
    upstream.index("demo", "1.0")
    (watcher := watch("demo")).poll()
    with statements() as asked:
        watcher.poll()
    [read] = [one for one in asked if "sources.state" in one]
    assert "WHERE" not in read


YANKED = {"yanked": True}


@pytest.mark.parametrize("form", ["json", "html"])
@pytest.mark.parametrize(
    ("files", "latest"),
    [
        (["2.9.0", "2.12.1", "2.10.0"], {"stable": "2.12.1"}),
        (["2.19.5", "3.0.0rc2"], {"stable": "2.19.5", "pre": "3.0.0rc2"}),
        (["0.9.0", "0.9.0.dev20210324"], {"stable": "0.9.0", "nightly": "0.9.0.dev20210324"}),
        (["2.15.0.dev20261201+cu130", "2.15.0.dev20261130+cu92"], {"nightly": "2.15.0.dev20261201"}),
        (["0.17.0", ("0.18.0", YANKED)], {"stable": "0.17.0"}),
        (["0.17.0", ("0.18.0", YANKED), "0.18.0-1"], {"stable": "0.18.0"}),
        (["0.5.12", "0.5.13_hg"], {"stable": "0.5.12"}),
    ],
)
def test_latest_in_each_channel(upstream, watch, files, latest, form):
    upstream.index("demo", *files, form=form)
    watcher = watch("demo")
    watcher.poll()
    assert watcher.latest() == latest


def test_builds_are_one_release(upstream, watch):
    upstream.index("demo", "2.12.0+cpu", ("2.12.0+cu130", {"upload-time": "2026-05-01T10:00:00Z"}))
    watcher = watch("demo")
    watcher.poll()
    [row] = watcher.known()
    assert (row["version"], row["builds"], row["published"]) == (
        "2.12.0",
        ["cpu", "cu130"],
        "2026-05-01T10:00:00+00:00",
    )


def test_commit_builds_are_nightlies_in_order_of_time_and_age_off_quietly(upstream, watch):
    watcher = watch("triton")
    upstream.index("triton", "3.7.0+gitf97f66ab", form="html")
    watcher.poll()
    upstream.index("triton", "3.7.0+git9282d719", form="html")
    assert watcher.poll() == [("new", "3.7.0+git9282d719")]
    assert watcher.latest() == {"nightly": "3.7.0+git9282d719"}


def test_a_history_of_events(upstream, watch):
    watcher = watch("demo")

    def publish(*files):
        upstream.index("demo", *files)
        return watcher.poll(), watcher.latest()["stable"]

    assert publish("1.6.0", "1.7.0rc1", "1.7.0") == ([("new", "1.7.0")], "1.7.0")
    assert publish("1.6.0", "1.7.0rc1", "1.7.0") == ([], "1.7.0")
    assert publish("1.6.0", "1.7.0rc1", "1.7.0", "1.6.5") == ([("new", "1.6.5")], "1.7.0")
    assert publish("1.6.0", "1.7.0rc1", ("1.7.0", YANKED), "1.6.5") == ([("yanked", "1.7.0")], "1.6.5")
    assert publish("1.6.0", "1.7.0rc1", "1.7.0", "1.6.5") == ([], "1.7.0")
    assert publish("1.6.0", "1.7.0rc1", "1.6.5") == ([("withdrawn", "1.7.0")], "1.6.5")
    assert publish("1.6.0", "1.7.0rc1", "1.6.5") == ([], "1.6.5")


def test_a_source_pointed_elsewhere_starts_another_history(upstream, watch):
    upstream.index("one", "1.0")
    upstream.index("two", "2.0")
    assert [watch(package).poll() for package in ("one", "two", "one")] == [[("new", "1.0")], [("new", "2.0")], []]


def test_a_feed_flooded_with_ci_tags(upstream, watch):
    watcher = watch()
    upstream.feed("v2.9.0")
    assert watcher.poll() == [("new", "2.9.0")]
    upstream.feed(*(f"ciflow/trunk/2.{number}" for number in range(10)))
    assert (watcher.poll(), watcher.errors, watcher.latest()) == ([], {}, {"stable": "2.9.0"})


def test_a_tag_pattern_must_match_the_whole_tag(upstream, watch):
    upstream.feed("nccl4py-v0.3.1", "v2.30.7-1", "v9.9.9-1+cuda7.5")
    watcher = watch(tag=r"v(\d+\.\d+\.\d+)-\d+")
    watcher.poll()
    assert [row["version"] for row in watcher.known()] == ["2.30.7"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (("<Error><Code>AccessDenied</Code></Error>", "application/xml", 403), "no such package"),
        (("oops", "text/html", 503), "answered 503"),
        (("", "text/html", 200), "empty reply"),
        (("<html>Please sign in</html>", "text/html", 200), "lists no release"),
        (('{"meta": {"api-', "application/json", 200), "isn't a package index page"),
        (("[]", "application/json", 200), "isn't a package index page"),
        (("x" * 5000, "text/html", 200), "more than the limit"),
    ],
)
def test_a_bad_reply_is_an_error_and_changes_nothing(upstream, watch, monkeypatch, reply, message):
    monkeypatch.setattr(http, "MAX_BYTES", 4000)
    upstream.index("demo", "1.0")
    watcher = watch("demo")
    watcher.poll()
    before = watcher.known()
    upstream.serve("/simple/demo/", *reply)
    assert watcher.poll() == []
    assert message in watcher.errors["s"]
    assert watcher.known() == before


def test_a_page_cut_short_withdraws_nothing(upstream, watch):
    upstream.index("demo", "1.0", "2.0", form="html")
    watcher = watch("demo")
    watcher.poll()
    upstream.serve("/simple/demo/", upstream.routes["/simple/demo/"][2].partition(b"<br>")[0])
    assert (watcher.poll(), watcher.latest()) == ([], {"stable": "2.0"})


@pytest.mark.parametrize("body", ["<html>hello</html>", '<feed xmlns="http://www.w3.org/2005/Atom"><entry><id>'])
def test_a_broken_feed(upstream, watch, body):
    upstream.serve("/releases.atom", body)
    watcher = watch()
    watcher.poll()
    assert "feed" in watcher.errors["s"]


def test_a_placeholder_package(upstream, watch):
    upstream.index("nvidia-cuda-runtime-cu13", "0.0.1")
    watcher = watch("nvidia-cuda-runtime-cu13")
    assert watcher.poll() == []
    assert "placeholder" in watcher.errors["s"]


def test_sources_that_refuse_hang_or_drip_stop_no_other(tmp_path, upstream, monkeypatch):
    monkeypatch.setattr(web, "TOTAL_SECONDS", 2)
    over = threading.Event()

    def drip(handler):
        handler.send_response(200)
        handler.end_headers()
        with contextlib.suppress(OSError):
            while not over.wait(0.05):
                handler.wfile.write(b" ")

    upstream.routes |= {"/hang": lambda handler: over.wait(60), "/drip": drip}
    upstream.feed("v1.0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = {name: f"{upstream.url}/{name}" for name in ("hang", "drip", "releases.atom")}
        urls["refuse"] = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        watcher = Watcher(tmp_path / "w.yaml", **{name: {"kind": "feed", "url": url} for name, url in urls.items()})
        assert watcher.poll() == [("new", "1.0")]
    over.set()
    assert watcher.errors.keys() == {"hang", "drip", "refuse"}


def test_a_password_goes_to_the_index_and_nowhere_else(project, upstream):
    upstream.index("demo", "1.0")
    project.write("watchlist.yaml", "sources: {a: {kind: index, package: demo}, b: {kind: index, package: gone}}")
    url = upstream.url.replace("//", "//me:hunter2@") + "/simple/"
    result = project.run("poll", "--json", "--strict", KERNELGATE_INDEX_URL=url, code=3)
    assert json.loads(result.stdout)["events"] == [
        {"kind": "new", "source": "a", "version": "1.0", "channel": "stable"}
    ]
    assert all(headers["Authorization"] for _, headers in upstream.requests)
    assert "hunter2" not in result.stdout + result.stderr
    assert b"hunter2" not in (project.home / "kernelgate.db").read_bytes()


def test_the_default_index_follows_the_users_settings(tmp_path, monkeypatch):
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    assert settings.index_url() == PYPI_SIMPLE_ENDPOINT
    (tmp_path / "uv.toml").write_text('[[index]]\nurl = "http://uv.test"\ndefault = true')
    assert settings.index_url() == "http://uv.test"
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = http://pip.test/%20")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert settings.index_url() == "http://pip.test/%20"
    monkeypatch.setenv("KERNELGATE_INDEX_URL", "http://ours.test")
    assert settings.index_url() == "http://ours.test"


@pytest.mark.parametrize(
    ("capture", "package", "channel", "version"),
    [
        ("simple-index/requests.pep691.json", "requests", "stable", "2.19.0"),
        ("simple-index/futures-partial-yank.html", "futures", "stable", "3.2.0"),
        ("simple-index/isort-metadata.html", "isort-metadata", "stable", "4.3.4"),
        ("pytorch-index/torch_nightly.2021.html", "torch", "nightly", "1.9.0.dev20210216"),
        ("github-atom/cpython.releases.atom", None, "stable", "3.14.7"),
    ],
)
def test_public_captures(upstream, watch, capture, package, channel, version):
    body = shared(f"data/upstream/{capture}").read_bytes()
    upstream.serve(f"/simple/{package}/" if package else "/releases.atom", body, f"text/{capture.rpartition('.')[2]}")
    watcher = watch(package)
    watcher.poll()
    assert watcher.latest()[channel] == version
