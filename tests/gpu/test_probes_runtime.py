"""The allocator, graph, NCCL and distributed probes, and the benchmarks of the stack, on a Hopper GPU.

What needs several GPUs is also run with a single rank, which goes through the same calls.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch

from kernelgate.benchmarks import all_reduce
from kernelgate.benchmarks import registry as benchmarks
from kernelgate.probes import allocator, distributed, nccl, registry, support
from kernelgate.status import Unanswerable

ONE_RANK = ["cuda:0"]


def run(name):
    try:
        outcome = registry.find(name).run(name)
    except Unanswerable as why:
        outcome = registry.Outcome("unknown", str(why))
    except Exception as error:
        if (outcome := support.refusal(error)) is None:
            raise
    print(f"{name}: {outcome.status}: {outcome.reason} {outcome.details}")
    return outcome


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("allocator.pools", "supported"),
        ("allocator.cross_stream_reuse", "supported"),
        ("allocator.max_pool_size", "absent"),
        ("graphs.capture", "supported"),
        ("graphs.multi_stream", "supported"),
        ("graphs.update", "supported"),
        ("nccl.nvlink_c2c", "unsupported"),
        ("allocator.managed_pools", "supported"),
    ],
)
def test_with_one_gpu(name, status):
    outcome = run(name)
    assert outcome.status == status, outcome.reason


@pytest.mark.parametrize(
    "name",
    [
        "nccl.all_reduce",
        "nccl.alltoall",
        "nccl.symmetric_windows",
        "nccl.nvls",
        "torch.fsdp2",
        "torch.symmetric_memory",
    ],
)
def test_with_too_few_gpus(name):
    if torch.cuda.device_count() > 1:
        pytest.skip("there are enough GPUs")
    outcome = run(name)
    assert (outcome.status, outcome.reason) == ("unknown", "it needs two GPUs, and this stack has 1")


@pytest.mark.parametrize(
    "over",
    [nccl.all_reduce_over, nccl.alltoall_over, distributed.fsdp2_over, distributed.symmetric_memory_over],
    ids=lambda function: function.__name__,
)
def test_with_a_single_rank(over):
    outcome = over(ONE_RANK)
    print(outcome.reason)
    assert outcome.status == "supported"


def test_a_single_rank_registers_a_window_but_has_no_kernel_to_show():
    with pytest.raises(Unanswerable, match="is right, but NCCL's log doesn't say"):
        nccl.symmetric_windows_over(ONE_RANK)


def test_a_single_rank_never_shows_nvls():
    try:
        reason = nccl.nvls_over(ONE_RANK).reason
    except Unanswerable as why:  # the GPU is on a switch
        reason = str(why)
    print(reason)
    assert reason.startswith("hardware:") or "is right, but NCCL's log doesn't say" in reason


def test_data_crosses_the_link_to_the_host():
    assert nccl.cross_host_link(torch).status == "supported"


def test_a_pool_keeps_to_its_limit_and_an_unknown_attribute_is_the_drivers_refusal(monkeypatch):
    with contextlib.closing(allocator.Pool(limit=64 << 20)) as pool:
        assert (pool.refuses(32 << 20), pool.refuses(1 << 30)) == (False, True)
    monkeypatch.setattr(allocator, "_constant", lambda name: 9999)
    assert run("allocator.max_pool_size").reason.startswith("driver:")


@pytest.mark.parametrize("name", ["stack.allocator", "stack.graph", "stack.compiled_speed", "stack.compile_time"])
def test_a_benchmark_gives_a_sample_of_each_variant(name):
    benchmark = benchmarks.known()[name]
    with mock.patch.dict(os.environ):  # Inductor would point later tests at its own ptxas
        samplers = benchmark.setup(torch.device("cuda:0"))
        samples = {variant: [round(sample(), 1) for _ in range(3)] for variant, sample in samplers.items()}
    print(name, samples)
    assert tuple(samples) == benchmark.variants
    assert all(min(times) > 0 for times in samples.values())


def test_the_all_reduce_benchmark_runs_with_a_single_rank():
    assert all_reduce.over(ONE_RANK)() > 0
