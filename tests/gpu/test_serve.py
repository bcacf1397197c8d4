"""The service on a GPU that someone else is using. Run this by itself."""

import json
import sys

from helpers import Project
from serving import ended, serving, stored, until

MINE = """
    import torch, kernelgate

    @kernelgate.op(cases=[{}], inputs=lambda device: (torch.randn(1 << 25, device=device),))
    def triple(x):
        return x + x + x

    triple.variant("fused")(lambda x: 3 * x)
"""
LOAD = "import torch\nx = torch.ones(1 << 28).cuda()\nprint(flush=True)\nfor _ in range(500_000): x.sum().item()"


def test_trials_wait_for_other_work_and_go_on_when_it_ends(tmp_path):
    project = Project(tmp_path)
    project.write("watchlist.yaml", "ops: [mine]")
    project.write("mine.py", MINE)
    other = project.start(sys.executable, "-c", LOAD)
    try:
        other.stdout.readline()
        with serving(project, "--offline") as url:
            seen = "SELECT * FROM runs WHERE progress LIKE '%Waiting for the GPU%' OR finished IS NOT NULL"
            [run] = until(lambda: stored(project.home, seen), 60)
            assert run["status"] == "running" and "other work" in run["progress"], url.output()
            assert stored(project.home, "SELECT id FROM timings") == []
            other.kill()
            [run] = ended(project.home, 1)
    finally:
        other.kill()
        other.communicate()
    assert run["status"] == "done", run
    assert {row["status"] for row in stored(project.home, "SELECT status FROM timings")} == {"done"}
    [flag] = stored(project.home, "SELECT value FROM flags WHERE name = 'mine.triple'")
    assert list(json.loads(flag["value"]).values()) == ["fused"]
