"""How times, figures, statuses and addresses are written on a page."""

import functools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from markupsafe import Markup

from kernelgate.service.reports.queries.gains import Gain
from kernelgate.service.reports.queries.notices import Notice
from kernelgate.service.reports.queries.verdicts import VerdictSummary
from kernelgate.service.store.schema import PinRow, now

# A tone, which is a CSS class, and a sign, so that nothing is told by colour alone.
_LOOKS = {
    ("good", "✓"): "supported right done upgrade healthy on kept",
    ("good", "+"): "gained fixed landed",
    ("good", "↑"): "faster",
    ("info", "◐"): "compiles",
    ("info", "○"): "declared queued",
    ("info", "▸"): "running",
    ("warn", "≈"): "emulated",
    ("warn", "⊘"): "unsupported",
    ("warn", "!"): "stale interrupted unfinished yanked withdrawn warning",
    ("warn", "⚑"): "pinned",
    ("bad", "✕"): "wrong crashed timeout failed failing broken lost regression wait breaks larger",
    ("bad", "↓"): "slower",
    ("plain", "?"): "unknown unanswered untried deferred",
}
_LOOK_OF = {name: look for look, names in _LOOKS.items() for name in names.split()}
_SPANS = ((86400, "day"), (3600, "hour"), (60, "minute"))


def look(status: str) -> tuple[str, str]:
    return _LOOK_OF.get(status, ("plain", "·"))


@functools.lru_cache(maxsize=128)
def badge(status: str, words: str = "") -> Markup:
    """Not a macro, since a matrix has thousands."""
    template = Markup('<span class="badge {}"><span aria-hidden="true">{} </span>{}</span>')
    return template.format(*look(status), words or status)


@functools.lru_cache(maxsize=1024)
def breakable(name: str) -> Markup:
    """A long name wraps between its parts."""
    return Markup("<wbr>").join(re.split(r"(?<=[._])(?=[^._])", name))


def url(*parts: str | int, **query: str | int | None) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return "/" + "/".join(map(quoted, parts)) + (f"?{urlencode(given)}" if given else "")


@functools.lru_cache(maxsize=1024)
def quoted(part: str | int) -> str:
    return quote(str(part), safe="")


def address(notice: Notice) -> str:
    """The page of what an event is about, or else of its run."""
    match notice.about:
        case {"verdict": number}:
            return url("verdicts", number)
        case {"source": source, "version": version}:
            return url("releases", source, version)
        case {"source": source}:
            return url("releases", source)
        case {"stack": stack, "op": name}:
            return url("ops", name, stack=stack)
        case {"stack": stack, "feature": name}:
            return url("features", name, stack=stack)
        case {"stack": stack}:
            return url("features", stack=stack)
    return url("runs", notice.run) if notice.run else url("releases")


def as_typed(command: str) -> list[str]:
    """The words that give this command after `--`. One word alone is a line for the shell."""
    words = command.split(" ")
    return words if shlex.join(words) == command and "=" not in words[0] else [command]


def together(pins: Iterable[PinRow]) -> list[list[PinRow]]:
    """Pins that differ only in their bucket, as a rollback's do, are told as one."""
    found = defaultdict(list)
    for pin in pins:
        found[pin.flag, pin.value, pin.who, pin.why, pin.model, pin.lapsed].append(pin)
    return list(found.values())


def is_web(address: object) -> bool:
    return isinstance(address, str) and re.match(r"https?://", address, re.IGNORECASE) is not None


def outcome(verdict: VerdictSummary) -> str:
    """Its answer, unless its release is no upgrade."""
    return verdict.answer if verdict.standing == "newer" else verdict.standing


def gained(gains: Sequence[Gain]) -> str:
    nouns = {"gained": "new feature", "fixed": "fixed variant", "faster": "faster op", "declared": "new name"}
    named = [("better workload" if one.topic == "improved" else nouns.get(one.kind), one.subject) for one in gains]
    counts = Counter(noun for noun, _ in dict.fromkeys(named))
    parts = [of(count, noun) for noun, count in counts.items() if noun]
    return ", ".join([*parts, *([f"{counts[None]} compiled, not run"] if counts[None] else [])])


def of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def when(time: datetime | None) -> Markup:
    """Not a macro, since a list has one in each row. No part of a time needs escaping."""
    if not time:
        return Markup('<span class="muted">never</span>')
    return Markup(f'<time datetime="{time.isoformat()}" title="{minute(time)} UTC">{ago(time)}</time>')


def ago(time: datetime) -> str:
    seconds = (now() - time).total_seconds()
    if abs(seconds) > 45 * 86400:
        return day(time)
    for size, unit in _SPANS:
        if abs(seconds) >= size:
            span = of(round(abs(seconds) / size), unit)
            return f"{span} ago" if seconds > 0 else f"in {span}"
    return "just now" if seconds >= 0 else "in under a minute"


def day(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d}"


def minute(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M}"


def second(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def micro(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.1f}"


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    if microseconds >= 60e6:
        return "{:.0f} min {:.0f} s".format(*divmod(microseconds // 1e6, 60))
    size, unit = next(pair for pair in ((1e6, "s"), (1e3, "ms"), (0, "µs")) if microseconds >= pair[0])
    return f"{float(f'{microseconds / (size or 1):.3g}'):g} {unit}"


def size(count: float | None) -> str:
    """Of bytes."""
    if count is None:
        return ""
    unit, name = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{float(f'{count / unit:.3g}'):g} {name}"


def rate(per_microsecond: float, kind: str) -> str:
    value, unit = (per_microsecond / 1e3, "GB/s") if kind == "bytes" else (per_microsecond / 1e6, "TFLOP/s")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def times(speedup: float) -> str:
    return f"{speedup:.2f}×"


def percent(share: float) -> str:
    return f"{share:.0%}"
