"""One rank of a probe that needs a process for each GPU. Run as a script: distributed_kernels.py JOB RANK.

It imports nothing of kernelgate's, and imports torch only once the right NCCL is loaded. Every rank has the same seed,
so each knows the others' data and can check its own result.
"""

import copy
import ctypes
import faulthandler
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

_COUNT = 1 << 19
_PR_SET_PDEATHSIG = 1
_WIN_COLL_SYMMETRIC = 1


def fsdp2(device: Any, rank: int, size: int) -> bool:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    whole: Any = nn.Sequential(nn.Linear(32, 16 * size), nn.Tanh(), nn.Linear(16 * size, 4 * size)).to(device)
    sharded: Any = copy.deepcopy(whole)
    mesh = init_device_mesh(device.type, (size,))
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh)
    pairs = list(zip(sharded.parameters(), whole.parameters(), strict=True))
    # Every check is made whatever the earlier ones gave, since the other ranks wait in its collectives.
    checks = [torch.equal(part.to_local(), full.chunk(size)[rank]) for part, full in pairs]
    for _ in range(2):
        batch = torch.randn(size, 8, 32).to(device)
        output, expected = sharded(batch[rank]), whole(batch)
        output.square().mean().backward()
        expected.square().mean().backward()
        checks += [
            _close(output, expected[rank]),
            *(_close(part.grad.full_tensor(), full.grad) for part, full in pairs),
        ]
        with torch.no_grad():
            for parameter in (*sharded.parameters(), *whole.parameters()):
                parameter.sub_(parameter.grad)
                parameter.grad = None
    return all(checks)


def symmetric_memory(device: Any, rank: int, size: int) -> bool:
    import torch
    from torch.distributed import _symmetric_memory, group

    held, given = _random(device, size), _random(device, size)
    mine = _symmetric_memory.empty(_COUNT, dtype=torch.float32, device=device)
    assert group.WORLD
    handle = _symmetric_memory.rendezvous(mine, group.WORLD)
    theirs = handle.get_buffer((rank + 1) % size, (_COUNT,), torch.float32)
    mine.copy_(held[rank])
    handle.barrier()
    read = theirs.clone()
    theirs.copy_(given[rank])
    handle.barrier()
    return torch.equal(mine, given[rank - 1]) and torch.equal(read, held[(rank + 1) % size])


def all_reduce(device: Any, rank: int, size: int, buffer: Any = None) -> bool:
    import torch

    data = _random(device, size)
    total = data[rank].clone() if buffer is None else buffer.copy_(data[rank])
    torch.distributed.all_reduce(total)
    return torch.equal(total, data.sum(0))


def all_reduce_in_window(device: Any, rank: int, size: int) -> bool:
    import torch

    world: Any = torch.distributed.group.WORLD
    communicator = ctypes.c_void_p(world._get_backend(device)._comm_ptr())
    address, window, length = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(4 * _COUNT)
    _nccl("ncclMemAlloc", ctypes.byref(address), length)
    _nccl("ncclCommWindowRegister", communicator, address, length, ctypes.byref(window), _WIN_COLL_SYMMETRIC)
    assert address.value
    storage: Any = torch._C._construct_storage_from_data_pointer(address.value, device, length.value)
    return all_reduce(device, rank, size, torch.empty(0, device=device).set_(storage, 0, (_COUNT,), (1,)))


def _nccl(function: str, *args: Any) -> None:
    if code := getattr(ctypes.CDLL("libnccl.so.2"), function)(*args):
        raise RuntimeError(f"{function} gave error {code}")


def _random(device: Any, size: int) -> Any:
    """A row for each rank. Small whole numbers add up exactly, in any order."""
    import torch

    return torch.randint(1024, (size, _COUNT)).to(device, torch.float32)


def _close(output: Any, reference: Any) -> bool:
    return bool((output - reference).abs().max() <= 0.01 * reference.abs().max())


def _run(job: dict[str, Any], rank: int) -> bool:
    if job["nccl"]:
        ctypes.CDLL(job["nccl"], mode=os.RTLD_GLOBAL)
    import torch

    distributed: Any = torch.distributed
    device, size = torch.device(job["devices"][rank]), len(job["devices"])
    store = distributed.FileStore(str(Path(job["folder"], "store")), size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        distributed.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    torch.manual_seed(job["seed"])
    right: bool = globals()[job["program"]](device, rank, size)
    # Nobody leaves while another may still be using its memory.
    store.set(f"finished {rank}", "")
    store.wait([f"finished {other}" for other in range(size)])
    return right


def _main(job: dict[str, Any], rank: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    code = 1
    try:
        Path(job["folder"], f"{rank}.json").write_text(json.dumps(_run(job, rank)))
        code = 0
    except Exception as error:
        traceback.print_exc()
        Path(job["folder"], f"{rank}.error").write_text(" ".join(f"{type(error).__name__}: {error}".split()))
    finally:
        os._exit(code)  # an orderly end waits for ranks that may have failed


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]), int(sys.argv[2]))
