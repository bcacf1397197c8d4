"""The manual's examples run, its links lead somewhere, and it names all that is public and nothing that isn't there."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import typer.main
from filled import client_of, service_on
from helpers import ROOT, Project
from released import observed, promise
from released.machine import example_machine
from tutorial import FILES, STEPS, named_file

from kernelgate.cli.main import app
from kernelgate.flags import file
from kernelgate.service.config import watchlist

PAGES = {page: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
MANUAL = "\n".join(PAGES.values())
SPANS = re.findall(r"`([^`]+)`", FENCE.sub("", MANUAL))
KERNELS = PAGES[ROOT / "docs/kernels.md"]
TABLES = runpy.run_path(str(ROOT / "docs/tables.py"))
PUBLIC = promise.parse(promise.LIST.read_text())
SERVICE = re.compile(r"(http://)?(localhost|flags\.internal):8000")

# Each example gets a process of its own, forked from one that has imported torch.
RUNNER = """
import os, runpy, sys, traceback, pytest, torch

for path in map(str.strip, sys.stdin):
    if not (child := os.fork()):
        os.chdir(os.path.dirname(path))
        output = os.open("output", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1), os.dup2(output, 2)
        try:
            has_tests = any(name.startswith("test_") for name in runpy.run_path(path, run_name="example"))
            code = pytest.main([path]) if has_tests else 0
        except BaseException:
            code = traceback.print_exc() or 1
        os._exit(code)
    print(os.waitpid(child, 0)[1])
"""
SOFTMAX = """
    import torch, kernelgate

    @kernelgate.op(cases=[{}], inputs=lambda device: ())
    def softmax():
        return 100

    softmax.variant("warp")(lambda: 50)
"""


def blocks(language, pages=PAGES):
    """But for the tutorial's files, which need each other. test_install runs those."""
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in pages
        for number, (marked, code) in enumerate(FENCE.findall(PAGES[page]), 1)
        if marked == language and named_file(code) not in FILES.items()
    ]


def typed(program, pages=PAGES):
    """The arguments of each line in a shell block that starts this program."""
    text = "".join(block.values[0] for block in blocks("sh", pages)).replace("\\\n", "")
    lines = re.findall(rf"^(?:\w+=\S+ )*{program} ([^>|\n]*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def command_of(args):
    """The real command that these words name, its name, and the rest of the words."""
    command, name = typer.main.get_command(app), "kernelgate"
    while args and args[0] in getattr(command, "commands", ()):
        command, name, args = command.commands[args[0]], f"{name} {args[0]}", args[1:]
    return command, name, args


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with service_on(tmp_path_factory.mktemp("served"), stacks=2, samples=0) as served, client_of(served) as client:
        yield str(client.base_url)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("examples"), CUDA_VISIBLE_DEVICES="")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELGATE_")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", RUNNER], env=environment | project.environment, **pipes) as process:
        yield process


def test_every_block_is_of_a_kind_that_is_tested():
    """test_ci_recipe runs the workflow in `yml`. `text` is for output."""
    assert {language for language, _ in FENCE.findall(MANUAL)} <= {
        "python",
        "sh",
        "yaml",
        "json",
        "yml",
        "dockerfile",
        "toml",
        "text",
    }


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, runner, service, tmp_path):
    (path := tmp_path / "example.py").write_text(SERVICE.sub(service, code))
    print(path, file=runner.stdin, flush=True)
    status, output = int(runner.stdout.readline()), (tmp_path / "output").read_text()
    assert status == 0 and "Traceback" not in output, output
    if "openfeature" in code:  # its client answers any error with the default
        assert not {"False", "{}"} & set(output.splitlines())


@pytest.mark.parametrize("code", blocks("yaml"))
def test_watchlists(code, project):
    for name in re.findall(r"file: ([\w/.]+)", code):
        project.write(name, "")
    assert watchlist.load(project.write("watchlist.yaml", code)).model_fields_set


@pytest.mark.parametrize("code", blocks("json"))
def test_flags_files(code):
    assert file.loads(code.encode())


@pytest.mark.parametrize("code", blocks("toml"))
def test_entry_points_are_the_example_librarys(code):
    assert code in (ROOT / "examples/rowsum/pyproject.toml").read_text()


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_syntax(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)


def test_every_typed_command_is_parsed_by_the_real_one():
    lines = typed("kernelgate")
    assert len(lines) > 20
    for args in lines:
        command, name, rest = command_of(args)
        assert name != "kernelgate", args
        command.make_context(name, rest)
    assert {args[0] for args in typed("make")} <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_commands_in_the_prose_exist_with_their_options():
    for span in (span for span in SPANS if re.match(r"kernelgate [a-z-]", span)):
        command, name, rest = command_of(span.split()[1:])
        options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in rest if word.startswith("--")} <= options, span
        assert name != "kernelgate" or rest[0] in options, span


def test_the_quick_commands_run(service, tmp_path):
    """test_install runs the tutorial's. Those that build a candidate, serve or start a program are only parsed."""
    in_tutorial = typed("kernelgate", [ROOT / "docs/tutorial.md"])
    lines = [
        args
        for args in typed("kernelgate")
        if args[0] not in ("try", "bisect", "serve", "tune", "run") and "--with" not in args and args not in in_tutorial
    ]
    with example_machine(tmp_path, observed.TORCH) as machine:
        for package, version in set(re.findall(r"([\w-]+)==([\d.]+)", " ".join(map(" ".join, lines)))):
            machine.publish(package, version, module=package.partition("-")[0])
        machine.write("mine.py", SOFTMAX)
        sources = "sources: {triton: {kind: folder, package: triton, path: wheels}}"
        machine.watch(f"{sources}\nops: [mine]\nfeatures: {{tma.swizzle_128b: {{run: 'builtins:bool'}}}}")
        machine.command("check")
        for args in lines:
            words = [SERVICE.sub(service, word).replace("~/my-project", ".") for word in args]
            assert machine.command(*words).strip(), args
        assert set(json.loads(machine.command("stress", "softmax", "--json"))[0]) == json_keys()["stress"]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl isn't installed")
def test_the_requests_are_answered(service):
    for args in typed("curl"):
        words = [SERVICE.sub(service, word) for word in args]
        assert words[0].startswith(service)
        subprocess.run(["curl", "--silent", "--fail-with-body", *words], check=True)


def test_the_readme_starts_as_the_tutorial_does():
    first = next(code for _, code in FENCE.findall(PAGES[ROOT / "README.md"]) if "starter" in code).splitlines()[1:]
    assert [line.partition("  #")[0] for line in first] == [command for _, command in STEPS[1:4]]


def test_the_tutorial_shows_the_example_package_and_gates_its_op_in_under_25_lines():
    package = ROOT / "examples/fastnorm"
    sources = [package / "watchlist.yaml", *package.glob("fastnorm/*.py")]
    shown = {name: text for name, text in FILES.items() if name != "model.py"}
    assert shown == {str(path.relative_to(package)): path.read_text() for path in sources}
    assert len((FILES["fastnorm/__init__.py"] + FILES["watchlist.yaml"]).splitlines()) < 25


@pytest.mark.parametrize(
    "pattern",
    [
        r"python (?:kernelgate(?:\.kernels|\.testing)?|op)\.(\w+)",
        r"python (?:kernelgate\.op|op\.variant)\((\w+)\)",
        r"command kernelgate (?:\w+ )*(\w+|--[\w-]+)",
        r"watchlist \S*\.(\w+)",
        r"route /api/v1.*(/\w+)(?:/\{\w+\})* \w+",
        r"metric kernelgate_(?!schedule_last)(\w+)",
        r"(?:variable|benchmark|pytest \w+) (\S+)",
    ],
)
def test_what_is_public_is_in_the_manual(pattern):
    names = {found[1] for name in PUBLIC if (found := re.fullmatch(pattern, name))}
    code = " ".join([*SPANS, *(code for _, code in FENCE.findall(MANUAL))])
    assert names and not {name for name in names if not re.search(rf"{re.escape(name)}\b", code)}


def test_the_kernels_page_has_every_signature_and_variant():
    spans = re.findall(r"`([^`]+)`", FENCE.sub("", KERNELS))
    for name in PUBLIC:
        if found := re.fullmatch(r"python kernelgate\.kernels\.([a-z]\w+)\((\w+)\)", name):
            assert any(re.match(rf"{found[1]}\(.*\b{found[2]}\b", span) for span in spans), name
        elif found := re.fullmatch(r"variant kernelgate\.(\w+)=(\w+)", name):
            sections = [part for part in KERNELS.split("\n## ") if f"`{found[1]}(" in part]
            assert any(f"`{found[2]}`" in section for section in sections), name


def json_keys():
    """For each command, the keys that the commands' page shows."""
    table = PAGES[ROOT / "docs/commands.md"].partition("## JSON")[2].partition("\n## ")[0]
    return {
        command: set(re.findall(r"\w+", " ".join(re.findall(r"`\[?\{([^`]*)`", shapes))))
        for command, shapes in re.findall(r"^\| `([a-z ]+)`[^|]*\|(.*)\|$", table, re.M)
    }


def test_the_commands_page_gives_real_json_keys():
    """`has` prints the user's own keys, and test_the_quick_commands_run sees those of `stress`."""
    assert len(json_keys()) > 15
    for command, shown in json_keys().items():
        keys = {key for name in PUBLIC if name.startswith(f"json {command} ") for key in re.findall(r"\.(\w+)", name)}
        assert command in ("has", "stress") or shown - {"name", "value"} <= keys, command


@pytest.mark.parametrize("name", ["commands.md", "limits.md", "performance.md"])
def test_the_generated_tables_are_up_to_date(name):
    page = PAGES[ROOT / "docs" / name]
    emptied = TABLES["REGION"].sub(r"\1\3", page)
    assert emptied != page
    assert TABLES["refreshed"](emptied) == page, "run `python docs/tables.py`"


def test_the_chart_is_up_to_date():
    """In a process of its own, since the dashboard changes the chart library's theme."""
    program = "import runpy; print(runpy.run_path('docs/figures.py')['chart'](), end='')"
    drawn = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert drawn.stdout == (ROOT / "docs/packed.svg").read_text(), "run `python docs/tables.py`"


@pytest.mark.parametrize(
    ("name", "problem"), [("MAX_DEPTH", "defined in kernelgate.*, kernelgate"), ("NO", "no module")]
)
def test_a_limit_must_name_exactly_one_constant(name, problem):
    with pytest.raises(LookupError, match=problem):
        TABLES["constant"](name)


def messages():
    """Every string in the source but the docstrings, with `…` for each field of an f-string."""
    for path in (ROOT / "kernelgate").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


def test_troubleshooting_quotes_real_messages():
    cells = re.findall(r"^\| (`[^|]*)\|", PAGES[ROOT / "docs/troubleshooting.md"], re.M)
    quoted, source = re.findall(r"`([^`]+)`", " ".join(cells)), "\n".join(messages())
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []


def test_the_variables_and_files_that_it_names_exist():
    variables = {name.split()[1] for name in PUBLIC if name.startswith("variable ")}
    assert set(re.findall(r"KERNELGATE_[A-Z_]+", MANUAL)) - variables == {"KERNELGATE_TOKN"}  # shown as a mistake
    paths = re.findall(r"(?<![\w/])(?:benchmarks|tests|deploy|examples)/[\w/.-]*\w", MANUAL)
    scripts = re.findall(r"`(\w+\.py)`", PAGES[ROOT / "docs/performance.md"])
    paths += [f"benchmarks/{script}" for script in scripts]
    assert not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        text = FENCE.sub("", (page.parent / (target or page.name)).read_text(errors="replace"))
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_every_page_is_in_the_readmes_table():
    index = PAGES[ROOT / "README.md"].partition("## Manual")[2]
    assert {page.name for page in PAGES} - set(re.findall(r"([\w-]+\.md)\)", index)) == {"README.md"}
