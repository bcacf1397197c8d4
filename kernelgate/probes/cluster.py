"""Thread-block clusters. Any size compiles, so only a launch can tell."""

from kernelgate.probes import support
from kernelgate.probes.cuda_code import Program
from kernelgate.probes.registry import Outcome, compiles, probe
from kernelgate.status import Status

_CLUSTERS = 3
_THREADS = 32  # as in cluster.cu
_REGULAR, _PREFERRED = 2, 4

ROLL_CALL = Program("cluster.cu", "roll_call", "barrier.cluster")
_SWAP = Program("cluster.cu", "swap", "mapa.shared::cluster", "ld.shared::cluster", "st.shared::cluster")


@probe("cluster.size_*", members=lambda: ["2", "4", "8", "16", "32"])
def size(ending: str) -> Outcome:
    if absent := _not_a_size(ending):
        return absent
    blocks = int(ending)
    torch = support.torch_on_gpu()
    kernel, _ = ROLL_CALL.load()
    from kernelgate.cuda.kernel import DriverError

    seen = torch.full((_CLUSTERS * blocks, 3), -1, dtype=torch.int32, device="cuda")
    for portable in (True, False):
        try:
            if not portable:
                kernel.allow_large_clusters()
            kernel.launch(_CLUSTERS * blocks, _THREADS, seen, cluster=blocks)
            break
        except DriverError as error:
            refused = error
    else:
        return support.unsupported("hardware", f"for {blocks} blocks, even as a non-portable size, {refused}")
    expected = [[cluster, rank, blocks] for cluster in range(_CLUSTERS) for rank in range(blocks)]
    how = "" if portable else ", only with the non-portable attribute"
    return support.checked(
        seen.tolist() == expected, f"clusters of {blocks} blocks ran and met at a barrier{how}", portable=portable
    )


@compiles("cluster.size_*", "nvrtc")
def size_compiles(ending: str, arch: str) -> Outcome:
    caveat = f"any cluster size compiles, so only a launch can tell whether {ending} blocks fit"
    return _not_a_size(ending) or ROLL_CALL.assemble(arch, caveat=caveat)


@probe("cluster.dsmem")
def dsmem() -> Outcome:
    torch = support.torch_on_gpu()
    kernel, _ = _SWAP.load()
    given = torch.randint(2**31 - 1, (_CLUSTERS, 2, _THREADS), dtype=torch.int32, device="cuda")
    read, written = torch.full_like(given, -1), torch.full_like(given, -1)
    kernel.launch(2 * _CLUSTERS, _THREADS, given, read, written, cluster=2)
    swapped = given.flip(1)
    right = torch.equal(read, swapped) and torch.equal(written, swapped)
    return support.checked(right, "two blocks read and wrote each other's shared memory")


@compiles("cluster.dsmem", "nvrtc")
def dsmem_compiles(arch: str) -> Outcome:
    return _SWAP.assemble(arch)


@probe("cluster.preferred_dimension")
def preferred_dimension() -> Outcome:
    torch = support.torch_on_gpu()
    kernel, _ = ROLL_CALL.load()
    from kernelgate.cuda.kernel import DriverError, launch_attribute

    regular = launch_attribute("CLUSTER_DIMENSION", "clusterDim", {"x": _REGULAR, "y": 1, "z": 1})
    preferred = launch_attribute(
        "PREFERRED_CLUSTER_DIMENSION", "preferredClusterDim", {"x": _PREFERRED, "y": 1, "z": 1}
    )
    seen = torch.empty(16 * _PREFERRED, 3, dtype=torch.int32, device="cuda")
    kernel.launch_with([regular], len(seen), _THREADS, seen)  # so that a refusal below is of the preference alone
    seen.fill_(-1)
    try:
        kernel.launch_with([regular, preferred], len(seen), _THREADS, seen)
    except DriverError as error:
        return support.unsupported("driver", f"clusters launch on this GPU, but with a preferred size {error}")
    return judge_preference(seen.tolist())


def judge_preference(seen: list[list[int]]) -> Outcome:
    """`seen` is each block's cluster, rank and cluster size. Each size is numbered as if the grid had no other."""
    for block, (cluster, rank, blocks) in enumerate(seen):
        if blocks not in (_REGULAR, _PREFERRED) or (cluster, rank) != divmod(block, blocks):
            return Outcome(Status.WRONG, f"block {block} had rank {rank} in cluster {cluster}, of {blocks} blocks")
    if not (large := sum(blocks == _PREFERRED for _, _, blocks in seen)):
        return Outcome(
            Status.EMULATED, f"a preference for {_PREFERRED} blocks was accepted, but every cluster had {_REGULAR}"
        )
    details = {"blocks": len(seen), "at_preferred_size": large}
    return Outcome(
        Status.SUPPORTED, f"clusters of {_REGULAR} blocks ran at the preferred size of {_PREFERRED}", details
    )


def _not_a_size(ending: str) -> Outcome | None:
    if ending.isdecimal() and 0 < int(ending) <= 1024:
        return None
    return Outcome(Status.ABSENT, f"{ending} isn't a cluster size")
