"""The pinned list of what is public, and what may happen to it. A line is a name and its traits, and only grows."""

from collections import defaultdict
from pathlib import Path

LIST = Path(__file__).with_name("interface.txt")
REGENERATE = ".venv/bin/python tests/test_public.py"
_HEAD = f"# What programs may rely on. Nothing here is ever taken back. To add what is new: {REGENERATE}\n"


class Interface:
    def __init__(self):
        self.traits = defaultdict(set)
        self.required = {}  # for each input that a caller must give, the name of what takes it

    def add(self, name, *traits, required_by=None):
        self.traits[name].update(traits)
        if required_by:
            self.required[name] = required_by

    def text(self):
        return _HEAD + "".join(f"{_line(name, self.traits[name])}\n" for name in sorted(self.traits))


def parse(text):
    lines = (line.partition(": ") for line in text.splitlines() if not line.startswith("#"))
    return {name: set(filter(None, traits.split("; "))) for name, _, traits in lines}


def broken(pinned, now):
    """What would stop a program that was written against the list."""
    found = [f"{name} is gone" for name in pinned if name not in now.traits]
    for name in sorted(pinned.keys() & now.traits.keys()):
        if lost := pinned[name] - now.traits[name]:
            found.append(f"{name} has lost [{_joined(lost)}], and now has [{_joined(now.traits[name])}]")
    demanded = (name for name, taker in now.required.items() if name not in pinned and taker in pinned)
    return found + [f"{name} is new, and can't be left out" for name in demanded]


def added(pinned, now):
    return [
        _line(name, traits)
        for name, traits in sorted(now.traits.items())
        if not (name in pinned and traits <= pinned[name])
    ]


def refusal(problems):
    head = "This would break programs written against an earlier release. Keep the old form working beside the new:"
    return "\n  ".join([head, *problems])


def extend(path, now):
    """Gives the lines that are new or have grown."""
    pinned = parse(path.read_text())
    if problems := broken(pinned, now):
        raise SystemExit(refusal(problems))
    path.write_text(now.text())
    return added(pinned, now)


def _line(name, traits):
    return f"{name}: {_joined(traits)}" if traits else name


def _joined(traits):
    return "; ".join(sorted(traits))
