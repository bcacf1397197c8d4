"""The commands about upstream releases."""

import enum
from typing import Annotated

import typer

from kernelgate.cli import release_views, summary, terminal
from kernelgate.cli.options import (
    FindLinks,
    Json,
    Offline,
    Python,
    Strict,
    Watchlist,
    open_host,
    open_locator,
    open_run,
)
from kernelgate.cli.registry import command
from kernelgate.service.core.errors import BadInput

Release = Annotated[str, typer.Argument(help="name==version, or a wheel file.")]


class Format(enum.StrEnum):
    MARKDOWN = "markdown"
    HTML = "html"


@command(order=30)
def poll(
    sources: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]...", help="By default, all.")] = None,
    offline: Offline = False,
    strict: Strict = False,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Ask the sources for new releases."""
    from kernelgate.service.pipeline import poll as polling
    from kernelgate.service.upstream import cuda_sources

    with open_run(watchlist) as run:
        if cuda_sources.bear_on(run.workspace.watchlist):  # only then is a host needed, which is slow to import
            from kernelgate.service.execution import installed_cuda
            from kernelgate.service.pipeline.hosts import host_for

            installed_cuda.follow_here(host_for(run))
        polling.poll(run, sources or (), offline=offline)
    report = run.report
    if json:
        terminal.dump(
            {"events": report.releases, "leads": report.leads, "stale": report.stale, "errors": report.errors}
        )
    else:
        summary.news(report)
        if not report.releases:
            terminal.line("No new release.")
    summary.notes(report)
    raise typer.Exit(report.exit_code(strict=strict))


@command(order=40)
def sources(offline: Offline = False, watchlist: Watchlist = None, json: Json = False) -> None:
    """Show each source's health: its last success, its last error, and whether it is stale."""
    from kernelgate.service.pipeline import source_health

    with open_host(watchlist) as host:
        rows = source_health.of_sources(host.workspace)
    (terminal.dump if json else release_views.sources)(rows)


@command(order=50)
def releases(source: str, offline: Offline = False, watchlist: Watchlist = None, json: Json = False) -> None:
    """List a source's known releases, newest first."""
    from kernelgate.service.reports.queries import releases as queries

    with open_host(watchlist) as host:
        rows = queries.entries(host.workspace, source)
    (terminal.dump if json else release_views.releases)(rows)


@command(order=60)
def has(
    release: Release,
    subjects: Annotated[list[str], typer.Argument(help="C or Python names, or function(parameter=).")],
    find_links: FindLinks = None,
    offline: Offline = False,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Say whether a release has some names, without installing or running it."""
    from kernelgate.service.upstream.contents.release import Answer

    contents = open_locator(watchlist, find_links, offline).contents(release)
    try:
        answers = {subject: contents.answer(subject) for subject in subjects}
    except ValueError as error:
        raise BadInput(str(error)) from None
    if json:
        terminal.dump({name: None if said == Answer.UNKNOWN else said != Answer.NO for name, said in answers.items()})
        for subject in (subject for subject, said in answers.items() if said == Answer.ONLY_RAISES):
            terminal.line(f"{subject} is there, but only raises.", "yellow", stderr=True)
    else:
        terminal.table("", list(answers.items()))


@command(order=70)
def diff(
    old: Release,
    new: Release,
    private: Annotated[bool, typer.Option("--private", help="List names that start with an underscore too.")] = False,
    find_links: FindLinks = None,
    offline: Offline = False,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Show what an API gained, lost and broke between two releases, the watchlist's families first."""
    from kernelgate.service.upstream import families
    from kernelgate.service.upstream.contents import release

    locator = open_locator(watchlist, find_links, offline)
    before, after = locator.contents(old), locator.contents(new)
    added, removed = release.diff(before, after, private=private)
    breaking = [each._asdict() for each in release.broken(before, after, private=private)]
    groups = {
        "added": families.group(added, locator.loaded.watchlist),
        "removed": families.group(removed, locator.loaded.watchlist),
    }
    if json:
        flat = {change: [name for names in group.values() for name in names] for change, group in groups.items()}
        terminal.dump({**flat, "breaking": breaking, "families": groups})
    else:
        release_views.diff(groups, breaking)


@command(order=80)
def features(offline: Offline = False, python: Python = None, watchlist: Watchlist = None, json: Json = False) -> None:
    """The scoreboard: which release first has each feature, whether your torch brings it, and each stack's status."""
    from kernelgate.service.pipeline import inspection
    from kernelgate.service.reports.queries import scoreboard

    with open_host(watchlist, python, offline=offline) as host:
        inspection.look_inside(host.run, offline=offline)
        rows = scoreboard.with_installed(host)
    (terminal.dump if json else release_views.features)(rows)
    summary.notes(host.run.report)


@command(order=160)
def report(
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="A date such as 2026-01-31, or a span such as 7d.")
    ] = "30d",
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.MARKDOWN,
    offline: Offline = False,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Can we upgrade? Write each release's answer, its reasons and a period's news to stdout."""
    from kernelgate.service.reports import digest, digest_text

    start = digest.start_of(since)
    with open_host(watchlist) as host:
        found = digest.gather(host.workspace, start)
    if json:
        terminal.dump(found)
    else:
        print((digest_text.html if form == Format.HTML else digest_text.markdown)(found))
