"""Overrides: reading them, and finding the one that applies to a flag."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from kernelgate.flags.environment import QUOTES, as_seen

BASELINE = "baseline"
ALL = "all"

# False is off, or an op's baseline. True is on, or an op's own flag. A string names a variant.
Setting = bool | str
Layer = dict[str, Setting]

WORDS = dict.fromkeys(("on", "true", "yes", "1"), True) | dict.fromkeys(("off", "false", "no", "0", BASELINE), False)


def layer(settings: Mapping[str, Setting]) -> Layer:
    result: Layer = {}
    for name, value in settings.items():
        if not isinstance(name, str) or not isinstance(value, bool | str):
            raise TypeError(
                f"an override maps a flag's name to True, False or a variant's name, not {name!r}: {value!r}"
            )
        name = ALL if name.strip().lower() == ALL else name.strip()
        setting = value if isinstance(value, bool) else WORDS.get(value.strip().lower(), value.strip())
        if not name or setting == "" or "=" in str(setting):
            raise ValueError("an override is written name=value, as in softmax=baseline or all=off")
        if name == ALL and setting is not False:
            raise ValueError(f"'all' can only be turned off, not set to {value!r}")
        result[name] = setting
    return result


def parse(text: str) -> tuple[Layer, list[str]]:
    """KERNELGATE_OVERRIDE as a layer, and what was wrong with the entries that were left out."""
    result: Layer = {}
    problems = []
    # No name holds a space, a semicolon or a quote, so any of them ends an entry as a comma does.
    joined = re.sub(f"[\\s{QUOTES}]*=[ \t{QUOTES}]*(?![^\\s,;]+\\s*=)", "=", as_seen(text))
    for entry in re.findall(f"[^\\s,;{QUOTES}]+", joined):
        name, _, value = entry.partition("=")
        try:
            [(name, setting)] = layer({name: value}).items()
        except ValueError as error:
            problems.append(f"KERNELGATE_OVERRIDE: {entry!r} is ignored: {error}")
            continue
        if name in result:
            problems.append(f"KERNELGATE_OVERRIDE: {name} is given twice, and the last applies: {entry!r}")
        result[name] = setting
    return result, problems


def misspelt(settings: Layer, flags: Iterable[str]) -> Iterator[str]:
    """A name that is like no flag's may be one that only overrides set, or an op that hasn't been checked."""
    known = {ALL, *flags}
    for name in settings:
        if not any(fnmatchcase(flag, name) for flag in known):
            import difflib

            choices = {f"{flag.partition('.')[0]}.*" for flag in known} if name.endswith(".*") else known
            for close in difflib.get_close_matches(name.lower(), sorted(choices - {name}), n=1, cutoff=0.8):
                yield f"KERNELGATE_OVERRIDE: no flag is named {name!r}; did you mean {close!r}?"


def find(layers: Sequence[Layer], name: str, short: str | None = None) -> Setting | None:
    """The innermost layer's setting for a flag. Within a layer a name beats a pattern, and a pattern beats `all`."""
    for settings in reversed(layers):
        patterns = [key for key in reversed(settings) if "*" in key and fnmatchcase(name, key)]
        for key in (name, short, *patterns, ALL):
            if key in settings:
                return settings[key]
    return None


def short_name(op: str) -> str:
    return op.rpartition(".")[2]


def matching(name: str, ops: Iterable[str]) -> list[str]:
    """The ops that a full or short name may mean."""
    return sorted(op for op in ops if name in (op, short_name(op)))
