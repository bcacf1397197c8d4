"""The digest's flips as Markdown: what a period changed in the end, on the stacks that are installed."""

from collections.abc import Iterator, Mapping, Sequence

from kernelgate.flags import graphs
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core.markup import code, codes, count, text
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline.upgrades.verdict_markdown import paragraph
from kernelgate.service.store.flags import HELD


def in_force(digest: Entry) -> Iterator[str]:
    """A flip that was taken back, that a pin held off, or that a later one undid changed nothing, and isn't listed."""
    for stack in digest["installed"]:
        first: dict[tuple[str, str | None], Entry] = {}
        last: dict[tuple[str, str | None], Entry] = {}
        for flip in digest["flips"]:
            if flip["stack"] == stack and not flip["taken_back"] and flip["pin"] != HELD:
                first.setdefault((flip["flag"], flip["bucket"]), flip)
                last[flip["flag"], flip["bucket"]] = flip
        if changed := [flip for key, flip in last.items() if flip["new"] != first[key]["old"]]:
            yield f"- {text(stack_name(digest['stacks'][stack]))} ({code(stack)})"
            yield from _changes(changed)


def taken_back(digest: Entry) -> Iterator[str]:
    """The variants whose rerun didn't bear out their trials, unless they have won that bucket since."""
    last = {(flip["stack"], flip["flag"], flip["bucket"], flip["new"]): flip for flip in digest["flips"]}
    flips = [flip for flip in last.values() if flip["taken_back"] and flip["stack"] in digest["installed"]]
    for (flag, variant), group in _by_value(flips).items():
        buckets = _buckets(group)
        yield f"- {code(flag)}: {code(variant)} was taken back in {buckets}, as its rerun didn't bear out its trials."


def stack_name(description: Mapping[str, str]) -> str:
    software = ", ".join(f"{name} {description[name]}" for name in ("torch", "triton") if name in description)
    return f"{description.get('gpu') or description['cpu']}{software and f' with {software}'}"


def _changes(flips: Sequence[Entry]) -> Iterator[str]:
    for (flag, value), group in _by_value([flip for flip in flips if flip["new"] is not True]).items():
        flip, buckets = group[-1], _buckets(group)
        what = "is back on its baseline" if value == BASELINE else f"runs {code(value)}"
        head = f"  - {code(flag)} " + ("went off" if value is False else f"{what} in {buckets}")
        why = f"by {flip['who']}: {flip['reason']}" if flip["action"] else flip["reason"]
        yield f"{head}{'. In one of them' if group[1:] else ''}: {paragraph(why, '    ', len(head))}"
    if names := [flip["flag"] for flip in flips if flip["new"] is True]:
        yield f"  - Turned on: {codes(names, '    ')}"


def _buckets(flips: Sequence[Entry]) -> str:
    names = {flip["bucket"] or "" for flip in flips}
    return count(len(set(map(graphs.bucket_of, names))), "bucket") + graphs.SUFFIX * all(map(graphs.is_entry, names))


def _by_value(flips: Sequence[Entry]) -> dict[tuple[str, bool | str], list[Entry]]:
    groups: dict[tuple[str, bool | str], list[Entry]] = {}
    for flip in flips:
        groups.setdefault((flip["flag"], flip["new"]), []).append(flip)
    return groups
