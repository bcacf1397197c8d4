"""Making a variant read a call as its baseline does.

f(x), f(x=x) and f(x, eps=1e-6) share a bucket, and a trial makes only one of those calls.
"""

import inspect
from collections.abc import Callable
from typing import Any

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def conformed(function: Callable[..., Any], baseline: Callable[..., Any]) -> Callable[..., Any]:
    """The function itself, unless it names or orders its parameters otherwise, or has other defaults."""
    mine, theirs = _parameters(function), _parameters(baseline)
    if mine is None or theirs is None or missing(function, baseline):
        return function
    if len(mine) >= len(theirs) and all(map(_alike, mine, theirs)):
        return function
    positional = tuple(p.name for p in theirs if p.kind != p.KEYWORD_ONLY)
    defaults = {p.name: p.default for p in theirs if p.default is not p.empty}
    by_position = () if _has_each_name(mine, theirs) else positional

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(positional, args)), **kwargs}  # noqa: B905 (torch.compile traces this)
        if len(args) > len(positional) or any(name not in given for name in positional):
            return baseline(*args, **kwargs)  # which says what is wrong with the call
        return function(*[given.pop(name) for name in by_position], **given)

    return call


def missing(function: Callable[..., Any], baseline: Callable[..., Any]) -> list[str]:
    """The baseline's parameters that the function can't be given."""
    mine, theirs = _parameters(function), _parameters(baseline)
    if mine is None or theirs is None or _has_each_name(mine, theirs):
        return []
    places = sum(p.kind != p.KEYWORD_ONLY for p in mine)
    names = {p.name for p in mine}
    return [
        p.name
        for place, p in enumerate(theirs)
        if (p.name not in names if p.kind == p.KEYWORD_ONLY else place >= places)
    ]


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None for a function that may take anything."""
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    return None if any(p.kind in _VARIADIC for p in found) else found


def _has_each_name(mine: list[inspect.Parameter], theirs: list[inspect.Parameter]) -> bool:
    return {p.name for p in theirs} <= {p.name for p in mine if p.kind != p.POSITIONAL_ONLY}


def _alike(mine: inspect.Parameter, theirs: inspect.Parameter) -> bool:
    a, b = mine.default, theirs.default
    same_default = a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
    return same_default and (mine.name, mine.kind) == (theirs.name, theirs.kind)
