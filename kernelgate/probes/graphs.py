"""CUDA graphs. Inputs change after the capture, so only a replay can give the right answer."""

import graphlib
from collections.abc import Callable, Iterable
from typing import Any

from kernelgate.probes import support
from kernelgate.probes.registry import Outcome, probe
from kernelgate.status import Status

_COUNT = 4096
_LARGEST = 1 << 20


@probe("graphs.capture")
def capture() -> Outcome:
    torch = support.torch_on_gpu()
    x, total = _zeros(torch, 2)
    graph = _captured(torch, lambda: total.add_(x * x))
    expected = 0
    for _ in range(3):
        expected += x.random_(_LARGEST).cpu() ** 2
        graph.replay()
    return support.checked(torch.equal(total.cpu(), expected), "a captured graph was replayed on three new inputs")


@probe("graphs.multi_stream")
def multi_stream() -> Outcome:
    torch = support.torch_on_gpu()
    support.need("cuda.bindings.driver", "cuda-bindings")
    x, left, right, out = _zeros(torch, 4)
    side = torch.cuda.Stream()

    def fork_and_join() -> None:
        main = torch.cuda.current_stream()
        x.add_(1)
        side.wait_stream(main)
        torch.mul(x, x, out=left)
        with torch.cuda.stream(side):
            torch.mul(x, 3, out=right)
        main.wait_stream(side)
        torch.sub(left, right, out=out)

    graph = _captured(torch, fork_and_join)
    branches = width(_edges(graph.raw_cuda_graph()))
    given = x.random_(_LARGEST).cpu() + 1
    graph.replay()
    if not torch.equal(out.cpu(), given * given - 3 * given):
        return Outcome(Status.WRONG, "a graph captured from two streams gave the wrong answer")
    if branches < 2:
        return Outcome(Status.EMULATED, "two streams were captured correctly, but as a single chain")
    return Outcome(Status.SUPPORTED, "two streams were captured as parallel branches, and the replay is right")


@probe("graphs.update")
def update() -> Outcome:
    torch = support.torch_on_gpu()
    driver = support.need("cuda.bindings.driver", "cuda-bindings")
    from kernelgate.cuda.kernel import DriverError, call

    x, old_out, new_out = _zeros(torch, 3)
    old = _captured(torch, lambda: torch.mul(x, 3, out=old_out))
    new = _captured(torch, lambda: torch.mul(x, 5, out=new_out))
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    executable = call(driver.cuGraphInstantiate, driver.CUgraph(old.raw_cuda_graph()), 0)
    try:
        before = x.random_(_LARGEST).cpu()
        call(driver.cuGraphLaunch, executable, stream)
        after = x.random_(_LARGEST).cpu()
        call(driver.cuGraphExecUpdate, executable, driver.CUgraph(new.raw_cuda_graph()))
        call(driver.cuGraphLaunch, executable, stream)
        right = torch.equal(old_out.cpu(), 3 * before) and torch.equal(new_out.cpu(), 5 * after)
    except DriverError as error:
        if error.name not in ("CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE", "CUDA_ERROR_NOT_SUPPORTED"):
            raise
        return support.unsupported("driver", error)
    finally:
        driver.cuGraphExecDestroy(executable)
    return support.checked(right, "cuGraphExecUpdate gave an instantiated graph a new scalar and a new output")


def width(edges: Iterable[tuple[int, int]]) -> int:
    """The most nodes that are ready to run at once. A chain has one."""
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for earlier, later in edges:
        order.add(later, earlier)
    order.prepare()
    widest = 0
    while ready := order.get_ready():
        widest = max(widest, len(ready))
        order.done(*ready)
    return widest


def _edges(graph: int) -> list[tuple[int, int]]:
    from cuda.bindings import driver

    from kernelgate.cuda.kernel import DriverError

    count = 0
    for _ in range(2):  # the first call only counts them
        # CUDA 13 has one more list here than CUDA 12.
        code, earlier, later, *_, count = driver.cuGraphGetEdges(driver.CUgraph(graph), count)
        if int(code):
            raise DriverError("cuGraphGetEdges", int(code))
    return [(int(start), int(end)) for start, end in zip(earlier, later, strict=True)]


def _zeros(torch: Any, tensors: int) -> list[Any]:
    return [torch.zeros(_COUNT, dtype=torch.int64, device="cuda") for _ in range(tensors)]


def _captured(torch: Any, work: Callable[[], object]) -> Any:
    work()  # loads the kernels
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        work()
    return graph
