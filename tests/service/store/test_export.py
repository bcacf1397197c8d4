"""`flags export` and `flags pull`, and lookups from what they write."""

import difflib
import json
import os
import shutil
import ssl
import sys
import time
from pathlib import Path

import pytest
import trustme
from filled import client_of, service_on, stack_id
from helpers import Upstream, write_flags
from staged import LARGE, OP, SMALL, STACK, Stack, own_id

import kernelgate
from kernelgate import FlagsWarning
from kernelgate.flags import candidate_overlay, file, paths, source
from kernelgate.service.core.errors import BadInput, NotFound, Unfinished
from kernelgate.service.pipeline import pins
from kernelgate.service.store import delivery, export
from kernelgate.service.store.schema import StackRow
from kernelgate.service.upstream import http

pytestmark = pytest.mark.usefixtures("no_gpu")
TOKEN = "a-long-random-secret"


@pytest.fixture
def stack(tmp_path):
    with Stack.opened(tmp_path) as opened:
        opened.check()
        yield opened


def pin(stack, flag, value, bucket=None, why="to see"):
    pins.Action(stack.run, stack.name, flag, bucket, "tester", why).pin(value)


def exported(stack, *chosen):
    return file.loads(export.document(stack.db, chosen))


def document(flags, name=None, **more):
    return file.dumps({name or own_id(): {"description": {}, "flags": flags, "basis": {}}, **more})


def test_the_command_writes_the_same_bytes_to_stdout_and_to_a_file(stack, project):
    text, path = project.run("flags", "export").stdout, project.write("kept/flags.json", "old")
    assert file.loads(text.encode())[STACK]["flags"] == {OP: {SMALL: "fast", LARGE: "fast"}, "tma": True, "fp4": False}
    path.chmod(0o640)
    (link := project.folder / "link.json").symlink_to(path)
    done = project.json("flags", "export", "--output", "link.json", "--stack", STACK)
    assert done == {"path": "link.json", "stacks": [STACK], "changed": True}
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == (text, 0o640, True)
    assert not delivery.save(path, text.encode())["changed"]
    with pytest.raises(BadInput, match="isn't a plain file"):
        delivery.save(path.parent, text.encode())


def test_nothing_changes_unless_a_flag_does(stack):
    reason = (
        "ptxas {0}/k.ptx, line 3: -I{0} '{0}/a b' at 0x7f{1}aa00bb00 from https://me:secret@host/x, {1} MiB, FP4/FP6"
    )
    stack.check(tma="crashed", reason=reason.format("/tmp/tmp81x", 10))
    before = export.document(stack.db)
    stack.check(tma="crashed", reason=reason.format("/home/me/.cache/q", 75))
    stack.check(tma="unknown", reason=reason.format("/var", 20))
    stack.edit()
    assert export.document(stack.db) == before
    scrubbed = "crashed: ptxas <path>, line 3: <path> '<path> b' at <address> from <url> 10 MiB, FP4/FP6"
    assert file.loads(before)[STACK]["reasons"]["tma"] == scrubbed


def test_a_changed_bucket_is_a_changed_line(stack):
    before = export.document(stack.db).decode().splitlines()
    pin(stack, "op", "slow", SMALL)
    after = export.document(stack.db).decode().splitlines()
    changes = [" ".join(line.split()) for line in difflib.ndiff(before, after) if line[0] in "+-"]
    assert changes == ['- "small": "fast"', '+ "small": "slow"']
    fallbacks = {"s": {"flags": {}, "basis": {OP: {"fallbacks": {SMALL: ["a", "b"]}}}}}
    assert b'"small": ["a", "b"]\n' in file.dumps(fallbacks)


def test_pins_are_applied_and_each_feature_that_is_off_says_why(stack):
    pin(stack, "tma", False, why="hangs on node 7")
    entry = exported(stack)[STACK]
    assert entry["flags"] == {OP: {}, "tma": False, "fp4": False}
    assert entry["reasons"] == {"tma": "pinned off: hangs on node 7", "fp4": "emulated: it ran"}


def test_which_stacks_are_exported(stack):
    for name in ("s1+aa", "s1+bb", "s2"):
        Stack(stack.run, name, candidate="/a/path/to/python").check()
    Stack(stack.run, "never checked")
    assert list(exported(stack)) == ["s1", "s1+aa", "s1+bb", "s2"]
    assert list(exported(stack, "s1")) == ["s1", "s1+aa", "s1+bb"]
    assert list(exported(stack, "s2", "s1+bb")) == ["s1", "s1+bb", "s2"]
    assert b"/a/path" not in export.document(stack.db)
    with pytest.raises(NotFound, match="no stack has the id 's3'"):
        exported(stack, "s3")
    with pytest.raises(NotFound, match="no flags to export"):
        exported(stack, "never checked")


@pytest.mark.parametrize(("version", "expected"), [(pytest.__version__, False), ("0.1", True)])
def test_a_candidates_flags_apply_from_an_export_once_it_is_installed(tmp_path, monkeypatch, version, expected):
    with Stack.opened(tmp_path) as other:
        Stack(other.run, own_id()).check()
        name, description = candidate_overlay.extend(candidate_overlay.Stack(own_id(), {}), {"pytest": version})
        candidate = Stack(other.run, name, candidate=f"pytest=={version}")
        other.db.get(StackRow, name).description = description
        candidate.check(tma="absent", winner=None)
        delivery.save(tmp_path / "flags.json", export.document(other.db))
    assert kernelgate.enabled("tma") is expected
    shutil.rmtree(paths.home())
    monkeypatch.setenv("KERNELGATE_FLAGS", str(tmp_path / "flags.json"))
    kernelgate.reload()
    assert (kernelgate.enabled("tma"), kernelgate.enabled(OP)) == (expected, expected)


def test_an_export_serves_with_no_home_and_the_op_at_another_path(tmp_path, project, monkeypatch):
    code = """
        import kernelgate
        op = kernelgate.op(cases=[{}], inputs=lambda device: (1,), bucket=lambda x: "small")

        @op
        def op(x):
            return "baseline"

        op.variant("fast", requires=["tma"])(lambda x: "fast")
    """
    project.write("checkout/mine/__init__.py", code)
    with monkeypatch.context() as patch, Stack.opened(tmp_path) as other:
        patch.syspath_prepend(tmp_path / "checkout")
        patch.setattr("staged.SMALL", " | small")
        mine = Stack(other.run, own_id())
        mine.op.files = ["mine/__init__.py"]
        mine.op.digest = source.digest(mine.op.files)
        mine.check()
        delivery.save(tmp_path / "image/flags.json", export.document(other.db))
    shutil.rmtree(paths.home())
    (tmp_path / "checkout").rename(tmp_path / "image/site-packages")
    # The tests may run as root, whom no file mode stops. So any write at all is refused.
    program = """if True:
        import os, pwd, sys
        def refuse_writes(event, args):
            assert event not in ("os.mkdir", "socket.connect", "sqlite3.connect"), event
            assert event != "open" or not args[2] & (os.O_WRONLY | os.O_RDWR), args
        sys.addaudithook(refuse_writes)
        pwd.getpwuid = {}.__getitem__
        del os.environ["HOME"], os.environ["KERNELGATE_HOME"]
        import mine
        print(mine.op(1))
    """
    environment = {"KERNELGATE_FLAGS": "image/flags.json", "PYTHONPATH": "image/site-packages", "HOME": ""}
    assert project.execute(sys.executable, "-B", "-W", "error", "-c", program, **environment).stdout == "fast\n"


def test_pull_gets_the_services_bytes_and_needs_no_database(tmp_path, project):
    with service_on(tmp_path / "theirs", releases=3, samples=0) as service, client_of(service, TOKEN) as client:
        with service.workspace() as workspace:
            content = export.document(workspace.db)
        url, unusable = str(client.base_url), {"KERNELGATE_DATABASE_URL": "none", "KERNELGATE_WATCHLIST": "none"}
        done = project.json("flags", "pull", url, KERNELGATE_TOKEN=TOKEN, **unusable)
        assert [path.read_bytes() for path in project.home.iterdir()] == [content]
        assert (done["changed"], len(done["stacks"])) == (True, 4)

        client.headers["Authorization"] = f"Bearer {TOKEN}"
        tag = client.get(delivery.ROUTE).headers["ETag"]
        assert client.get(delivery.ROUTE, headers={"If-None-Match": f"W/{tag}"}).status_code == 304
        with pytest.raises(Unfinished, match="401 Unauthorized; set KERNELGATE_TOKEN"):
            delivery.pull(url, Path(done["path"]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KERNELGATE_TOKEN", TOKEN)
            assert not delivery.pull(f"{url}/", Path(done["path"]))["changed"]
            assert stack_id(3) in delivery.pull(url, tmp_path / "one.json", [stack_id(3)])["stacks"]
            assert stack_id(1) not in file.read(tmp_path / "one.json")
            with pytest.raises(Unfinished, match=r"404 .* no stack has the id 'nope'"):
                delivery.pull(url, tmp_path / "one.json", ["nope"])


def test_lookups_read_what_was_pulled_and_a_pin_says_so(upstream, tmp_path, monkeypatch):
    def pull(content):
        upstream.serve(delivery.ROUTE, content)
        delivery.pull(upstream.url, delivery.default_path())
        kernelgate.reload()
        return kernelgate.enabled("theirs"), kernelgate.enabled("ours")

    with pytest.warns(FlagsWarning, match=r"pulled\.json has nothing for this stack"):
        assert pull(document({"theirs": True}, "another")) == (False, False)
    write_flags({"ours": True})
    assert pull(document({"theirs": True}, "another")) == (False, True)
    assert pull(document({"theirs": True})) == (True, False)
    assert delivery.checked_here(["another", own_id()]) == [own_id()]
    with Stack.opened(tmp_path) as other:
        (mine := Stack(other.run, own_id())).check()
        monkeypatch.setattr(other.run.progress, "say", (said := []).append)
        pin(mine, "tma", False)
        assert "pulled.json; delete that file" in said[0]
    monkeypatch.setenv("KERNELGATE_FLAGS", str(tmp_path / "named.json"))
    assert pull(document({"ours": True})) == (False, True)


def cut_short(request):
    request.send_response(200)
    request.send_header("Content-Length", "9999")
    request.end_headers()
    request.wfile.write(document({"a": False}))


def drip(request):
    request.send_response(200)
    request.end_headers()
    with pytest.raises(OSError):
        while True:
            request.wfile.write(b" ")
            time.sleep(0.05)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (cut_short, "can't be reached"),
        (drip, "didn't answer in time"),
        ((200, "application/json", b'{"format": 1, "stacks": {"s1'), "damaged"),
        ((200, "application/json", b""), "damaged"),
        ((200, "text/html", b"\n<!doctype html><form>"), "a web page"),
        ((200, "application/json", b'{"format": 2}'), "has format 2"),
        ((200, "application/json", b'{"items": []}'), "isn't a flags file"),
        ((200, "application/json", file.dumps({})), "no stack in it"),
        ((200, "application/json", b" " * (2 << 20)), "more than the limit of 1 MiB"),
        ((503, "application/json", json.dumps({"message": f"not {TOKEN}"}).encode()), "503 .*: not <token>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_pull_leaves_the_old_file_whole(upstream, tmp_path, monkeypatch, reply, words):
    monkeypatch.setenv("KERNELGATE_TOKEN", TOKEN)
    monkeypatch.setattr(http, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(delivery, "TOTAL_SECONDS", 0.5 if reply is drip else 120)
    paths.write_atomically(path := tmp_path / "kept/flags.json", old := document({"a": True}))
    upstream.routes[delivery.ROUTE] = reply
    with pytest.raises(Unfinished, match=words) as caught:
        delivery.pull(upstream.url.replace("//", "//me:hunter2@") + "?key=hunter2", path)
    assert [kept.read_bytes() for kept in path.parent.iterdir()] == [old]
    assert "hunter2" not in str(caught.value) and TOKEN not in str(caught.value)


def test_the_token_crosses_no_redirect(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGATE_TOKEN", TOKEN)
    with Upstream() as other:
        upstream.serve(delivery.ROUTE, "", status=302, headers={"Location": f"{other.url}/sign-in?next=hunter2"})
        with pytest.raises(Unfinished, match=f"redirects to {other.url}/sign-in, which isn't followed"):
            delivery.pull(upstream.url, tmp_path / "flags.json")
        assert other.requests == []
    assert [headers["Authorization"] for _, headers in upstream.requests] == [f"Bearer {TOKEN}"]


@pytest.mark.parametrize("url", ["", "flags.json", "file:///flags.json", "http://", "http://127.0.0.1:x", "http://["])
def test_what_is_no_address(tmp_path, monkeypatch, url):
    monkeypatch.delattr(delivery, "_get")
    with pytest.raises(BadInput, match="isn't a service's address"):
        delivery.pull(url, tmp_path / "flags.json")


def test_pull_follows_the_users_certificates_and_proxy(upstream, tmp_path, monkeypatch):
    authority, tls, path = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "flags.json"
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Upstream(tls) as server:
        server.serve("/copy.json", document({"a": True}))
        with pytest.raises(Unfinished, match="CERTIFICATE_VERIFY_FAILED"):
            delivery.pull(f"{server.url}/copy.json", path)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert delivery.pull(f"{server.url}/copy.json", path)["changed"]
    with Upstream() as origin:
        upstream.serve(origin.url + delivery.ROUTE, document({"a": False}))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", upstream.url)
        assert delivery.pull(origin.url, path)["changed"] and origin.requests == []
