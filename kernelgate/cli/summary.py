"""The closing summary of a run: what is new, what flipped, what it gained, and what was left out."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kernelgate.cli.terminal import line, table
from kernelgate.flags import graphs
from kernelgate.service.core.errors import UNREACHABLE
from kernelgate.service.core.report import Entry, Report
from kernelgate.status import FAILURES, Status


def check(report: Report) -> None:
    from kernelgate.cli import upgrade_views

    for stack in report.stacks:
        line(stack_heading(stack["id"], stack), "bold")
        probes, trials, flips, benchmarks = (
            [entry for entry in entries if entry["stack"] == stack["id"]]
            for entries in (report.probes, report.trials, report.flips, report.benchmarks)
        )
        _features(probes)
        failed = [trial for trial in trials if trial["status"] in FAILURES]
        table(
            "Rejected", [(f"{t['op']}:{t['variant']}", t["status"], f"on {t['case']}: {t['reason']}") for t in failed]
        )
        table("Reproduce a rejection", [(trial["reproduce"],) for trial in failed])
        _op_flips([flip for flip in flips if flip["bucket"]], benchmarks)
        table("The stack's benchmarks", [_benchmark(row) for row in benchmarks if row["bucket"] is None])
    news(report)
    upgrade_views.candidates(report.candidates)
    notes(report)
    line(_closing(report), "bold")


def news(report: Report) -> None:
    table("Releases", [(e["source"], e["version"], e["channel"], e["kind"]) for e in report.releases])
    rows = []
    for look in report.contents:
        watched = [
            f"{word} {' '.join(look[key])}" for word, key in (("brings", "landed"), ("drops", "dropped")) if look[key]
        ]
        counts = f"{len(look['added'])} names added and {len(look['removed'])} removed since {look['against']}"
        rows.append((f"{look['package']} {look['version']}", "; ".join([counts, *watched])))
    table("Inside them (`kernelgate diff` lists the names)", rows)
    leads = [(lead["feature"], lead["quote"], lead["url"] or "") for lead in report.leads]
    table("Leads" + (f" (10 of {len(leads)}; `kernelgate report` has all)" if len(leads) > 10 else ""), leads[:10])


def notes(report: Report) -> None:
    """What was skipped and what went wrong, on stderr, a line for each cause."""
    skipped = defaultdict(list)
    for entry in report.skipped:
        skipped[entry["why"]].append(entry["what"])
    unreachable = defaultdict(list)
    for error in (error for error in report.errors if "source" in error):
        unreachable[error["message"].partition(UNREACHABLE)[2]].append(error)
    for cause, errors in unreachable.items():
        for error in errors:  # with no network, every source fails in the same way
            why = f"they{UNREACHABLE}{cause}" if cause and len(errors) > 3 else error["message"]
            skipped[why].append(f"source {error['source']}")
    for why, whats in skipped.items():
        listed = ", ".join(whats) if len(whats) <= 3 else f"{whats[0]}, {whats[1]} and {len(whats) - 2} more"
        line(f"Skipped {listed}: {why}", "yellow", stderr=True)
    for mismatch in (mismatch for stack in report.stacks for mismatch in stack["mismatches"]):
        line(f"Mismatch: {mismatch}", "yellow", stderr=True)
    for stale in report.stale:
        line(f"Stale source {stale['source']}: {stale['why']}", "yellow", stderr=True)
    for error in report.errors:
        if "source" not in error:
            line(f"Error: {error['message']}", "red", stderr=True)
    for regression in report.regressions:
        line(f"Regression: {regression}", "red", stderr=True)


def stack_heading(stack_id: str, stack: Entry) -> str:
    title = f"{stack_id}: {stack_title(stack['description'])}"
    return f"Candidate {stack['candidate']}, stack {title}" if stack["candidate"] else f"Stack {title}"


def stack_title(description: dict[str, str]) -> str:
    parts = [description.get("gpu") or f"no GPU, {description.get('cpu')}"]
    parts += [f"{name} {description[name]}" for name in ("driver", "torch", "triton") if name in description]
    return ", ".join(parts)


def _features(probes: Sequence[Entry]) -> None:
    names = defaultdict(list)
    for probe in probes:
        names[probe["status"]].append(probe["feature"])
    shown = [status for status in Status if status in names and status != Status.UNKNOWN]
    table("Features", [(status, " ".join(names[status])) for status in shown])


def _op_flips(flips: Sequence[Entry], benchmarks: Sequence[Entry]) -> None:
    groups = defaultdict(list)
    for flip in flips:
        groups[flip["flag"], flip["old"], flip["new"], flip["taken_back"], graphs.is_entry(flip["bucket"])].append(flip)
    rows = []
    for (op, old, new, taken_back, captured), members in groups.items():
        buckets = {flip["bucket"] for flip in members}
        reruns = [b for b in benchmarks if (b["op"], b["before"], b["variant"]) == (op, old, new)]
        reruns = [rerun for rerun in reruns if rerun["bucket"] in buckets]
        gain = members[0]["reason"] if taken_back or not reruns else _gain(reruns)
        rows.append((op, f"{old} → {new}", _count(len(buckets), "bucket") + graphs.SUFFIX * captured, gain))
    table("Flips", rows)


def _benchmark(row: Entry) -> tuple[str, str, str]:
    times = {row["before"]: row["before_microseconds"], row["variant"]: row["microseconds"]}
    return row["op"], ", ".join(f"{variant} {time:,.1f} µs" for variant, time in times.items()), row["case"]


def _gain(reruns: Sequence[Entry]) -> str:
    """One case's own figures, as `report` has them: a mean would agree with no pair of times."""
    from kernelgate.service.core import pairing

    least = min(reruns, key=lambda rerun: rerun["speedup"])
    figures = (least[key] for key in ("speedup", "low", "high", "before_microseconds", "microseconds"))
    among = f", the least of {len(reruns)} cases" if len(reruns) > 1 else ""
    return f"{pairing.gain_text(*figures)} on {least['case']}{among}"


def _closing(report: Report) -> str:
    """Of the stacks that the run is about. What was tried besides has its own verdict."""
    tried = {stack["candidate"] for entry in report.candidates for stack in entry.get("stacks", [])}
    kept = [flip for flip in report.flips if not flip["taken_back"] and flip["stack"] not in tried]
    features = Counter(flip["new"] for flip in kept if not flip["bucket"])
    buckets = len({(flip["stack"], flip["flag"], graphs.bucket_of(flip["bucket"])) for flip in kept if flip["bucket"]})
    counts = [
        (sum(event["kind"] == "new" for event in report.releases), "new release", ""),
        (features[True], "feature", " turned on"),
        (features[False], "feature", " turned off"),
        (sum(stack not in tried for stack, *_ in report.trialled()), "trial", ""),
        (buckets, "bucket", " flipped"),
        (sum("stacks" in entry for entry in report.candidates), "candidate", " tried"),
    ]
    parts = [_count(number, noun) + rest for number, noun, rest in counts if number]
    if not kept:
        parts.append(
            f"no flag {'of the installed stack ' if tried else ''}changed"
            if parts or report.probes or report.releases or report.candidates
            else "nothing new, and no flag changed"
        )
    sentence = ", ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
