"""One flags file for many stacks, made from the database alone. The same flags always give the same bytes."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sqlalchemy import orm

from kernelgate.flags import candidate_overlay, file, paths
from kernelgate.service.core import reason_text
from kernelgate.service.core.errors import NotFound
from kernelgate.service.store import format_guard, safety_pins, stacks
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.flags import Flag, FlagStore
from kernelgate.status import Status


def entry(db: orm.Session, stack_id: str) -> file.StackFlags:
    store = FlagStore(db, stack_id)
    return {**store.entry(), "reasons": _reasons(store, store.in_force())}


def document(
    db: orm.Session, chosen: Sequence[str] = (), read: Callable[[orm.Session, str], file.StackFlags] = entry
) -> bytes:
    """Every stack that has flags, candidates too, and every model's safety pins.

    A chosen stack brings what lookups lay over it, or lay it over.
    """
    for stack_id in chosen:
        stacks.require(db, stack_id)
    named = {*chosen, *map(candidate_overlay.plain_id, chosen)}
    known = safety_pins.with_own_flags(db)
    wanted = [one for one in known if not chosen or one in named or candidate_overlay.plain_id(one) in chosen]
    entries = {stack_id: read(db, stack_id) for stack_id in wanted}
    pins = safety_pins.by_model(db)
    if not entries and not pins:
        raise NotFound("there are no flags to export yet; run `kernelgate check`")
    return file.dumps(entries, pins)


def keep_reasons(db: orm.Session, home: Path, stack_id: str) -> None:
    """For tests on this machine, which read no database. Without the file they only say less when they skip."""
    path, content = paths.reasons_file(home, stack_id), file.dumps({stack_id: entry(db, stack_id)})
    with contextlib.suppress(OSError, format_guard.NewerData):
        if not path.is_file() or path.read_bytes() != content:
            format_guard.refuse(path)
            paths.write_atomically(path, content)


def shadow(home: Path, stack_id: str) -> str | None:
    """A warning, if lookups on this machine won't see what is published for a stack."""
    if exported := paths.exported_file():
        return f"This has no effect here until it is exported: {read_instead(exported)}"
    path = paths.pulled_file(home)
    advice = "delete that file to use this machine's own flags"
    try:
        pulled = file.read(path)
    except OSError:
        return None
    except ValueError as error:
        return f"Lookups here get baselines, since {path} can't be used: {error}; {advice}"
    return (
        f"Lookups here read stack {stack_id} from {path}; {advice}"
        if candidate_overlay.plain_id(stack_id) in pulled
        else None
    )


def read_instead(exported: Path) -> str:
    return f"KERNELGATE_FLAGS is set, so lookups read only {exported}"


def _reasons(store: FlagStore, flags: Sequence[Flag]) -> dict[str, str]:
    """Each goes after "NAME is"."""
    versions = {flag.name: flag.version for flag in flags if flag.value is False}
    unprobed = {feature.name for feature in store.catalogue().features} - {flag.name for flag in flags}
    reasons = dict.fromkeys((*versions, *unprobed), f"{Status.UNKNOWN}: it hasn't been probed")
    for name, results in EvidenceStore(store.db, store.stack_id).answers(versions).items():
        for _, status, reason in results:
            # Asked again, a probe may quote other figures, such as the memory that was free. That is no news.
            if _wording(said := f"{status}: {reason_text.portable(reason)}") != _wording(reasons[name]):
                reasons[name] = said
    return reasons | {pin.flag: reason_text.pinned_off(pin.why) for pin in store.pins() if pin.value is False}


def _wording(reason: str) -> str:
    return re.sub(r"[\d.]+", "", reason)
