"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from helpers import ROOT

from kernelgate.flags import file
from kernelgate.service import watchlist

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [code for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples(project, code):
    assert "Traceback" not in project.python(code).stderr


def test_file_examples(project):
    assert all(watchlist.load(project.write("w.yaml", code)).sources for code in blocks("yaml"))
    assert all(file.read(project.write("flags.json", code)) for code in blocks("json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings
