"""A watchlist's own CUDA or Triton file, and the instructions to expect from it."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from kernelgate.probes import cuda_code, support, triton_code
from kernelgate.probes.registry import Outcome
from kernelgate.status import Status


def assemble(spec: dict[str, Any], arch: str) -> Outcome:
    file = Path(spec["file"])
    if spec["toolchain"] == "nvrtc":
        source = file.read_text(encoding="utf-8-sig", errors="replace")
        defines = {name: int(value) if isinstance(value, bool) else value for name, value in spec["constants"].items()}
        return cuda_code.assemble(source, arch, spec["expect"], defines=defines, include=[file.parent])
    support.need("triton", "Triton")
    try:
        module = _load(file)
    except (ImportError, AttributeError) as error:
        if str(getattr(error, "name", "")).startswith("triton") or "triton" in str(error):
            return Outcome(Status.ABSENT, f"{file.name} can't be imported: {support.first_line(error)}")
        raise
    kernel = getattr(module, spec["kernel"])
    return triton_code.assemble(kernel, arch, spec["expect"], spec["signature"], spec["constants"], **spec["options"])


def own_arch(spec: dict[str, Any]) -> str:
    """The target for the GPU at hand."""
    torch = support.torch_on_gpu()
    if spec["toolchain"] == "triton":
        return "sm_{}{}".format(*torch.cuda.get_device_capability())
    support.need_nvrtc()
    from kernelgate.cuda import kernel

    return kernel.arch(0)


def _load(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"_kernelgate_probe_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
