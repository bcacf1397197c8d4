"""What counts as an op's source."""

from kernelgate.flags import source
from kernelgate.worker import closure


def test_helpers_and_cuda_files_count_and_neighbours_do_not(project, monkeypatch):
    project.write("lib/__init__.py", "from lib import op, other")
    project.write("lib/other.py", "")
    project.write(
        "lib/op.py", "import torch, json, beside\nfrom . import a\nSOURCE = 'csrc/k.cu'\ndef f():\n from .b import g"
    )
    project.write("lib/a.py", "from lib import op")
    for name in ("lib/b.py", "lib/csrc/k.cu", "lib/csrc/k.cuh", "lib/notes.md", "beside.py"):
        project.write(name, "")
    monkeypatch.syspath_prepend(project.folder)

    files = closure.of_modules(["lib.op", "torch"])
    assert files == ["beside.py", "lib/a.py", "lib/b.py", "lib/csrc/k.cu", "lib/csrc/k.cuh", "lib/op.py"]
    digests = {source.digest(files)}
    for name in files:
        project.write(name, "// changed")
        digests.add(source.digest(files))
    assert len(digests) == len(files) + 1


def test_headers_in_other_folders_count_if_they_are_included(project, monkeypatch):
    project.write("gpu/__init__.py", "")
    project.write("gpu/k.cu", '#include "../common/a.cuh"\n #  include "missing.h"\n#include <cuda.h>')
    project.write("common/a.cuh", '#include "detail/b.inl" // "unused.h"')
    project.write("common/detail/b.inl", '#include "../a.cuh"')
    project.write("common/unused.h", "")
    monkeypatch.syspath_prepend(project.folder)
    assert closure.of_modules(["gpu"]) == ["common/a.cuh", "common/detail/b.inl", "gpu/__init__.py", "gpu/k.cu"]


def test_one_bundled_op_does_not_depend_on_another():
    files = closure.of_modules(["kernelgate.kernels._softmax"])
    assert {"kernelgate/kernels/_softmax/cluster.cu", "kernelgate/cuda/kernel.py"} <= set(files)
    assert not [name for name in files if "matmul" in name or "/flags/" in name]
