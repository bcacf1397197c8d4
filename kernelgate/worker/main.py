"""The worker's loop. Standard input brings the job, and then each task when its turn has come, so that two workers can
take turns on one GPU. Events go to a pipe of their own. `kernelgate/protocol.py` has the messages.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import json
import os
import sys
import traceback
import warnings

from kernelgate.flags.lookup import FlagsWarning
from kernelgate.protocol import Answer, Event, Setup, Task
from kernelgate.status import FAILURES, Status, Unanswerable
from kernelgate.worker import file_trace, keeper, op_files, resource_errors, tasks
from kernelgate.worker.context import Context
from kernelgate.worker.expectation import Expectation


def main(results_fd: int) -> None:
    keeper.fork(results_fd)
    faulthandler.enable()
    warnings.simplefilter("ignore", FlagsWarning)
    os.set_inheritable(results_fd, False)
    results, worker = os.fdopen(results_fd, "w", encoding="utf-8"), os.getpid()

    def send(event: Event) -> None:
        if os.getpid() != worker:  # the code under test forked, and a second answer would be taken for the next task's
            os._exit(0)
        with contextlib.suppress(OSError, ValueError):  # it may have closed its output, too
            sys.stdout.flush()
        print(json.dumps(event, default=str), file=results, flush=True)

    requests = map(json.loads, os.fdopen(os.dup(0), encoding="utf-8"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that the code under test can't read them
    job: Setup = next(requests)
    sys.path += job["path"]
    context = Context(job["gpu"], job["helpers"], send, job["base"])
    candidate = Expectation(job["expected"])
    if job["torch"]:
        _import_torch("torch")
    if job["ahead"]:
        _import_torch("torch.fx.experimental.symbolic_shapes")  # a first backward pass would spend a second on it
        if next(requests, None) is None:
            os._exit(0)
    for module in job["modules"]:
        file_trace.import_module(module)
    send({"event": "ready"})

    task: Task
    for task in requests:
        result = op_files.attested(task, functools.partial(_run, context, task))
        # After a fault nothing in this process can be trusted, least of all its CUDA context.
        is_well = _gpu_is_well()
        last = result["status"] in FAILURES or not is_well or context.is_spent
        if _may_be_for_want_of_memory(result, is_well) and resource_errors.is_crowded_out(context):
            result = {"status": Status.UNKNOWN, "reason": f"out of memory, which other work holds ({result['reason']})"}
        if intruder := candidate.intruder():
            result = {"status": Status.UNKNOWN, "reason": intruder, "refused": True}
        send({"event": "result", "answer": result, "last": last})
        if last:
            break
    os._exit(0)  # a variant may have left threads behind


def _import_torch(module: str) -> None:
    """A fifth of its time would go on searching for garbage, and a check starts many workers."""
    gc.disable()
    with contextlib.suppress(Exception):  # the task that needs it will say why it can't be imported
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _run(context: Context, task: Task) -> Answer:
    context.at_fault = None
    try:
        return {"status": Status.DONE, **tasks.run(context, task)}
    except Unanswerable as why:
        return {"status": Status.UNKNOWN, "reason": str(why), "foreseen": True}
    except (Exception, SystemExit) as error:
        lines = str(error).strip().splitlines()
        reason = f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
        reason += "".join(f" {note.splitlines()[0][:400]}" for note in getattr(error, "__notes__", [])[-1:] if note)
        if lacking := resource_errors.behind(error):
            return {"status": Status.UNKNOWN, "reason": f"out of {lacking} ({reason})"}
        traceback.print_exc()
        if context.at_fault is error:
            return {"status": Status.CRASHED, "reason": reason}
        return {"status": Status.UNKNOWN, "reason": reason, "faulty": True}


def _may_be_for_want_of_memory(result: Answer, gpu_is_well: bool) -> bool:
    """A fault on the GPU never is, nor is a wrong answer."""
    is_refusal = result["status"] in (Status.CRASHED, Status.UNSUPPORTED)
    return is_refusal and (gpu_is_well or resource_errors.behind(result["reason"]) is not None)


def _gpu_is_well() -> bool:
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
