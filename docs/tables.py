"""Rewrites the manual's generated tables. Run `python docs/tables.py` after changing a command, limit or result.

A table stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import ast
import importlib
import re
import runpy
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any

import typer.main

from kernelgate.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
FIGURES = runpy.run_path(str(ROOT / "docs/figures.py"))
COMMON_FROM = 5  # an option that this many commands share is listed once

# {NAME:unit} is the constant of that name, in whichever module defines it. Where several do, {NAME@OTHER:unit} takes
# the module that also defines OTHER.
LIMITS = {
    "The watchlist, with aliases written out": "{MAX_BYTES@MAX_KEY_LENGTH:bytes}; {MAX_VALUES@MAX_KEY_LENGTH} keys and "
    "values; {MAX_DEPTH@MAX_KEY_LENGTH} levels",
    "A key in it; a value": "{MAX_KEY_LENGTH} characters; {MAX_LENGTH}",
    "A source's reply, also once inflated": "{MAX_BYTES@MAX_REDIRECTS:bytes}, or {MAX_PROSE_BYTES:bytes} for a feed, "
    "notes or a listing; {TOTAL_SECONDS@MAX_PROSE_BYTES:seconds}; {MAX_REDIRECTS} redirects",
    "Parsing it": "{PARSE_SECONDS:seconds} of CPU time; {MAX_MEMORY_BYTES@bounded:bytes}",
    "A source's pages in one poll": "{MAX_SOURCE_BYTES:bytes}; {SOURCE_SECONDS:seconds}",
    "JSON, in a request too": "{MAX_DEPTH@check} levels; {MAX_VALUES@check} values",
    "XML": "{MAX_DEPTH@MAX_ENTRIES} levels; {MAX_ENTRIES} entries; {MAX_PARTS} elements and attributes; "
    "{MAX_PROLOGUE_BYTES:bytes} before the first",
    "HTML": "{MAX_TAGS} tags, of {MAX_TAG_LENGTH:bytes} each",
    "Files in an index": "{MAX_FILES}",
    "GitHub's pages": "{MAX_PAGES}, of {MAX_ITEMS} items each",
    "Linked pages of release notes": "{MAX_LINKED_RELEASES} listed; {MAX_LINKED_PAGES} read in one poll",
    "NVIDIA's manifests": "{MAX_LISTED} listed; {MAX_NEW_MANIFESTS} new in one poll",
    "A wheel's list of files": "{MAX_DIRECTORY_BYTES:bytes}; {MAX_MEMBERS} files; paths of {MAX_PATH_LENGTH} "
    "characters and {MAX_PATH_DEPTH} folders",
    "Its sources, decompressed": "{MAX_TOTAL_BYTES:bytes} in all; {MAX_MEMBER_BYTES:bytes} and {MAX_TOKENS} tokens "
    "in a file",
    "Fetching it": "{MAX_REQUESTS} range requests of up to {MAX_RANGE_BYTES:bytes}, or {MAX_DOWNLOAD_BYTES:bytes} "
    "whole; {TOTAL_SECONDS@MAX_RANGE_BYTES:seconds}; {PATIENCE_SECONDS:seconds} behind {MIN_BYTES_PER_SECOND} bytes "
    "a second",
    "Parsing its headers": "{SECONDS:seconds}; {MAX_MEMORY_BYTES@_KEEP_GOING:bytes}",
    "One subject of `has`, or one `diff`": "{QUESTION_SECONDS:seconds} of CPU time",
    "A file that `scan` reads; a notebook": "{MAX_SOURCE_FILE_BYTES:bytes}; {MAX_NOTEBOOK_BYTES:bytes}",
    "Building a candidate": "{PLAN_SECONDS:seconds} to resolve; {INSTALL_SECONDS:seconds} to install",
    "`flags pull`": "{MAX_BYTES@MAX_REDIRECTS:bytes}; {TOTAL_SECONDS@pull:seconds}; no redirects",
    "Sending an alert": "{_DEADLINE:seconds}; {MAX_MEMORY_BYTES@_DEADLINE:bytes}",
    "A PostgreSQL query": "{ANSWER_SECONDS@_OLDEST:seconds}",
    "A request to the service": "{MAX_HEAD_BYTES:bytes} of headers; a body of {MAX_BODY:bytes} in "
    "{_BODY_SECONDS:seconds}",
    "`who`; `why`": "{_MOST@Action.who} characters; {_MOST@Action.why}",
    "Queued runs; lines in a run's log": "{_MOST_QUEUED}; {_MOST_LINES}",
    "An op's recorded buckets": "{MOST_BUCKETS@MOST_SHAPES} in a process; the {BUCKETS_A_CHECK} most frequent new ones "
    "in a check; {MOST_BUCKETS@BUCKETS_A_CHECK} in all for GPUs, and as many for CPUs",
    "Files in `recorded/`": "{MOST_FILES}",
    "A workload's tests in each list of a verdict": "{MAX_TESTS_LISTED}",
    "Sources sent to a fleet's node": "{_MOST_BYTES@_MOST_FILES:bytes}; {_MOST_FILES} files",
}
UNITS = {"bytes": {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}, "seconds": {"h": 3600, "min": 60, "s": 1}}


def _table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(row)} |\n" for row in (heading, *rows))
    return "".join([first, "|---" * len(heading) + "|\n", *others])


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in getattr(group, "commands", {}).items():
        yield prefix + name, command
        yield from _commands(command, f"{prefix}{name} ")


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
        return str(parameter.metavar or (name if parameter.required else f"[{name}]"))
    return " ".join(filter(None, ("/".join(parameter.opts), parameter.metavar)))


def _option(parameter: Any) -> str:
    """Its usage, with any choices and default."""
    usage, default = f"`{_usage(parameter)}`", parameter.default
    if isinstance(default, Enum):
        others = ", ".join(f"`{choice.value}`" for choice in type(default) if choice is not default)
        return f"{usage} (`{default.value}` by default; {others})"
    return f"{usage} (`{default}` by default)" if default else usage


def _common_options() -> dict[str, str]:
    """The help of each option that many commands share."""
    counts = Counter(
        (_option(parameter), parameter.help)
        for _, command in _commands(typer.main.get_command(app))
        for parameter in command.params
        if parameter.param_type_name == "option"
    )
    return dict(option for option, count in counts.most_common() if count >= COMMON_FROM)


def commands() -> str:
    common, rows = _common_options(), []
    for name, command in _commands(typer.main.get_command(app)):
        arguments = [_usage(each) for each in command.params if each.param_type_name == "argument"]
        options = [_option(each) for each in command.params if each.param_type_name == "option"]
        summary = " ".join(command.help.partition("\n\n")[0].split())
        rows.append((f"`{' '.join([name, *arguments])}`", summary, ", ".join(o for o in options if o not in common)))
    return _table(("Command", "Does", "Other options"), rows)


def options() -> str:
    return _table(("Option", "Meaning"), _common_options().items())


@cache
def _definitions() -> dict[str, set[str]]:
    """The names that each module defines at its top level."""
    found: dict[str, set[str]] = {}
    for path in [*(ROOT / "kernelgate/service").rglob("*.py"), *(ROOT / "kernelgate/flags").rglob("*.py")]:
        names = found[".".join(path.relative_to(ROOT).with_suffix("").parts)] = set()
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                names |= {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return found


def constant(*names: str) -> Any:
    """The value of the first name, in the one module that defines all of them."""
    modules = [module for module, defined in _definitions().items() if defined.issuperset(names)]
    if len(modules) != 1:
        where = ", ".join(sorted(modules)) or "no module"
        raise LookupError(f"{'@'.join(names)} is defined in {where}; correct LIMITS in docs/tables.py")
    return getattr(importlib.import_module(modules[0]), names[0])


def _figure(field: re.Match[str]) -> str:
    value = constant(*field["names"].split("@"))
    if field["key"]:
        value = value[field["key"]]
    for unit, size in UNITS[field["unit"]].items() if field["unit"] else ():
        if value % size == 0:
            return f"{value // size:,.0f} {unit}"
    return f"{value:,} {field['unit'] or ''}".strip()


def limits() -> str:
    field = re.compile(r"\{(?P<names>[\w@]+)(?:\.(?P<key>\w+))?(?::(?P<unit>\w+))?\}")
    return _table(("What", "Limit"), ((what, field.sub(_figure, text)) for what, text in LIMITS.items()))


def refreshed(page: str) -> str:
    """The page, with its generated tables as the code now has them."""
    tables = {"commands": commands, "options": options, "limits": limits}
    tables |= {name: partial(_table, *table()) for name, table in FIGURES["TABLES"].items()}
    return REGION.sub(lambda region: region[1] + tables[region[2]]() + region[3], page)


def main() -> None:
    (ROOT / "docs/packed.svg").write_text(FIGURES["chart"](), encoding="utf-8")
    for path in sorted((ROOT / "docs").glob("*.md")):
        old = path.read_text(encoding="utf-8")
        if (new := refreshed(old)) != old:
            path.write_text(new, encoding="utf-8")
            print(f"Rewrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
