"""Runs jobs in child processes on this machine."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import selectors
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kernelgate.flags import paths
from kernelgate.protocol import AnyTask, Event, Go, Setup, Task
from kernelgate.service import processes
from kernelgate.service.config import variables
from kernelgate.service.core.errors import Unfinished
from kernelgate.service.core.records import Result
from kernelgate.service.execution.executors import Answers, Job, disk, side_by_side, spares, workload_variables
from kernelgate.status import FAILURES, Status

_BOOT = processes.WORKER / "boot.py"
_START_SECONDS = 180  # importing torch from a cold network disk isn't the first task's fault
_OUTPUT_BYTES = 16384
# They come for want of memory, or to every process of a machine that shuts down, and say nothing of the code that ran.
_OUTSIDE_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP}


class LocalExecutor:
    def __init__(
        self,
        python: str,
        scratch: Path,
        expected: Mapping[str, str] | None = None,
        pass_env: Sequence[str] = (),
        base: str = "",
    ) -> None:
        """Children share `scratch` for their compile caches. It starts empty, so that compile times are real.

        `expected` makes it a candidate's: a result is refused unless those versions of those packages are what loaded.
        `base` is the interpreter that it is a candidate for.
        """
        self._python, self._scratch, self._expected = python, scratch, expected
        self._pass_env, self._base = pass_env, base or python
        self._spares: spares.Spares[_Child] | None = None

    @contextlib.contextmanager
    def starting_ahead(self) -> Iterator[None]:
        """Around a series of jobs, whose processes may then be started before their turn. None is left afterwards."""
        outer, self._spares = self._spares, spares.Spares()
        try:
            with contextlib.closing(self._spares):
                yield
        finally:
            self._spares = outer

    def run(self, job: Job[AnyTask]) -> Answers[AnyTask]:
        """Each task's result. A task starts when its result is asked for, so two jobs can take turns.

        A job starts in a fresh process; a crash or hang loses one result.
        """
        children: list[_Child] = []

        def interrupt() -> None:
            for child in children:
                child.kill()

        in_turn = functools.partial(self._in_turn, job, children.append)
        if job.untimed:
            self._start_ahead(job)  # for the timings that follow
        if job.untimed and (count := side_by_side.room(job.stack.gpu if job.stack else None)) > 1:
            return side_by_side.run(in_turn, interrupt, job.tasks, count)
        return in_turn(job.tasks)

    def _in_turn(
        self, job: Job[AnyTask], started: Callable[["_Child"], None], tasks: Iterable[AnyTask]
    ) -> Answers[AnyTask]:
        dropped: set[str] = set()
        pending = (task for task in tasks if task.get("group") not in dropped)
        task = next(pending, None)
        while task:
            with self._start(job, started) as child:
                alive = True
                while task and alive:
                    result, alive = child.result(task, job.seconds)
                    disk.require_room(result, self._scratch)
                    if task["kind"] == "workload" and result.details:
                        result.details = workload_variables.screened(result.details, self._pass_env)
                    if result.status in FAILURES and "group" in task:
                        dropped.add(task["group"])
                    if not alive:
                        child.stop()  # a hung kernel shouldn't hold the GPU while the caller works
                    yield task, result
                    last, task = task, next(pending, None)
                    if result.redirected and task and task.get("group") != last.get("group"):
                        break  # or the next variant would never be checked under Triton's own ptxas

    @contextlib.contextmanager
    def _start(self, job: Job[AnyTask], started: Callable[["_Child"], None]) -> Iterator["_Child"]:
        spare = self._spares.take(_kind(job)) if self._spares and not job.untimed else None
        flags = spare.flags if spare else self._scratch / f"flags-{hashlib.sha256(job.flags).hexdigest()[:16]}.json"
        with contextlib.ExitStack() as stack:
            if spare:
                stack.callback(spare.stop)
            paths.write_atomically(flags, job.flags)  # another process may be reading it
            child = spare or self._spawn(job, flags, ahead=False)
            stack.callback(child.stop)
            started(child)
            if spare:
                spare.send({"go": True})
            if not job.untimed:
                self._start_ahead(job)
            child.wait_until_ready(max(_START_SECONDS, job.seconds))
            yield child

    def _start_ahead(self, job: Job[AnyTask]) -> None:
        """Workers for the next jobs like this one. Each has a flags file of its own, which its job will write."""

        def start() -> _Child:
            return self._spawn(job, self._scratch / f"flags-{uuid.uuid4().hex}.json", ahead=True)

        if self._spares and job.stack and job.torch and not job.variables:
            self._spares.fill(_kind(job), spares.room(job.stack.gpu), start)

    def _spawn(self, job: Job[AnyTask], flags: Path, *, ahead: bool) -> "_Child":
        environment = variables.for_stack(self._pass_env, candidate=self._expected is not None) | {
            "KERNELGATE_HOME": str(self._scratch),
            "KERNELGATE_FLAGS": str(flags),
            "TRITON_CACHE_DIR": str(self._scratch / "triton"),
            **job.variables,
        }
        if job.stack:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(job.stack.gpus) if job.all_gpus else job.stack.gpu or ""
        child = _Child(self._python, environment)
        child.send(
            {
                "gpu": job.stack.gpu if job.stack else None,
                "torch": job.stack is not None and job.torch,
                "modules": list(job.modules),
                "path": list(job.path),
                "helpers": list(job.helpers),
                "expected": dict(self._expected or {}),
                "base": self._base,
                "ahead": ahead,
            }
        )
        return child


def _kind(job: Job[AnyTask]) -> Hashable:
    """All that a worker is told as it starts."""
    return repr((job.stack, job.all_gpus, job.torch, job.variables, [*job.modules], [*job.path], [*job.helpers]))


class _Child:
    def __init__(self, python: str, environment: dict[str, str]) -> None:
        self._python, self.flags = python, Path(environment["KERNELGATE_FLAGS"])
        self._events, theirs = os.pipe()
        nvml = importlib.util.find_spec("pynvml")
        try:
            self._process = subprocess.Popen(
                [python, str(_BOOT), str(theirs), (nvml and nvml.origin) or ""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs],
                env=environment,
                start_new_session=True,  # so that whatever it starts can be stopped with it
            )
        except OSError as error:
            os.close(self._events)
            raise Unfinished(f"{python} can't be started: {error.strerror}") from None
        finally:
            os.close(theirs)
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._events, selectors.EVENT_READ)
        self._selector.register(self._stdout.fileno(), selectors.EVENT_READ)
        self._unread, self._output = b"", b""

    def send(self, message: Setup | Go | Task) -> None:
        with contextlib.suppress(BrokenPipeError):  # the wait for its answer will say how the child ended
            self._stdin.write(json.dumps(message).encode() + b"\n")
            self._stdin.flush()

    def wait_until_ready(self, seconds: float) -> None:
        if self._next(time.monotonic() + seconds) is None:
            _, why = self._ending(seconds)
            raise Unfinished(f"the worker didn't start in {self._python}: {why}\n{self._tail()[-2000:]}".strip())

    def result(self, task: Task, seconds: float) -> tuple[Result, bool]:
        """A task's result, and whether the child goes on."""
        self.send(task)
        deadline, to_blame, note = time.monotonic() + seconds, False, ""
        while event := self._next(deadline):
            if event["event"] == "blame":
                to_blame, note = event["on"], event.get("note", "")
            elif event["event"] == "result":
                result = Result(**event["answer"])
                result.output = self._tail() if result.status in FAILURES or result.faulty else ""
                return result, not event["last"]
        status, why = self._ending(seconds)
        if not to_blame:
            status, why = Status.UNKNOWN, f"{why}, outside the code under test"
        elif note:
            why += f" ({note})"
        return Result(status=status, reason=why, output=self._tail()), False

    def is_running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """Any thread may call this. The worker's keeper takes the signal, and kills all that is beneath it."""
        self._signal(signal.SIGTERM)

    def stop(self) -> None:
        if self._stdout.closed:
            return
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(60)  # the driver can take a while to let go of a hung kernel
        self._signal(signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()
        self._selector.close()
        self._stdout.close()
        os.close(self._events)

    def _signal(self, number: int) -> None:
        if not self._stdout.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _next(self, deadline: float) -> Event | None:
        """The next event, or None if the child has ended or the time is up."""
        while b"\n" not in self._unread:
            # The process is polled because a grandchild may keep the pipes open after it has died.
            ended = self._process.poll() is not None
            if self._read(0 if ended else 0.1):
                continue
            if ended or time.monotonic() > deadline:
                return None
        line, _, self._unread = self._unread.partition(b"\n")
        event: Event = json.loads(line)
        return event

    def _read(self, timeout: float) -> bool:
        """Take in what has come, and say whether any of it was events."""
        before = len(self._unread)
        for key, _ in self._selector.select(timeout):
            data = os.read(key.fd, 1 << 16)
            if not data:
                self._selector.unregister(key.fd)
            elif key.fd == self._events:
                self._unread += data
            else:
                self._output = (self._output + data)[-_OUTPUT_BYTES:]
        return len(self._unread) > before

    def _ending(self, seconds: float) -> tuple[Status, str]:
        code = self._process.poll()
        if code is None:
            return Status.TIMEOUT, f"no answer within {seconds:g} s"
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return Status.UNKNOWN if -code in _OUTSIDE_SIGNALS else Status.CRASHED, f"the process {how}"

    def _tail(self) -> str:
        """The process's latest output. It isn't cut by task, since it comes on another pipe than the results."""
        return self._output.decode(errors="replace").replace("\0", "")
