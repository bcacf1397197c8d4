"""Workers that are started ahead of their job."""

import os
import sys

import pytest

from kernelgate.service.core.records import StackInfo
from kernelgate.service.execution.executors import Job, local, spares


@pytest.mark.parametrize(("gpu", "cores", "count"), [(None, 64, 0), ("GPU-1", 4, 0), ("GPU-1", 8, 1), ("GPU-1", 64, 3)])
def test_there_is_room_only_beside_a_gpu_with_cores_to_spare(monkeypatch, gpu, cores, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert spares.room(gpu) == count


@pytest.mark.slow
def test_a_spare_reads_its_jobs_flags_and_modules_and_none_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(spares, "room", lambda _: 1)
    children, start = [], local._Child.__init__
    monkeypatch.setattr(local._Child, "__init__", lambda self, *args: children.append(self) or start(self, *args))
    executor, log = local.LocalExecutor(sys.executable, tmp_path), tmp_path / "log"

    def run(word):
        (tmp_path / "noting.py").write_text(
            f"import os\nwith open({str(log)!r}, 'a') as log:\n"
            f"    print({word!r}, open(os.environ['KERNELGATE_FLAGS']).read(), file=log)\n"
        )
        stack, tasks = StackInfo(id="s", description={}), [{"kind": "module", "module": "noting"}]
        job = Job(tasks, stack, 60, modules=["noting"], path=[str(tmp_path)], flags=word.upper().encode())
        assert [result.status for _, result in executor.run(job)] == ["done"]

    with pytest.raises(KeyboardInterrupt), executor.starting_ahead():
        run("a")
        run("bb")
        assert [child.is_running() for child in children] == [False, False, True]
        children[-1].stop()  # as if it were killed for memory
        run("ccc")
        raise KeyboardInterrupt
    assert log.read_text().splitlines() == ["a A", "bb BB", "ccc CCC"]
    assert [child.is_running() for child in children] == [False] * 5
