"""One job's tasks in several processes at once. Probing and checking are mostly compiling, on one core each."""

import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic

from kernelgate.protocol import AnyTask
from kernelgate.service.core.records import Result
from kernelgate.service.execution.executors import Answers
from kernelgate.status import FAILURES, Status

_MOST = 14
_CORES_EACH, _GPU_BYTES_EACH = 9 / 8, 6 << 30
_SLOW_SECONDS = (
    12  # a task that outlasts a worker's start and a kernel's compile: its group would end long after the rest
)
_WORTH_SHARING = 4  # tasks left in a group; with fewer, a second process would mostly repeat the first one's compiles


def room(gpu: str | None) -> int:
    """How many processes this machine and this GPU can take. A CPU's ops use all its cores already."""
    import pynvml

    # Under MPS, one process's fault ends the others' work too, and they would be blamed.
    if gpu is None or os.access(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), os.F_OK):
        return 1
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
            if pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT:  # it takes one process
                return 1
            free = int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 1
    return max(1, min(_MOST, int(len(os.sched_getaffinity(0)) / _CORES_EACH), free // _GPU_BYTES_EACH))


def run(
    in_turn: Callable[[Iterable[AnyTask]], Answers[AnyTask]],
    interrupt: Callable[[], None],
    tasks: Iterable[AnyTask],
    count: int,
) -> Answers[AnyTask]:
    """A group stays in one process, until it proves slow or another is idle: that one then takes half of the rest.

    A task marked `alone` waits until it has the GPU to itself. So does one that went unanswered, as for want of memory.

    `in_turn` runs tasks one after another, and `interrupt` ends every process that it has started.
    """
    tasks = list(tasks)
    again, board = [task for task in tasks if task.get("alone")], _Board(t for t in tasks if not t.get("alone"))
    count = min(count, len(board.waiting))
    answers: queue.SimpleQueue[tuple[AnyTask, Result] | BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            for answer in in_turn(board.share()):
                if answer[1].status in FAILURES and "group" in answer[0]:
                    board.failed.add(answer[0]["group"])
                answers.put(answer)
            answers.put(None)
        except BaseException as error:
            answers.put(error)

    with ThreadPoolExecutor(max(count, 1)) as pool:
        workers = [pool.submit(work) for _ in range(count)]
        try:
            while count:
                if (answer := answers.get()) is None:
                    count -= 1
                elif isinstance(answer, BaseException):
                    raise answer
                elif answer[1].status == Status.UNKNOWN and not (answer[1].refused or answer[1].foreseen):
                    again.append(answer[0])
                else:
                    yield answer
        finally:
            board.closed = True
            while count and wait(workers, timeout=0.05).not_done:  # a process may be starting at this moment
                interrupt()
    yield from in_turn(task for task in again if task.get("group") not in board.failed)


@dataclass
class _Share(Generic[AnyTask]):
    tasks: deque[AnyTask]
    since: float = field(default_factory=time.monotonic)  # when its process was last given one


class _Board(Generic[AnyTask]):
    """The tasks that no process has started."""

    def __init__(self, tasks: Iterable[AnyTask]) -> None:
        grouped: dict[object, deque[AnyTask]] = defaultdict(deque)
        for task in tasks:
            grouped[task.get("group", id(task))].append(task)
        self.waiting, self.closed = deque(grouped.values()), False
        self.failed: set[object] = set()
        self._shares: list[_Share[AnyTask]] = []
        self._lock = threading.Lock()

    def share(self) -> Iterator[AnyTask]:
        """One process's."""
        self._shares.append(own := _Share[AnyTask](deque()))
        while not self.closed:
            with self._lock:
                own.tasks, own.since = own.tasks or self._take(), time.monotonic()
                if not own.tasks:
                    return
                task = own.tasks.popleft()
            if task.get("group") not in self.failed:
                yield task

    def _take(self) -> deque[AnyTask]:
        slow = [share.tasks for share in self._shares if time.monotonic() - share.since > _SLOW_SECONDS]
        if len(longest := max(slow, key=len, default=deque())) < 2:
            if self.waiting:
                return self.waiting.popleft()
            if len(longest := max((share.tasks for share in self._shares), key=len)) < _WORTH_SHARING:
                return deque()
        return deque(reversed([longest.pop() for _ in range(len(longest) // 2)]))
