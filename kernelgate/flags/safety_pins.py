"""Pins to `baseline` or `off` that hold on every stack with one model of GPU or CPU, checked or not."""

from collections.abc import Mapping

from kernelgate.flags import file, graphs
from kernelgate.flags.overrides import BASELINE


def model_of(description: Mapping[str, str]) -> str | None:
    return description.get("gpu") or description.get("cpu")


def applied(entry: file.StackFlags, pins: file.SafetyPins) -> file.StackFlags:
    """Give a stack's flags with these pins laid over every version of them."""
    off, ops = pins.get("off", {}), pins.get("baseline", {})

    def left(op: str, winners: file.FlagValue) -> dict[str, str]:
        pinned = ops.get(op, [])
        if isinstance(pinned, bool) or isinstance(winners, bool):
            return {}
        kept = {name: one for name, one in winners.items() if not any(graphs.holds(pin, name) for pin in pinned)}
        return kept | {pin: BASELINE for pin in pinned if graphs.bucket_of(pin) in kept}

    flags = entry["flags"] | dict.fromkeys(off, False) | {op: left(op, entry["flags"].get(op, {})) for op in ops}
    earlier = {
        op: {key: file.Version(value=left(op, one["value"]), basis=one["basis"]) for key, one in versions.items()}
        for op, versions in entry.get("earlier", {}).items()
    }
    basis = entry["basis"] | {op: entry["basis"].get(op, {}) | file.Basis(pinned=True) for op in ops}
    return {**entry, "flags": flags, "basis": basis, "earlier": earlier, "reasons": entry.get("reasons", {}) | off}
