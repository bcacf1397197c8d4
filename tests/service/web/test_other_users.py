"""With no token, the machine's other users may read the flags. Only the service's own may do anything else."""

import json
import os
import re
import socket

import httpx
import pytest
from browsing import at_rest
from filled import client_of, fill, service_on, stack_id
from other_user import UID, _shared_machine, as_other_user  # noqa: F401 (a fixture)
from serving import stored

from kernelgate.service.web import peers

SIGNED = {"who": "on call", "why": "NaNs"}
PIN = {"stack": stack_id(0), "value": "baseline", **SIGNED}
PUBLIC = ["/healthz", "/metrics", "/openapi.json", "/static/dashboard.css"]
PUBLIC += [f"/api/v1/{path}" for path in ("export", "stacks", "pins", "flags", "flags/{flag}")]
PAGES = ["/", "/ops", "/verdicts/1", "/runs/1", "/events", "/api/v1/flags/softmax%2Fvariants"]
ASK = """
    answers = []
    for method, path, kind, body in json.loads(sys.argv[3]):
        connection = http.client.HTTPConnection(sys.argv[1], int(sys.argv[2]))
        connection.request(method, path, body, {"Host": "localhost", "Content-Type": f"application/{kind}"})
        reply = connection.getresponse()
        answers.append([reply.status, reply.read().decode()])
    print(json.dumps(answers))
"""


def require_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")


@pytest.mark.parametrize(("host", "reached"), [("127.0.0.1", ["127.0.0.1", "::ffff:127.0.0.1"]), ("::1", ["::1"])])
def test_another_user_reads_only_flags_and_changes_nothing(shared_machine, host, reached):
    require_ipv6()
    form = f"action=pin&stack={stack_id(0)}&flag=softmax&value=baseline&who=a&why=b"
    refused = [
        ("POST", "/api/v1/flags/softmax/pin", "json", json.dumps(PIN)),
        ("POST", "/api/v1/runs", "json", json.dumps({"command": "poll", **SIGNED})),
        ("POST", "/api/v1/runs/1/cancel", "json", json.dumps(SIGNED)),
        ("POST", "/flags", "x-www-form-urlencoded", form),
        ("POST", "/runs", "x-www-form-urlencoded", "command=check"),
    ]
    reads = [("GET", path.replace("{flag}", "softmax") + f"?stack={stack_id(0)}", "json", None) for path in PUBLIC]
    reads.append(("POST", "/ofrep/v1/evaluate/flags", "json", json.dumps({"context": {"stack": stack_id(0)}})))
    watchlist = fill(shared_machine.home, stacks=1, samples=0)
    with at_rest(shared_machine, "--watchlist", watchlist, "--host", host) as server:
        port, runs = httpx.URL(server).port, stored(server.home, "SELECT id FROM runs")
        routes = httpx.get(f"{server}/openapi.json", trust_env=False).json()["paths"]
        private = [re.sub(r"{\w+}", "1", path) for path in routes if "get" in routes[path] and path not in PUBLIC]
        assert {"/api/v1/verdicts/1", "/api/v1/runs/1/logs", "/feed.atom"} < set(private)
        refused += [("GET", path, "json", None) for path in (*private, *PAGES)]
        for address in reached:
            answers = as_other_user(
                "import http.client, encodings.idna", ASK, address, port, json.dumps(refused + reads)
            )
            assert [status for status, _ in answers] == [403] * len(refused) + [200] * len(reads)
            assert all(f"from user {UID}" in text and "KERNELGATE_TOKEN" in text for _, text in answers[: len(refused)])
        assert stored(server.home, "SELECT id FROM runs") == runs
        for address in reached:
            url = httpx.URL(scheme="http", host=address, port=port, path="/api/v1/flags/softmax/pin")
            assert httpx.post(url, json=PIN, headers={"Host": "localhost"}, trust_env=False).status_code == 200


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with service_on(tmp_path_factory.mktemp("home"), stacks=1, samples=0) as service, client_of(service) as client:
        yield client


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "Via", "X-Real-IP"])
def test_a_proxy_that_the_same_user_runs_passes_on_no_change(local, header):
    reply = local.post("/api/v1/flags/softmax/pin", json=PIN, headers={header: "192.0.2.1"})
    assert reply.status_code == 403 and "through a proxy" in reply.json()["message"]
    assert local.get("/api/v1/pins", headers={header: "192.0.2.1"}).json()["total"] == 0
    assert local.get("/api/v1/verdicts", headers={header: "192.0.2.1"}).status_code == 403


def test_a_system_that_does_not_say_who_is_asking_takes_no_change(local, monkeypatch, tmp_path):
    monkeypatch.setattr(peers, "PROC", tmp_path)
    with httpx.Client(base_url=local.base_url, trust_env=False) as client:
        reply = client.post("/api/v1/flags/softmax/pin", json=PIN)
        assert reply.status_code == 403 and "restart the service with KERNELGATE_TOKEN" in reply.json()["message"]
        assert client.get("/api/v1/pins").json()["total"] == 0
        assert client.get("/api/v1/verdicts").status_code == 403


def test_a_connection_is_looked_up_once_and_answers_for_no_other(local, monkeypatch):
    owners = [os.geteuid(), os.geteuid() + 1]
    monkeypatch.setattr(peers, "user_id", lambda *ends: owners.pop(0))
    settings = {"base_url": local.base_url, "trust_env": False}
    with httpx.Client(**settings) as own, httpx.Client(**settings) as other:
        assert [client.get("/api/v1/runs").status_code for client in (own, other) * 3] == [200, 403] * 3


def test_an_error_page_that_anyone_can_reach_quotes_no_watchlist(tmp_path):
    with service_on(tmp_path, stacks=1, samples=0) as service, client_of(service) as client:
        service._watchlist.error = "line 3: private"
        assert "line 3: private" in client.get("/nothing").text
        assert "line 3: private" not in client.get("/static/nothing").text + client.get("/sign-in?unsent=x").text


@pytest.fixture
def connection():
    """The client's socket, and both ends' addresses."""
    if not (peers.PROC / "net/tcp").exists():
        pytest.skip("this system has no /proc")
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        accepted, _ = listener.accept()
        with accepted:
            yield client, (client.getsockname(), client.getpeername())


def test_a_client_that_has_hung_up_is_not_taken_for_root(connection):
    client, ends = connection
    assert peers.user_id(*ends) == os.geteuid()
    client.close()
    assert peers.user_id(*ends) is None


def test_users_outside_a_container_are_not_taken_for_its_nobody(connection, monkeypatch, tmp_path):
    files = {"net/tcp": (peers.PROC / "net/tcp").read_text(), "sys/kernel/overflowuid": f"{os.geteuid()}\n"}
    monkeypatch.setattr(peers, "PROC", tmp_path)
    for mapped, expected in (("0 0 4294967295\n", os.geteuid()), ("0 100000 65536\n", None)):
        for name, text in (files | {"self/uid_map": mapped}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert peers.user_id(*connection[1]) == expected
