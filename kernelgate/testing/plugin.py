"""The pytest plug-in. It loads in every project beside kernelgate, so it does nothing to a test that has no mark."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

import pytest

from kernelgate.flags.overrides import BASELINE

if TYPE_CHECKING:
    from kernelgate.testing.forcing import Forced

_EACH = "kernelgate_each_variant"
_STRICT = "fail, and don't skip, a test that requires an unknown feature or runs on a stack that was never checked"
_forced: dict[pytest.Item, Forced] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kernelgate").addoption("--kernelgate-strict", action="store_true", help=_STRICT)
    parser.addini("kernelgate_strict", _STRICT, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    requires = "requires_feature(name, ..., device=None): skip unless kernelgate has these features on"
    config.addinivalue_line("markers", requires)
    config.addinivalue_line("markers", f"{_EACH}: set by kernelgate.testing.each_variant")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = list(metafunc.definition.iter_markers(_EACH))
    if len(marks) > 1:
        pytest.fail(f"{metafunc.definition.name} has each_variant twice; a test forces one op", pytrace=False)
    if marks:
        if "variant" not in metafunc.fixturenames:
            metafunc.fixturenames.append("variant")
        metafunc.parametrize("variant", [BASELINE, *marks[0].kwargs["op"].variants])


def pytest_runtest_setup(item: pytest.Item) -> None:
    """This comes after pytest's own skip marks, and before any fixture."""
    needed: list[tuple[str, object]] = []
    for mark in item.iter_markers("requires_feature"):
        if not mark.args or not all(isinstance(name, str) for name in mark.args) or set(mark.kwargs) - {"device"}:
            pytest.fail('write the mark as requires_feature("name", ..., device=None)', pytrace=False)
        needed += [(name, mark.kwargs.get("device")) for name in mark.args]
    reasons = []
    if each := item.get_closest_marker(_EACH):
        from kernelgate.testing import forcing

        op, name = each.kwargs["op"], _variant(item)
        if name != BASELINE:
            needed += [(feature, each.kwargs["device"]) for feature in op.variants[name].requires]
            reasons += [f"{package} isn't installed" for package in forcing.missing_packages(op, name)]
    if needed:
        reasons += _why_off(item, needed)
    if reasons:
        _skip("; ".join(reasons))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> None:
    """Fixtures are made by now, so a call in one doesn't count as the test's. pytest goes on to call the test."""
    if each := pyfuncitem.get_closest_marker(_EACH):
        from kernelgate.testing import forcing

        held = contextlib.ExitStack()
        pyfuncitem.addfinalizer(held.close)
        _forced[pyfuncitem] = held.enter_context(forcing.force(each.kwargs["op"], _variant(pyfuncitem)))
        held.callback(_forced.pop, pyfuncitem)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """This is reached only once the test has passed."""
    if (each := item.get_closest_marker(_EACH)) is None:
        return
    if (forced := _forced.get(item)) is None:
        pytest.fail("each_variant can't force a variant in this kind of test", pytrace=False)
    if forced.name != BASELINE and not forced.ran:
        never = f"{each.kwargs['op'].name}'s variant {forced.name} never ran"
        if forced.declined:
            _skip(f"{never}: its `accepts` declined the test's inputs")
        pytest.fail(f"{never}: the test didn't call the op in this process, or choosing raised", pytrace=False)


def _variant(item: pytest.Item) -> str:
    if not hasattr(item, "callspec"):
        pytest.fail("each_variant needs a test that pytest can parametrize, which a unittest one isn't", pytrace=False)
    return str(item.callspec.params["variant"])


def _why_off(item: pytest.Item, needed: Iterable[tuple[str, object]]) -> list[str]:
    from kernelgate.flags import active

    found = dict.fromkeys(off for name, device in needed if (off := active.why_off(name, device)))
    doubts = [off.reason for off in found if off.misnamed or off.unchecked]
    if doubts and (item.config.getoption("kernelgate_strict") or item.config.getini("kernelgate_strict")):
        pytest.fail("; ".join(doubts), pytrace=False)
    for off in found:
        if off.misnamed:  # the reason for a skip is shown only with -rs
            item.warn(pytest.PytestWarning(f"{off.reason}. --kernelgate-strict makes this a failure."))
    return [off.reason for off in found]


def _skip(reason: str) -> NoReturn:
    skipped = pytest.skip.Exception(reason)
    skipped._use_item_location = True  # as a skip mark does, so that the summary names the test and not this file
    raise skipped
