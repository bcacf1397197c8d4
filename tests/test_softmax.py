"""The softmax kernels with no GPU: compiled for each architecture, and run in Triton's interpreter."""

import pytest
import torch

from kernelgate.cuda import compiler
from kernelgate.kernels import softmax
from kernelgate.kernels._softmax import CLUSTER_MAX_COLS, CLUSTER_MIN_COLS, cluster

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")


def test_with_no_flags_softmax_is_pytorchs():
    x = torch.randn(5, 7)
    assert torch.equal(softmax(x), x.softmax(-1)) and torch.equal(softmax(x, dim=0), x.softmax(0))
    compiled = torch.compile(lambda x: softmax(x @ x.T), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), (x @ x.T).softmax(-1))


def test_the_triton_kernels_in_the_interpreter(project):
    program = """
        import torch
        from kernelgate.kernels._softmax import one_pass

        for cols in (1, 7, 1001, 4096):
            x = torch.randn(9, cols)
            x[0], x[1, 1:], x[2, 0] = -torch.inf, -torch.inf, torch.nan
            torch.testing.assert_close(one_pass.launch(x), x.softmax(-1), equal_nan=True)
        print("right")
    """
    assert project.python(program, TRITON_INTERPRET="1").stdout == "right\n"


@pytest.mark.parametrize("itemsize", [2, 4])
def test_a_cluster_covers_every_width_that_it_accepts(itemsize):
    for cols in range(CLUSTER_MIN_COLS, CLUSTER_MAX_COLS + 1):
        config = cluster.choose.__wrapped__(cols, itemsize)
        furthest_start = 128 - itemsize if cols * itemsize % 128 else 0
        assert 16 * config.blocks * config.threads * config.vectors >= cols * itemsize + furthest_start
        assert config.blocks in (2, 4, 8)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize(("dtype", "cols"), [(torch.bfloat16, 131072), (torch.float16, 50257), (torch.float32, 262143)])
def test_the_cluster_softmax_compiles(arch, dtype, cols):
    ptx = compiler.build(
        compiler.read(cluster.SOURCE), arch, cluster.defines(cluster.choose(cols, dtype.itemsize), dtype)
    ).ptx
    assert "st.async.shared::cluster" in ptx and "st.global.v4" in ptx


def test_compiled_code_is_cached_by_its_inputs_and_a_damaged_copy_is_replaced(home):
    source = "__global__ void k(int* out) { *out = VALUE; }"
    one = compiler.cached_cubin(source, "sm_90a", {"VALUE": 1})
    [file] = (home / "cache/cubins").iterdir()
    written = file.stat().st_ino
    assert compiler.cached_cubin(source, "sm_90a", {"VALUE": 1}) == one and file.stat().st_ino == written
    file.write_bytes(file.read_bytes()[:100])
    assert compiler.cached_cubin(source, "sm_90a", {"VALUE": 1}) == one
    assert compiler.cached_cubin(source, "sm_90a", {"VALUE": 2}) != one
