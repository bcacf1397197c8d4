"""A change that names the revision that its maker saw is refused if the flag has changed since."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from databases import _either  # noqa: F401 (a fixture)
from filled import client_of, service_on, stack_id
from staged import OP, STACK, Stack

from kernelgate.service.core.errors import Conflict
from kernelgate.service.pipeline import pins
from kernelgate.service.reports.queries import flags

pytestmark = pytest.mark.usefixtures("either")


@pytest.fixture
def stack(tmp_path):
    with Stack.opened(tmp_path) as opened:
        opened.check()
        yield opened


def revision(stack, name=OP):
    return flags.state(stack.db, stack.name, name, is_feature=name != OP).revision


def test_of_many_changes_to_one_revision_exactly_one_is_made(home):
    with service_on(home, releases=4, stacks=1, samples=0) as service, client_of(service) as api:
        seen = api.get("/api/v1/flags/softmax").json()["revision"]

        def change(action, who, **more):
            body = {"stack": stack_id(0), "who": who, "why": "a race", "revision": seen} | more
            return api.post(f"/api/v1/flags/softmax/{action}", json=body)

        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda who: change("pin", who, value="cluster"), "abcdef"))
        assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5
        [made] = [reply.json()["flag"] for reply in replies if reply.is_success]
        for action in ("unpin", "rollback"):
            assert f"{made['pins'][0]['who']} pinned it: a race" in change(action, "g").json()["message"]
        assert api.get("/api/v1/flags/softmax").json() == made
        assert change("unpin", "g", revision=made["revision"]).status_code == 200


def test_a_check_changes_a_revision_only_if_it_changes_that_flag(stack):
    seen = revision(stack), revision(stack, "tma")
    stack.check()
    assert (revision(stack), revision(stack, "tma")) == seen
    stack.check(winner="slow")
    with pytest.raises(Conflict, match="Run 3 changed it"):
        pins.Action(stack.run, STACK, OP, None, "Ann", "slower", revision=seen[0]).rollback()
    assert stack.flags.pins() == [] and revision(stack, "tma") == seen[1]


def test_a_safety_pin_that_is_made_on_another_stack_is_a_change(stack):
    stack.decide(None)
    pins.Action(stack.run, STACK, OP, None, "Ann", "a trial").pin("baseline")
    seen, other = revision(stack), Stack(stack.run, "s2")
    pins.Action(other.run, "s2", OP, None, "Bo", "NaNs").pin("baseline")
    with pytest.raises(Conflict, match="Bo pinned it: NaNs"):
        pins.Action(stack.run, STACK, OP, None, "Ann", "done", revision=seen).unpin()


def test_an_action_says_whose_pin_it_has_lifted(stack, monkeypatch):
    said = []
    monkeypatch.setattr(stack.run.progress, "say", said.append)
    pins.Action(stack.run, STACK, OP, None, "Bo", "NaNs").pin("slow")
    pins.Action(stack.run, STACK, OP, None, "Ann", "speed").pin("fast")
    assert said == ["This lifted the pin to slow that Bo made: NaNs"]
