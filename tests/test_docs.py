"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from helpers import ROOT
from tutorial import FILES, named_file

from kernelgate.flags import file
from kernelgate.service import watchlist

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    """But for the tutorial's files, which need each other. test_install runs those."""
    found = (code for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    return [code for code in found if named_file(code) not in FILES.items()]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples(project, code):
    assert "Traceback" not in project.python(code).stderr


def test_file_examples(project):
    assert all(watchlist.load(project.write("w.yaml", code)).sources for code in blocks("yaml"))
    assert all(file.read(project.write("flags.json", code)) for code in blocks("json"))


def test_the_tutorial_shows_the_example_package_and_gates_its_op_in_under_25_lines():
    package = ROOT / "examples/fastnorm"
    sources = [package / "watchlist.yaml", *package.glob("fastnorm/*.py")]
    shown = {name: text for name, text in FILES.items() if name != "model.py"}
    assert shown == {str(path.relative_to(package)): path.read_text() for path in sources}
    assert len((FILES["fastnorm/__init__.py"] + FILES["watchlist.yaml"]).splitlines()) < 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings
