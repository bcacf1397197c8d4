"""The CUDA C++ probes on Hopper."""

import re

import pytest
import torch

from kernelgate.probes import registry, support

SUPPORTED = [
    *(f"tma.swizzle_{name}" for name in ("none", "32b", "64b", "128b")),
    *(f"tma.l2_promotion_{name}" for name in ("none", "64b", "128b", "256b")),
    "tma.rank_5",
    *(f"cluster.{name}" for name in ("size_2", "size_16", "dsmem")),
    *(f"groups.{name}" for name in ("tile_reduce", "grid_sync", "cluster_sync")),
    *(f"warp.{name}" for name in ("shuffle", "vote", "match", "redux")),
    *(f"memory.{name}" for name in ("cp_async", "mbarrier", "l2_persistence")),
    "mma.wmma",
    "mma.sync",
    "mma.wgmma",
    "dtype.fp8",
]
EXPECTED = dict.fromkeys(SUPPORTED, "supported") | {
    "tma.swizzle_128b_atom_32b": "unsupported: driver",
    "tma.l2_promotion_persistent": "absent",
    "tma.dtype_fp4": "unsupported: driver",
    "tma.dtype_fp6": "unsupported: driver",
    "cluster.size_32": "unsupported: hardware",
    "cluster.preferred_dimension": "emulated",
    "mma.tcgen05": "unsupported: hardware",
    "dtype.fp6": "emulated",
    "dtype.fp4": "emulated",
}


def run(name):
    try:
        outcome = registry.find(name).run(name)
    except Exception as error:
        if (outcome := support.refusal(error)) is None:
            raise
    torch.cuda.synchronize()
    return outcome


@pytest.mark.parametrize("name", EXPECTED)
def test_feature(name):
    outcome = run(name)
    details = {key: value for key, value in outcome.details.items() if key != "layout"}
    print(f"{name}: {outcome.status}: {outcome.reason} {details}")
    assert re.match(EXPECTED[name], f"{outcome.status}: {outcome.reason}")


@pytest.mark.parametrize("direction", ["load", "store"])
def test_each_direction_of_a_swizzle_has_the_round_trips_layout_in_a_process_of_its_own(direction):
    from kernelgate.probes import own_process, tma

    outcome = own_process.run(tma.swizzled_copy, "128b", direction)
    assert (outcome.status, outcome.details) == ("supported", run("tma.swizzle_128b").details)


def test_probing_persistence_restores_the_limit():
    from kernelgate.cuda.kernel import call, driver

    torch.zeros(1, device="cuda")
    limit = driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
    original = call(driver.cuCtxGetLimit, limit)
    call(driver.cuCtxSetLimit, limit, 2**20)
    try:
        before = call(driver.cuCtxGetLimit, limit)
        run("memory.l2_persistence")
        assert call(driver.cuCtxGetLimit, limit) == before
    finally:
        call(driver.cuCtxSetLimit, limit, original)


def test_without_the_window_no_persistence_is_seen(monkeypatch):
    from kernelgate.cuda.kernel import launch_attribute
    from kernelgate.probes import memory

    monkeypatch.setattr(memory, "_window", lambda buffer: launch_attribute("PRIORITY", "priority", 0))
    outcome = run("memory.l2_persistence")
    print(outcome)
    assert outcome.status == "emulated"


def test_ptx_newer_than_the_driver_is_the_drivers_refusal():
    from kernelgate.cuda import compiler, kernel

    ptx = compiler.build('extern "C" __global__ void k() {}', kernel.arch(0)).ptx
    with pytest.raises(kernel.DriverError) as refused:
        kernel.Kernel(re.sub(r"\.version \S+", ".version 99.9", ptx).encode() + b"\0", "k", 0)
    print(refused.value)
    assert support.refusal(refused.value).reason.startswith("driver: ")
