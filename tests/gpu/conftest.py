import gc
import json
import os
from pathlib import Path

import filelock
import pytest
import torch
from helpers import Project

from kernelgate.flags import gpus


@pytest.fixture(scope="session", autouse=True)
def _needs_hopper():
    if not (gpus.visible() and torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the expected results are an H100's or an H200's")


@pytest.fixture
def room(pytestconfig):
    """For a test that needs up to 22 GiB. All processes in this checkout take turns, and give the memory back."""
    with filelock.FileLock(pytestconfig.cache.mkdir("room") / "lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def checked(tmp_path_factory):
    """CHECKED_PROJECT may name a folder with an earlier check's `home`, and its report as `check.json`."""
    if folder := os.environ.get("CHECKED_PROJECT"):
        return Project(Path(folder).resolve()), json.loads(Path(folder, "check.json").read_text())
    project = Project(tmp_path_factory.mktemp("gpu"))
    return project, project.json("check", "--offline")
