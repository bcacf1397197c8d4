"""The pages that show measurements, after a real check. Run this by itself: trials wait for an idle GPU.

With RECORD_STATE=1 it keeps a compact copy of that state, on which the same checks then run with no GPU.
"""

import os
import shutil

from measured_pages import RECORDED, pages_of, restore, save


def test_the_pages_show_what_was_measured(checked, tmp_path):
    project, _ = checked
    project.run("probe", "dtype.*", "triton.tma", "--arch", "sm_80,sm_90a,sm_100a", "--offline")
    save(project.home, copy := tmp_path / RECORDED.name)
    for home in (project.home, restore(copy, tmp_path / "copy")):
        with pages_of(home) as pages:
            assert all([pages.check_benchmarks() >= 3, pages.check_ceilings(), pages.check_compiled()])
    if os.environ.get("RECORD_STATE"):
        RECORDED.parent.mkdir(exist_ok=True)
        shutil.copy(copy, RECORDED)
