"""Which stack is this? NVML is played by a small stand-in, since these machines can't be had in a test."""

import sys
from types import SimpleNamespace

import pytest
from helpers import write_flags

from kernelgate import enabled
from kernelgate.flags import gpus
from kernelgate.flags.libraries import mismatches
from kernelgate.flags.packages import Installed
from kernelgate.flags.stack import identify

H200 = gpus.Gpu("GPU-aaaa", "NVIDIA H200", "9.0", "16896 cores", "580.1")
L4 = gpus.Gpu("GPU-bbbb", "NVIDIA L4", "8.9", "7424 cores", "580.1")
SLICES = [H200._replace(uuid=f"MIG-{sms}", name="NVIDIA H200 MIG", size=f"{sms} SMs") for sms in (60, 16)]


@pytest.fixture
def machine(monkeypatch):
    def build(*cards, visible=None, order=None, slices=()):
        class Error(Exception):
            pass

        def piece(card, index):
            if index >= len(slices):
                raise Error
            return slices[index]

        nvml = SimpleNamespace(
            NVMLError=Error,
            nvmlInit=lambda: None,
            nvmlShutdown=lambda: None,
            nvmlSystemGetDriverVersion=lambda: "580.1",
            nvmlDeviceGetCount=lambda: len(cards),
            nvmlDeviceGetHandleByIndex=cards.__getitem__,
            nvmlDeviceGetUUID=lambda card: card.uuid,
            nvmlDeviceGetName=lambda card: card.name,
            nvmlDeviceGetCudaComputeCapability=lambda card: card.capability.split("."),
            nvmlDeviceGetNumGpuCores=lambda card: int(card.size.split()[0]),
            nvmlDeviceGetMigMode=lambda card: [bool(slices)] * 2,
            nvmlDeviceGetMaxMigDeviceCount=lambda card: 7,
            nvmlDeviceGetMigDeviceHandleByIndex=piece,
            nvmlDeviceGetAttributes=lambda card: SimpleNamespace(multiprocessorCount=int(card.size.split()[0])),
        )
        monkeypatch.setitem(sys.modules, "pynvml", nvml)
        monkeypatch.setattr(gpus, "started_cuda", lambda: None)
        for name, value in (("CUDA_VISIBLE_DEVICES", visible), ("CUDA_DEVICE_ORDER", order)):
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)

    return build


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [H200, L4]),
        ("1,0", [L4, H200]),
        ("GPU-bb", [L4]),
        (" GPU-bbbb, 0", [L4, H200]),
        ("", []),
        ("-1", []),
        ("0,7,1", [H200]),
        ("0,0", []),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices(machine, visible, expected):
    machine(H200, L4, visible=visible, order="PCI_BUS_ID")
    assert gpus.visible() == [(gpu,) for gpu in expected]


def test_a_mig_slice_is_a_stack_of_its_own(machine):
    machine(H200, visible="MIG-16", slices=SLICES)
    assert gpus.visible() == [(SLICES[1],)]
    assert len({identify(gpu, Installed()).id for gpu in (H200, *SLICES)}) == 3


def test_each_model_in_a_host_has_its_own_flags(machine):
    machine(H200, L4, order="PCI_BUS_ID")
    write_flags({"tma": True, "fp8": True}, gpu=H200)
    write_flags({"tma": False, "fp8": True}, gpu=L4)
    assert [enabled("tma", device) for device in ("cuda:0", "cuda:1", "cuda", None, "cpu")] == [True] + [False] * 4
    assert enabled("fp8")


def test_an_uncertain_index_is_off_until_cuda_says_which_gpu_it_is(machine, monkeypatch):
    machine(L4, H200)
    write_flags({"tma": True}, gpu=H200)
    write_flags({}, gpu=L4)
    assert not enabled("tma", 0)
    properties = [SimpleNamespace(uuid="aaaa"), SimpleNamespace(uuid="bbbb")]
    cuda = SimpleNamespace(device_count=lambda: 2, get_device_properties=properties.__getitem__)
    monkeypatch.setattr(gpus, "started_cuda", lambda: cuda)
    assert (enabled("tma", 0), enabled("tma", 1)) == (True, False)


def install(folder, name, version, module=None):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{module}/__init__.py,,\n")
    if module:
        (folder / module).mkdir()
        (folder / module / "__init__.py").touch()


def stack_in(*folders, gpu=H200):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(folder) for folder in folders])
        return identify(gpu, Installed())


def test_identical_machines_share_an_id_that_holds_no_path(tmp_path):
    for folder in ("here", "there"):
        install(tmp_path / folder, "torch", "2.7.0a0+7c8ec84dab", "torch")
        install(tmp_path / folder, "vendor-compiler", "3.5.0+git1234567", "triton")
        install(tmp_path / folder, "nvidia-nccl-cu13", "2.28.9")
    install(tmp_path / "there", "requests", "2.0")
    here = stack_in(tmp_path / "here")
    assert here == stack_in(tmp_path / "there", gpu=H200._replace(uuid="GPU-cccc"))
    assert (here.description["torch"], here.description["triton"]) == ("2.7.0a0+7c8ec84dab", "3.5.0+git1234567")
    assert here.id != stack_in(tmp_path / "here", gpu=H200._replace(driver="590.1")).id

    install(tmp_path / "overlay", "triton", "3.7.1", "triton")
    assert stack_in(tmp_path / "overlay", tmp_path / "here").description["triton"] == "3.7.1"


def test_another_ptxas_is_another_stack_wherever_it_lies(tmp_path, monkeypatch):
    ids = [stack_in().id]
    for name, content in (("a", "12.8"), ("b", "12.8"), ("c", "13.0")):
        (tmp_path / name).write_text(content)
        monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / name))
        ids.append(stack_in().id)
    assert ids[1] == ids[2] and len(set(ids)) == 3


def test_the_ptxas_that_torch_compile_sets_by_itself_is_the_same_stack(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    before = stack_in().id
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "torch/bin/ptxas"))
    assert stack_in().id == before


def test_the_library_path_counts_only_where_it_redirects_a_cuda_library(tmp_path, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    plain = stack_in().id
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere::{tmp_path}")
    for name in ("libz.so.1", "libcuda.so.580.1"):
        (tmp_path / name).touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580.1")
    assert stack_in().id == plain
    (tmp_path / "libnccl.so.2").touch()
    assert stack_in().id != plain


def test_a_loaded_library_that_is_not_the_installed_one_is_shown():
    installed = {"torch": "2.11.0", "nvidia-nccl-cu13": "2.30.4", "nvidia-cuda-nvrtc": "13.0.88"}
    loaded = {"torch": "2.11.0+cu130", "nccl": "2.28.3", "nvrtc": "13.0"}
    assert mismatches(installed, loaded) == ["nccl 2.28.3 is loaded, but nvidia-nccl 2.30.4 is installed"]
