"""The CUDA C++ probes with no GPU: what they compile to, where their headers come from, and how they judge a run."""

import subprocess
import sys

import pytest
import torch
from cuda.bindings import driver
from helpers import ROOT

from kernelgate.cuda import compiler, headers, kernel
from kernelgate.probes import cluster, cuda_code, custom, memory, registry, support
from kernelgate.status import Unanswerable

YES, NO, SOFTWARE = "compiles", "hardware", "emulated"
KERNEL = 'extern "C" __global__ void k(int* x) {{ {} }}'


def compiled(feature, arch):
    return registry.find(feature, compile_only=True).run(feature, arch)


def verdict(outcome):
    return outcome.reason.partition(":")[0] if outcome.status == "unsupported" else outcome.status


def install(site, place, files):
    folder = site / "nvidia" / place
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            (folder / name).symlink_to(content)
    return folder


@pytest.fixture
def only_wheels_in(monkeypatch):
    """Hide the installed wheels of headers, and any system toolkit."""
    support.need_nvrtc()
    rest = [entry for entry in sys.path if "site-packages" not in entry]

    def use(*sites):
        monkeypatch.setattr(sys, "path", [*map(str, sites), *rest])
        monkeypatch.setattr(headers, "_system_folder", lambda library: None)

    return use


@pytest.fixture
def wheels(tmp_path):
    """The installed headers, with each wheel's in a site-packages of its own."""
    real = headers.folder()
    others = {"crt": ["crt"], "cccl": ["cccl", "nv"]}
    runtime = [path.name for path in real.iterdir() if path.name not in ("crt", "cccl", "nv")]
    for wheel, names in {"runtime": runtime, **others}.items():
        install(tmp_path / wheel, "cu13/include", {name: real / name for name in names})
    return {wheel: tmp_path / wheel for wheel in ("runtime", *others)}


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        ("tma.swizzle_128b", [NO, YES, YES]),
        ("tma.l2_promotion_64b", [NO, YES, YES]),
        ("tma.l2_promotion_persistent", ["absent"] * 3),
        ("tma.swizzle_256b", ["absent"] * 3),
        ("tma.rank_5", [NO, YES, YES]),
        ("cluster.size_32", [NO, YES, YES]),
        ("cluster.size_0", ["absent"] * 3),
        ("cluster.dsmem", [NO, YES, YES]),
        *[(f"warp.{name}", [YES] * 3) for name in ("shuffle", "vote", "match", "redux")],
        ("memory.cp_async", [YES] * 3),
        ("memory.mbarrier", [YES] * 3),
        ("mma.wmma", [YES] * 3),
        ("mma.sync", [YES] * 3),
        ("mma.wgmma", [NO, YES, NO]),
        ("mma.tcgen05", [NO, NO, YES]),
        ("dtype.fp8", [SOFTWARE, YES, YES]),
        ("dtype.fp6", [SOFTWARE, SOFTWARE, YES]),
        ("dtype.fp4", [SOFTWARE, SOFTWARE, YES]),
    ],
)
def test_what_ampere_hopper_and_blackwell_assemble(feature, expected):
    assert [verdict(compiled(feature, arch)) for arch in ("sm_80", "sm_90a", "sm_100a")] == expected


@pytest.mark.parametrize("name", ["wgmma", "tcgen05"])
def test_sm_120_has_neither_wgmma_nor_tcgen05_and_the_reason_says_so(name):
    outcome = compiled(f"mma.{name}", compiler.arch_for(12, 0))
    assert verdict(outcome) == "hardware"
    assert name in outcome.reason and "sm_120a" in outcome.reason


def test_a_new_capability_is_probed_and_one_that_nvrtc_lacks_is_the_toolchains_refusal():
    assert compiled("mma.tcgen05", compiler.arch_for(10, 3)).status == "compiles"
    features = ("mma.tcgen05", "dtype.fp4", "groups.cluster_sync", "tma.swizzle_128b")
    assert {verdict(compiled(feature, compiler.arch_for(99, 9))) for feature in features} == {"toolchain"}


@pytest.mark.parametrize(("feature", "arch"), [("warp.redux", "sm_75"), ("groups.cluster_sync", "sm_80")])
def test_what_cuda_leaves_undefined_on_an_old_gpu_is_the_hardwares_refusal(feature, arch):
    assert verdict(compiled(feature, arch)) == "hardware"


@pytest.mark.parametrize("feature", ["cluster.size_1024", "tma.swizzle_128b_atom_32b", "tma.l2_promotion_256b"])
def test_a_compile_admits_what_it_cannot_show(feature):
    assert "only a launch can tell" in compiled(feature, "sm_90a").reason


def test_ptx_newer_than_the_driver_is_the_drivers_refusal():
    error = RuntimeError(f"cuModuleLoadData gave {driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION.name}")
    assert verdict(support.refusal(error)) == "driver"


def test_compiling_imports_no_torch():
    code = (
        "import sys; from kernelgate.probes import registry\n"
        "for name in ('tma.rank_5', 'cluster.size_2', 'dtype.fp4', 'mma.wgmma', 'warp.vote', 'memory.mbarrier'):\n"
        "    registry.find(name, compile_only=True).run(name, 'sm_90a')\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.mark.parametrize(
    ("body", "arch", "expected"),
    [
        ("*x = __popc(*x);", "sm_90a", "compiles"),
        ('asm volatile("// popc\\n/* popc */");', "sm_90a", "emulated"),
        ('asm volatile("popcorn.pop;");', "sm_90a", "toolchain"),
        ('asm volatile("popcorn.pop;");', "compute_90", "toolchain"),
        ("\n#include <mine.h>\n", "sm_90a", "toolchain"),
    ],
)
def test_only_an_instruction_that_was_assembled_counts(body, arch, expected):
    assert verdict(cuda_code.assemble(KERNEL.format(body), arch, ["popc"])) == expected


def test_a_source_gets_its_own_defines_and_headers(tmp_path):
    (tmp_path / "mine.h").write_text(KERNEL.format("*x = COUNT(*x);"))
    outcome = cuda_code.assemble(
        "#include <mine.h>", "sm_80", ["popc"], defines={"COUNT": "__popc"}, include=[tmp_path]
    )
    assert outcome.status == "compiles"


@pytest.mark.parametrize("feature", ["groups.tile_reduce", "groups.grid_sync", "groups.cluster_sync", "mma.wmma"])
def test_the_wheels_of_headers_may_be_in_different_folders(wheels, only_wheels_in, feature):
    only_wheels_in(*wheels.values())
    assert compiled(feature, "sm_90a").status == "compiles"


@pytest.mark.parametrize(
    ("wheel", "feature"), [("runtime", "mma.wmma"), ("crt", "mma.wmma"), ("cccl", "groups.grid_sync")]
)
def test_a_missing_header_names_its_wheel(wheels, only_wheels_in, wheel, feature):
    only_wheels_in(*(site for name, site in wheels.items() if name != wheel))
    with pytest.raises(Unanswerable, match=f"nvidia-cuda-{wheel} "):
        compiled(feature, "sm_90a")


def test_code_that_includes_nothing_needs_no_headers(only_wheels_in):
    only_wheels_in()
    assert (headers.folders(), compiled("mma.wgmma", "sm_90a").status) == ([], "compiles")


@pytest.mark.parametrize("variant", ["streaming", "wgmma"])
def test_a_packed_layers_kernel_waits_for_no_probe_that_needs_headers(only_wheels_in, variant):
    from kernelgate.kernels import quantized_linear

    only_wheels_in()
    assert {compiled(name, "sm_90a").status for name in quantized_linear.variants[variant].requires} == {"compiles"}


@pytest.mark.parametrize(("nvrtc", "place"), [("12.8", "cuda_runtime/include"), ("13.2", "cu13/include")])
def test_the_headers_are_those_of_nvrtcs_own_cuda(tmp_path, only_wheels_in, monkeypatch, nvrtc, place):
    for leftover in ("cuda_runtime/include", "cu13/include"):
        install(tmp_path, leftover, {"cuda.h": ""})
    only_wheels_in(tmp_path)
    monkeypatch.setattr(compiler, "version", lambda: nvrtc)
    assert headers.folder() == tmp_path / "nvidia" / place


def test_the_first_wheel_on_the_path_wins_and_a_system_toolkit_comes_last(tmp_path, only_wheels_in, monkeypatch):
    old = install(tmp_path / "stack", "cu13/include", {"cuda.h": ""})
    new = install(tmp_path / "private", "cu13/include", {"cuda.h": "", "cccl/cuda/atomic": ""})
    system = install(tmp_path, "toolkit", {"cuda.h": "", "cuda/atomic": "", "crt/host_defines.h": ""})
    only_wheels_in(tmp_path / "stack", tmp_path / "private")
    monkeypatch.setattr(headers, "_system_folder", lambda library: system)
    assert (headers.folder(), headers.folders()) == (old, [old, new / "cccl", system])


def test_a_promotion_that_nobody_has_seen_is_a_feature(tmp_path, only_wheels_in):
    names = ", ".join(f"CU_TENSOR_MAP_L2_PROMOTION_{name}" for name in ("NONE", "L2_512B", "PERSISTENT"))
    install(tmp_path, "cu13/include", {"cuda.h": f"enum {{ {names} }};"})
    only_wheels_in(tmp_path)
    assert registry.expand("tma.l2_*") == [f"tma.l2_promotion_{name}" for name in ("512b", "none", "persistent")]
    assert compiled("tma.l2_promotion_persistent", "sm_90a").status == "compiles"
    assert registry.find("tma.dtype_fp4").run("tma.dtype_fp4").status == "absent"


def test_runtime_names_come_from_the_header_and_not_from_nvrtcs_own_copy(tmp_path, only_wheels_in):
    files = dict.fromkeys(("cuda.h", *headers.RUNTIME.beside), "") | {"cuda_runtime_api.h": "int cudaDSMEMalloc();"}
    install(tmp_path, "cu13/include", files)
    only_wheels_in(tmp_path)
    names = ("cudaDSMEMalloc", "cudaLaunchAttributeClusterDimension", "cudaMalloc", "cudaHostAllocDefault")
    assert [custom.symbol(name).status for name in names] == ["declared", "absent", "absent", "absent"]


def test_nccl_names_are_asked_of_its_wheel(tmp_path, wheels, only_wheels_in):
    only_wheels_in(wheels["runtime"], tmp_path)
    with pytest.raises(Unanswerable, match="nvidia-nccl"):
        custom.symbol("ncclSend")
    header = "#include <cuda_runtime.h>\n#define NCCL_MAJOR 2\nint ncclSend(cudaStream_t); // see ncclTeleport"
    install(tmp_path, "nccl/include", {"nccl.h": header})
    assert {custom.symbol(name).status for name in ("ncclSend", "NCCL_MAJOR", "nccl*", "*cclSend")} == {"declared"}
    assert {custom.symbol(name).status for name in ("ncclTeleport", "ncclTele*")} == {"absent"}


def test_a_header_that_does_not_compile_declares_nothing_absent(tmp_path, only_wheels_in):
    install(tmp_path, "cu13/include", {"cuda.h": "#error too new"})
    only_wheels_in(tmp_path)
    with pytest.raises(Unanswerable, match="too new"):
        custom.symbol("cuInit")


@pytest.mark.parametrize("name", ["cublasSgemm", "CUBLAS_OP_N", "cudnnCreate", "cuInit; int x"])
def test_another_librarys_name_is_not_called_absent(name):
    with pytest.raises(Unanswerable):
        custom.symbol(name)


@pytest.mark.parametrize(
    ("sizes", "status"), [([4] * 4 + [2] * 4, "supported"), ([2] * 8, "emulated"), ([1] * 8, "wrong")]
)
def test_a_preferred_size_counts_only_if_a_cluster_had_it(sizes, status):
    seen = [[*divmod(block, size), size] for block, size in enumerate(sizes)]
    assert cluster.judge_preference(seen).status == status
    assert cluster.judge_preference(seen[::-1]).status == "wrong"


def test_persistence_counts_only_if_the_hits_follow_the_window():
    assert memory.judge_persistence([(300, 650), (310, 640)]).status == "supported"
    assert memory.judge_persistence([(640, 650), (650, 640)]).status == "emulated"
    assert memory.judge_persistence([(300, 650), (650, 300)]).status == "emulated"


def test_the_chain_for_persistence_visits_no_line_twice():
    chain, lap_ends = memory._chain(torch)
    links, path = chain.tolist(), [0]
    for _ in range(memory._LAPS * memory._STEPS):
        path.append(links[path[-1]])
    assert sorted(path[1:]) == list(range(0, len(links), 32))
    assert path[memory._STEPS :: memory._STEPS] == lap_ends
    assert {program.assemble("sm_90a").status for program in (memory._COPY, memory._CHASE)} == {"compiles"}


def test_a_launch_attribute_keeps_its_fields():
    attribute = kernel.launch_attribute("PREFERRED_CLUSTER_DIMENSION", "preferredClusterDim", {"x": 4, "y": 1, "z": 1})
    assert attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION
    assert attribute.value.preferredClusterDim.x == 4
    buffer = torch.zeros(8)
    window = memory._window(buffer).value.accessPolicyWindow
    assert (window.base_ptr, window.num_bytes, window.hitRatio) == (buffer.data_ptr(), 32, 1.0)
