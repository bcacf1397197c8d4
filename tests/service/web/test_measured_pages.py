"""The benchmark, ceiling and compiled-probe pages, held to the store that they show."""

import pytest
from filled import fill
from measured_pages import RECORDED, pages_of, restore, save
from serving import stored


def test_the_pages_of_a_state_that_was_recorded_on_a_gpu(tmp_path):
    """A first check on an H200. To record another, run `RECORD_STATE=1 pytest tests/gpu/test_pages.py` on a GPU."""
    with pages_of(restore(RECORDED, tmp_path / "recorded")) as pages:
        assert all([pages.check_benchmarks(), pages.check_ceilings(), pages.check_compiled()])


def test_the_pages_of_synthetic_figures_survive_a_compact_copy(tmp_path, home):
    fill(home, releases=1, samples=1, ceilings=True)
    stored(home, "UPDATE runs SET python = ?", str(tmp_path / "venv/bin/python"))
    save(home, tmp_path / "state.sql.xz")
    with pages_of(restore(tmp_path / "state.sql.xz", tmp_path / "copy")) as pages:
        assert (pages.check_benchmarks(), pages.check_ceilings()) == (3, 6)
        assert pages.check_compiled() == len(stored(home, "SELECT id FROM compiles"))
        assert stored(pages.home, "SELECT DISTINCT python FROM runs") == [{"python": "/elsewhere/venv/bin/python"}]


@pytest.mark.slow
def test_the_pages_of_probes_that_are_compiled_here(project):
    pytest.importorskip("cuda.bindings")
    rows = project.json("probe", "dtype.fp4", "triton.tma", "--arch", "sm_80,sm_100a", "--offline")
    assert len({row["status"] for row in rows}) > 1
    with pages_of(project.home) as pages:
        assert pages.check_compiled() == 4
