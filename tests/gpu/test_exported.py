"""An export of a real GPU's flags, as the digest and the pytest plug-in read it."""

import sys

from helpers import Project

TESTS = """
    import pytest, torch
    from kernelgate.kernels import softmax
    from kernelgate.testing import each_variant

    @each_variant(softmax, device="cuda:0")
    def test_softmax():
        x = torch.randn(8, 16384, device="cuda:0")
        torch.testing.assert_close(softmax(x), torch.softmax(x, -1))

    @pytest.mark.requires_feature("cluster.size_32", device="cuda:0")
    def test_unsupported(): ...
"""
DIGEST = """
    import torch, kernelgate
    before = kernelgate.digest("cuda:0")
    assert not torch.cuda.is_initialized()
    torch.zeros(1, device="cuda:0")
    assert kernelgate.digest("cuda:0") == before
    print(before)
"""


def test_an_export_stands_in_for_the_state_folder(tmp_path):
    project = Project(tmp_path)
    project.run("probe", "triton.kernel", "cluster.*", "memory.*", "warp.shuffle", "--offline")
    project.run("flags", "export", "--output", "flags.json")
    exported = {"KERNELGATE_FLAGS": "flags.json", "KERNELGATE_HOME": str(tmp_path / "none")}
    digest = project.python(DIGEST).stdout
    assert project.python(DIGEST, **exported).stdout == digest
    assert project.python(DIGEST, KERNELGATE_OVERRIDE="all=off").stdout != digest

    project.write("test_mine.py", TESTS)
    printed = project.execute(sys.executable, "-m", "pytest", "-rs", "--kernelgate-strict", **exported).stdout
    assert "3 passed, 5 skipped" in printed and "cluster.size_32 is unsupported: " in printed
