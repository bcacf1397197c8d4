"""Notices from a real store, and what Apprise really sends, to servers on loopback."""

import json
from datetime import timedelta

import pytest
from databases import _either  # noqa: F401 (a fixture)
from receivers import Mailbox, Webhook
from serving import let_pass, serving, until
from staged import STACK, Stack
from wheels import build

from kernelgate.service.core.errors import Unfinished
from kernelgate.service.pipeline import inspection, pins
from kernelgate.service.pipeline.poll import poll
from kernelgate.service.pipeline.upgrades.verdict import Finding, Verdict
from kernelgate.service.reports.alerts import dispatch, sender, wording
from kernelgate.service.reports.queries import alerts
from kernelgate.service.run import Run
from kernelgate.service.store import outbox
from kernelgate.service.store.schema import AttemptRow, DeliveryRow, NoticeRow
from kernelgate.service.workspace import open_workspace

HOSTILE = "<!channel> @here <http://a.test|b> [c](https://a.test) *d* _e_ `f` <img src=x> &lt;\r\nBcc: x@a.test \x1b[0m"
ACTIVE = ("<!", "@here", "://a.test", "](", "*d*", "_e_", "`", "<img", "x@a.test", "\x1b")

on_either = pytest.mark.usefixtures("either")


@pytest.fixture
def hook():
    with Webhook() as server:
        yield server


@pytest.fixture
def stack(tmp_path):
    with Stack.opened(tmp_path) as opened:
        yield opened


@pytest.fixture
def told(monkeypatch):
    """Gives the messages that a tick queues, and sends none."""
    monkeypatch.setenv("KERNELGATE_ALERTS", "json://127.0.0.1/unused")
    monkeypatch.setattr(dispatch, "_start", lambda *_: None)

    def tick(workspace):
        before = workspace.db.query(DeliveryRow).count()
        dispatch.tick(workspace)
        return [row.body for row in workspace.db.query(DeliveryRow).order_by(DeliveryRow.id)[before:]]

    return tick


def send_to(urls, workspace, monkeypatch):
    """Without the processes that would ask Apprise whether it takes them."""
    monkeypatch.setenv("KERNELGATE_ALERTS", urls)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "_start", lambda *_: None)
        dispatch.tick(workspace)


def deliver(workspace):
    workspace.db.expire_all()
    dispatch.tick(workspace)
    for process in dispatch.senders.values():
        assert process.wait() == 0
    return alerts.health(workspace.db)


def titles(workspace):
    return [row.title for row in workspace.db.query(NoticeRow).order_by(NoticeRow.id)]


@on_either
def test_history_is_not_replayed_and_a_run_is_one_message_once_it_has_ended(stack, told):
    stack.check()
    assert told(stack.workspace) == []
    assert "mine.op flipped on installed stack s1 (H200)" in titles(stack.workspace)
    with stack.run.recorded("check"):
        stack.check(tma="crashed", reason="it aborted", winner="slow")
        assert told(stack.workspace) == []
    assert told(stack.workspace) == [
        "• tma was lost on installed stack s1 (H200). tma: crashed: it aborted\n"
        "• mine.op flipped on installed stack s1 (H200). fast → slow in 2 buckets. as measured"
    ]
    stack.check(tma="crashed", winner="slow")
    assert told(stack.workspace) == []


@on_either
def test_an_interrupted_run_loses_nothing(stack, told):
    told(stack.workspace)
    with pytest.raises(KeyboardInterrupt), stack.run.recorded("check"):
        stack.check()
        raise KeyboardInterrupt
    [message] = told(stack.workspace)
    assert "1 feature on" in message and "baseline → fast" in message


@on_either
def test_pins_and_their_lapses_are_told_and_a_flip_that_a_pin_holds_back_is_not(stack, told):
    stack.check()
    told(stack.workspace)
    pins.Action(stack.run, STACK, "op", None, "on call", "loss spikes").pin("slow")
    assert told(stack.workspace) == [
        "• on call pinned mine.op on installed stack s1 (H200). fast → slow in 2 buckets. Why: loss spikes"
    ]
    stack.check(winner=None)
    stack.edit()
    stack.check(winner=None)
    assert told(stack.workspace) == []
    stack.check(winner=None, wrong="slow")
    [message] = told(stack.workspace)
    assert "variant slow failed" in message and "A pin of mine.op stopped applying" in message


@on_either
def test_a_new_stack_is_compared_with_the_one_before(stack, told):
    stack.check()
    told(stack.workspace)
    Stack(stack.run, "s2").check(tma="unsupported", winner=None)
    assert told(stack.workspace) == ["• tma was lost on installed stack s2 (H200). tma: unsupported: it ran"]


@on_either
def test_a_candidate_is_called_one_and_its_verdict_is_told_once(stack, told):
    stack.check()
    told(stack.workspace)
    candidate = Stack(stack.run, "s2", candidate="triton==9")
    slower = Finding("slower", STACK, op="mine.op", before="fast", after="fast", speedup=0.5)
    slower.before_microseconds, slower.microseconds = 1, 2
    verdict = Verdict("triton==9", "python", {"triton": ("1", "9")}, findings=[slower]).entry()
    about = {"candidate": "triton==9", "against": STACK, "ops": [], "wheel": "", "status": "tried", "reason": ""}
    for _ in range(2):
        with stack.run.recorded("try"):
            candidate.check()
            stack.db.add(AttemptRow(run_id=stack.run.id, details=verdict, **about))
    [message] = told(stack.workspace)
    assert message.startswith("• Wait: triton==9 (not installed). It slows down mine.op. Kernels that")
    assert "mine.op, 0.50×" in message and message.count("Wait:") == 1
    assert "mine.op flipped on candidate triton==9 (H200, not installed)" in message and "tma" not in message


@on_either
def test_a_record_that_cannot_be_read_holds_up_no_other(stack, told):
    told(stack.workspace)
    about = {"candidate": "triton==9", "against": STACK, "ops": [], "wheel": "", "status": "tried", "reason": ""}
    with stack.run.recorded("try"):
        stack.db.add(AttemptRow(run_id=stack.run.id, details={}, **about))
    stack.check()
    first, second = told(stack.workspace)
    assert "What run 1 found can't be read" in first and "mine.op flipped" in second


@on_either
def test_a_failure_is_told_when_it_starts_and_when_it_ends(stack, told):
    told(stack.workspace)
    for _ in range(3):
        with pytest.raises(Unfinished), stack.run.recorded("check"):
            raise Unfinished("the disk is full")
    for _ in range(2):
        with stack.run.recorded("check"):
            stack.run.report.error("mine can't be imported")
    first, second = told(stack.workspace)
    assert first == "• Run 1 (check) failed. the disk is full"
    assert "mine can't be imported" in second and "finished, after the last had failed" in second


@on_either
def test_a_release_is_for_the_feed_unless_it_adds_or_drops_a_watched_name(tmp_path, told):
    watchlist = """
    sources: {demo: {kind: folder, package: demo, path: wheels}}
    features: {demo.old: {source: demo, symbol: demo.old}, demo.new: {source: demo, symbol: demo.new}}
    """
    with Stack.opened(tmp_path, watchlist) as stack:

        def release(version, code):
            build(tmp_path / "wheels", {"demo/__init__.py": code}, version=version)
            with stack.run.recorded("check"):
                poll(stack.run)
                inspection.look_inside(stack.run)
                assert told(stack.workspace) == []
                stack.check(winner="slow" if "new" in code else "fast")
            return told(stack.workspace)

        release("1.0", "old = 1")
        assert release("1.1", "old = 2") == []
        assert titles(stack.workspace)[-1] == "demo 1.1 is out"
        [message] = release("2.0", "new = 1")
    assert all(words in message for words in ("demo 2.0 drops demo.old", "demo 2.0 adds demo.new", "fast → slow"))


@on_either
def test_a_source_is_told_of_only_when_its_state_changes(project, upstream, told, home):
    path = project.write("watchlist.yaml", f"sources: {{up: {{kind: feed, url: '{upstream.url}/releases.atom'}}}}")

    def tick(polling=True):
        with open_workspace(path) as workspace:
            if polling:
                poll(Run(workspace))
            return told(workspace)

    tick(polling=False)
    [message] = tick()
    assert "The source up is failing" in message and "404" in message
    assert tick() == []
    upstream.feed("v1.0")
    assert tick() == ["• The source up can be read again."]
    let_pass(home, days=90)
    assert tick(polling=False) == ["• The source up is stale. Cause: it was last read 90 days ago."]
    assert tick(polling=False) == []
    assert tick() == ["• The source up is no longer stale."]


def test_a_message_fits_a_chat_and_starts_with_the_worst():
    notices = [wording.notice(wording.Kind.FLIP, f"op {number} flipped", "x" * 5000) for number in range(100)]
    message = wording.message([*notices, wording.notice(wording.Kind.LOST, "tma.swizzle_128b was lost")])
    assert (message.title, message.severity) == ("kernelgate: tma.swizzle_128b was lost (and 100 more)", "failure")
    assert len(message.title + message.body) < 2000 and message.body.endswith("more, on the dashboard.")


def test_delivery_is_retried_only_where_it_failed_and_then_given_up(stack, hook, monkeypatch, home):
    with Webhook() as down:
        down.status = 503
        send_to(f"{hook.url}, {down.url},{hook.url}", stack.workspace, monkeypatch)
        stack.check()
        assert deliver(stack.workspace) == (2, 1, 1, 0, "entry 2 of KERNELGATE_ALERTS: it answered with HTTP 503")
        down.status = 200
        let_pass(home, minutes=1)
        assert deliver(stack.workspace) == (2, 0, 2, 0, None)
        assert len(hook.taken) == 1 and hook.taken == down.taken

        down.status = 503
        stack.check(winner="slow")
        deliver(stack.workspace)
        let_pass(home, days=4)
        assert deliver(stack.workspace)[:4] == (2, 0, 3, 1)
    assert not any(b"s3cret" in path.read_bytes() for path in home.rglob("*") if path.is_file())


@on_either
def test_retries_back_off(stack, told, home):
    told(stack.workspace)
    stack.check()
    for minutes, attempts in ((0, 1), (0, 1), (1, 2), (1, 3), (1, 4), (1, 4), (1, 5)):
        let_pass(home, minutes=minutes)
        stack.db.expire_all()
        told(stack.workspace)
        assert stack.db.query(DeliveryRow).one().attempts == attempts
    assert outbox.wait_after(10_000) == timedelta(hours=1)


def test_a_bad_url_is_reported_at_once_without_being_shown(tmp_path, capfd):
    with Stack.opened(tmp_path, "alerts: ['slak://s3cret/s3cret']") as stack:
        assert deliver(stack.workspace).last_error == f"entry 1 of the watchlist's alerts: {sender.BAD_URL}"
    assert "s3cret" not in "".join(capfd.readouterr())


def test_a_hung_destination_holds_up_nothing(stack, hook, monkeypatch):
    with Webhook() as hung:
        hung.answers.clear()
        send_to(f"{hung.url} {hook.url}", stack.workspace, monkeypatch)
        stack.check()
        dispatch.tick(stack.workspace)
        until(hung.asked.is_set)
        stack.check(winner="slow")
        until(lambda: dispatch.tick(stack.workspace) or len(hook.taken) == 2)
        assert hung.taken == []
        assert "no answer" in sender.send(hung.url, wording.Message("t", "b", "info"), deadline=0.2)
        hung.answers.set()
        assert {process.wait() for process in dispatch.senders.values()} == {0}


def test_the_service_tells_of_a_pin_from_the_command_line(stack, project, hook):
    stack.check()
    with serving(project, "--offline", KERNELGATE_ALERTS=hook.url) as server:
        until(lambda: alerts.health(stack.db).destinations)
        project.run("flags", "pin", "op", "slow", "--stack", STACK, "--who", "on call", "--why", "loss spikes")
        until(lambda: any("on call pinned mine.op" in message["title"] for message in hook.taken))
        assert "s3cret" not in server.output()
    assert not any("baseline → fast" in message["message"] for message in hook.taken)


def test_a_sender_that_dies_is_reported(stack, hook, monkeypatch):
    monkeypatch.setenv("KERNELGATE_ALERTS", hook.url)
    monkeypatch.setattr(dispatch.processes, "main_of", lambda module: ["sh", "-c", "exit 9"])
    error = until(lambda: dispatch.tick(stack.workspace) or alerts.health(stack.db).last_error)
    assert error.endswith("ended with code 9")


@pytest.fixture
def hostile():
    return wording.message([wording.notice(wording.Kind.SOURCE, HOSTILE, HOSTILE)])


def assert_inert(*texts):
    for text in texts:
        assert "channel" in text and [words for words in ACTIVE if words in text] == []


def test_text_stays_text_in_a_webhook(hook, hostile):
    assert sender.send(hook.url, hostile) is None
    assert_inert(hook.taken[0]["title"], hook.taken[0]["message"])


@pytest.mark.parametrize("options", ["", "?blocks=yes", "?format=markdown"])
def test_text_stays_text_in_slack(hook, hostile, monkeypatch, options):
    url = f"slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ/{options}"
    monkeypatch.setattr(type(sender._plugin(url)), "webhook_url", f"http://{hook.address}")
    assert sender._plugin(url).webhook_url == f"http://{hook.address}"
    assert sender.send(url, hostile) is None
    assert_inert(json.dumps(hook.taken[0]["attachments"], ensure_ascii=False))


def test_text_stays_text_in_mail(hostile):
    with Mailbox() as box:
        assert sender.send(box.url, hostile) is None
    [mail] = box.mails
    assert box.recipients == ["<team@example.org>"] and "Bcc" not in mail
    assert_inert(mail["Subject"], *(part.get_content() for part in mail.walk() if not part.is_multipart()))


def test_a_redirect_to_a_page_is_no_delivery(hook):
    hook.status = 302
    assert "HTTP 302" in sender.send(hook.url, wording.Message("t", "b", "info"))
    assert sender.send(f"{hook.url}?redirect=yes", wording.Message("t", "b", "info")) is None
