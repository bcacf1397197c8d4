"""OFREP, with OpenFeature's own client."""

import pytest
from filled import CASES, client_of, service_on, stack_id
from openfeature import api as openfeature
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import ErrorCode
from sqlalchemy import delete

from kernelgate.service.pipeline import pins
from kernelgate.service.run import Run
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import FlagRow

BULK, OWN, TOKEN = "/ofrep/v1/evaluate/flags", stack_id(0), "a-token-for-the-tests"
FIRST, SECOND = CASES.values()


@pytest.fixture
def service(home):
    with service_on(home, releases=0, samples=0) as service:
        yield service
    openfeature.clear_providers()


def reader(client, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    openfeature.set_provider_and_wait(OFREPProvider(str(client.base_url), headers_factory=lambda: headers, timeout=120))
    return openfeature.get_client()


def values(client, **context):
    return {flag["key"]: flag["value"] for flag in client.post(BULK, json={"context": context}).json()["flags"]}


def pin(service, stack, flag, value, bucket=None):
    with service.workspace() as workspace:
        pins.Action(Run(workspace), stack, flag, bucket, "on call", "an incident").pin(value)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_the_official_client_reads_flags(service, token):
    with client_of(service, token) as client:
        flags = reader(client, token)
        on, off = flags.get_boolean_details("triton.tma", False), flags.get_boolean_details("tma.swizzle_96b", True)
        assert (on.value, on.variant, on.error_code, on.flag_metadata) == (True, "on", None, {"stack": OWN})
        assert (off.value, off.variant, off.error_code) == (False, "off", None)
        for name in ("kernelgate.softmax", "softmax"):
            assert flags.get_object_value(name, {}) == {FIRST: "one_pass", SECOND: "one_pass"}

        pin(service, stack_id(1), "softmax", "baseline")
        other = flags.get_object_details("softmax", {"a": "b"}, EvaluationContext("user", {"stack": stack_id(1)}))
        assert (other.value, other.variant, other.reason) == ({}, "baseline", "TARGETING_MATCH")
        assert flags.get_boolean_details("nothing", False).error_code == ErrorCode.FLAG_NOT_FOUND
        unknown = flags.get_boolean_details("triton.tma", False, EvaluationContext(attributes={"stack": "s1-0"}))
        assert (unknown.value, unknown.error_code) == (False, ErrorCode.INVALID_CONTEXT)

        stranger = reader(client).get_boolean_details("triton.tma", False)
        assert (stranger.value, stranger.error_code) == ((False, ErrorCode.GENERAL) if token else (True, None))


def test_bulk_is_304_until_a_flag_changes(service):
    with client_of(service) as client, service.workspace() as workspace:
        assert values(client) == FlagStore(workspace.db, OWN).values()
        tag = client.post(BULK, json={}).headers["ETag"]
        for given in (tag, f'"other", W/{tag}'):
            reply = client.post(BULK, headers={"If-None-Match": given})
            assert (reply.status_code, reply.content, reply.headers["ETag"]) == (304, b"", tag)
        assert client.post(BULK, json={"context": {"stack": stack_id(1)}}).headers["ETag"] != tag
        pin(service, OWN, "triton.tma", False)
        assert client.post(BULK, headers={"If-None-Match": tag}).status_code == 200
        assert (values(client)["triton.tma"], values(client)["kernelgate.matmul"]) == (False, {})


def test_with_several_gpus_a_flag_must_hold_on_all(service):
    pin(service, OWN, "softmax", "cluster", FIRST)
    with client_of(service) as client:
        one, other = values(client, stack=OWN), values(client, stack=stack_id(1))
        service.own_stacks = [OWN, stack_id(1), "s1-the-cpu"]
        both = values(client)
        features = [name for name, value in both.items() if isinstance(value, bool)]
        assert {(one[name], other[name], both[name]) for name in features} >= {(True, False, False), (True, True, True)}
        assert all(both[name] == (one[name] and other[name]) for name in features)
        assert both["kernelgate.softmax"] == {SECOND: "one_pass"}
        service.own_stacks = [OWN, "s1-an-unchecked-gpu", "s1-the-cpu"]
        assert not any(values(client).values())
        service.own_stacks = []
        assert client.post(BULK).json()["errorCode"] == "INVALID_CONTEXT"


def test_prepared_flags_are_laid_over_their_stacks(service):
    with service.workspace() as workspace:
        workspace.db.execute(delete(FlagRow).filter_by(stack_id=stack_id(3), name="kernelgate.matmul"))
        workspace.db.commit()
    pin(service, stack_id(3), "softmax", "baseline")
    with client_of(service) as client:
        found = values(client, stack=stack_id(3))
    assert (found["kernelgate.softmax"], found["kernelgate.matmul"][FIRST]) == ({}, "persistent_tma")


def test_errors_have_ofreps_shape(service):
    bodies = {
        "PARSE_ERROR": ["{", "[]", "[" * 50_000, b"\xff", '{"a": ' + "9" * 5000 + "}"],
        "INVALID_CONTEXT": ['{"context": 1}']
        + [f'{{"context": {{"stack": {stack}}}}}' for stack in ("1", '""', '"\\ud800"', '"\\u0000"')],
    }
    with client_of(service) as client:
        for code, body in ((key, given) for key in bodies for given in bodies[key]):
            for path, key in ((BULK, {}), (f"{BULK}/softmax", {"key": "softmax"})):
                reply = client.post(path, content=body)
                found = reply.json()
                assert found.pop("errorDetails")
                assert (reply.status_code, found) == (400, {"errorCode": code} | key)
        reply = client.post(f"{BULK}/triton.tm", json={})
        assert (reply.status_code, reply.json()["key"], reply.json()["errorCode"]) == (
            404,
            "triton.tm",
            "FLAG_NOT_FOUND",
        )
