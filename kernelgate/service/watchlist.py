"""The watchlist: where it is found, how it is read, and what is said when it is wrong."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from kernelgate.service import yaml_text
from kernelgate.service.errors import BadInput, suggest
from kernelgate.service.watchlist_model import (
    DEFAULT_TAG,
    Compile,
    Executor,
    Feature,
    Limits,
    Source,
    Timetable,
    Watchlist,
    architecture,
)

__all__ = ["DEFAULT_TAG", "Feature", "Loaded", "Source", "Watchlist", "architecture", "find", "load"]

_MAX_BYTES = 4 << 20


class Loaded(NamedTuple):
    watchlist: Watchlist
    path: Path
    bundled: bool

    def features(self) -> dict[str, dict[str, Any]]:
        """What the child needs to know of them."""
        found = {}
        for name, feature in self.watchlist.features.items():
            spec = found[name] = feature.model_dump(exclude={"source", "priority", "why", "actions"})
            if source := feature.compile:
                spec["compile"] |= {"file": str(source.path(self.path.parent)), "toolchain": source.toolchain}
        return found


def find(given: Path | None = None) -> Loaded:
    chosen = given or os.environ.get("KERNELGATE_WATCHLIST", "").strip()
    if chosen or Path("watchlist.yaml").exists():
        path = Path(chosen or "watchlist.yaml").expanduser()
        return Loaded(load(path), path.absolute(), bundled=False)
    path = Path(__file__).parents[1] / "watchlist.yaml"
    if not path.exists():  # a wheel carries the file inside the package; in a checkout it is beside it
        path = path.parents[1] / "watchlist.yaml"
    return Loaded(load(path), path, bundled=True)


def load(path: Path) -> Watchlist:
    try:
        with path.open("rb") as stream:
            raw = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"the watchlist {path} can't be read: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise BadInput(f"the watchlist {path} is over the limit of {_MAX_BYTES >> 20} MiB")
    try:
        data, lines = yaml_text.load(raw)
    except yaml_text.YamlError as error:
        raise BadInput(f"{path}, line {error.line}: {error}") from None

    problems: list[tuple[yaml_text.Place, str]]
    try:
        watchlist = Watchlist.model_validate(data)
    except ValidationError as invalid:
        problems = [_problem(error) for error in invalid.errors()]
    else:
        problems = [
            (
                ("features", name, "source"),
                f"no source is named {feature.source!r}; {suggest(feature.source, watchlist.sources)}",
            )
            for name, feature in watchlist.features.items()
            if feature.source and feature.source not in watchlist.sources
        ]
        problems += [
            (("features", name, "compile", "file"), f"there is no file {feature.compile.path(path.parent)}")
            for name, feature in watchlist.features.items()
            if feature.compile and not feature.compile.path(path.parent).is_file()
        ]
        if watchlist.python and watchlist.executor.kind == "ray":
            problems.append((("python",), "jobs run on the cluster's nodes; give their Python as executor.python"))
        if not problems:
            return watchlist
    found = sorted((_line(place, lines), ".".join(map(str, place)), text) for place, text in problems)
    raise BadInput("\n".join(f"{path}, line {line}: {f'{at}: ' if at else ''}{text}" for line, at, text in found[:20]))


def _line(place: yaml_text.Place, lines: dict[yaml_text.Place, int]) -> int:
    return next((lines[place[:size]] for size in range(len(place), -1, -1) if place[:size] in lines), 1)


def _problem(error: Any) -> tuple[yaml_text.Place, str]:
    place = tuple(part for part in error["loc"] if part != "[key]")
    match error["type"]:
        case "extra_forbidden":
            return place, f"unknown key; {suggest(str(place[-1]), _keys(place[:-1]))}"
        case "literal_error":
            choices = re.findall(r"'(\w+)'", error["ctx"]["expected"])
            return place, f"{error['input']!r} isn't known here; {suggest(str(error['input']), choices)}"
        case "missing" if place[-1] != "kind":
            return place[:-1], f"it needs the key {place[-1]}"
        case "missing":
            kinds = get_args(Source.model_fields["kind"].annotation)
            return place[:-1], f"it needs a {place[-1]}, one of {', '.join(kinds)}"
        case "model_type" | "dict_type":
            keys = _keys(place)
            return place, "expected 'key: value' pairs" + (f", with keys from {', '.join(keys)}" if keys else "")
        case "value_error":
            return place, str(error["ctx"]["error"])
    return place, error["msg"].replace("Input should be", "expected")


def _keys(place: yaml_text.Place) -> list[str]:
    match place:
        case ():
            return Watchlist.known_keys()
        case ("limits",):
            return Limits.known_keys()
        case ("schedule",):
            return Timetable.known_keys()
        case ("executor",):
            return Executor.known_keys()
        case ("sources", _):
            return Source.known_keys()
        case ("features", _):
            return Feature.known_keys()
        case ("features", _, "compile"):
            return Compile.known_keys()
    return []
