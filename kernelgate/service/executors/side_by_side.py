"""One job's tasks in several processes at once. Checking variants is mostly compiling, which takes one core each."""

import contextlib
import os
import queue
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from kernelgate.service.executors import Task
from kernelgate.service.records import Result
from kernelgate.status import FAILURES, Status

Answers = Generator[tuple[Task, Result], None, None]

_MOST = 8
_CORES_EACH, _GPU_BYTES_EACH = 2, 10 << 30


def room(gpu: str | None) -> int:
    """How many processes this machine and this GPU can take. A CPU's ops use all its cores already."""
    import pynvml

    # Under MPS, one process's fault ends the others' work too, and they would be blamed.
    if gpu is None or os.access(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), os.F_OK):
        return 1
    try:
        pynvml.nvmlInit()
        try:
            free = int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu)).free)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 1
    return max(1, min(_MOST, len(os.sched_getaffinity(0)) // _CORES_EACH, free // _GPU_BYTES_EACH))


def run(
    in_turn: Callable[[Iterable[Task]], Answers], interrupt: Callable[[], None], tasks: Iterable[Task], count: int
) -> Answers:
    """A group stays in one process. What goes unanswered, as for want of memory, is asked again with the GPU alone.

    `in_turn` runs tasks one after another, and `interrupt` ends every process that it has started.
    """
    grouped: dict[object, list[Task]] = defaultdict(list)
    for task in tasks:
        grouped[task.get("group")].append(task)
    groups, count = deque(grouped.values()), min(count, len(grouped))
    answers: queue.SimpleQueue[tuple[Task, Result] | BaseException | None] = queue.SimpleQueue()
    again, failed, stopping = [], set(), False

    def share() -> Iterator[Task]:
        with contextlib.suppress(IndexError):
            while True:
                yield from (task for task in groups.popleft() if not stopping)

    def work() -> None:
        try:
            for answer in in_turn(share()):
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
                elif answer[1].status == Status.UNKNOWN and not answer[1].refused:
                    again.append(answer[0])
                else:
                    if answer[1].status in FAILURES and "group" in answer[0]:
                        failed.add(answer[0]["group"])
                    yield answer
        finally:
            stopping = True
            while count and wait(workers, timeout=0.05).not_done:  # a process may be starting at this moment
                interrupt()
    yield from in_turn(task for task in again if task.get("group") not in failed)
