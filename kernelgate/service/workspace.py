"""The workspace: the settings and the store, which is all that reading needs.

| To | Take | Made by |
|---|---|---|
| Read settings or the store | a `Workspace` | `open_workspace` in a command, `Service.workspace` in `serve` |
| Also report findings and progress | a `Run` | `Run(workspace, progress)` |
| Also run jobs on a stack | a `Host` | `pipeline.hosts.host_for(run)` |

A function takes the least that it needs. A host has its `run`, and a run its `workspace`. Reports and routes take a
workspace, and the scheduler makes all three in each run's process.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Engine, orm

from kernelgate.flags import paths
from kernelgate.service import scratch
from kernelgate.service.config import interpreter, watchlist
from kernelgate.service.config.watchlist import Loaded, Source, Watchlist
from kernelgate.service.core.errors import BadInput, suggest
from kernelgate.service.store import database
from kernelgate.service.upstream import cuda_sources, pip_config

if TYPE_CHECKING:
    from kernelgate.service.upstream.locate import Locator


@dataclass(frozen=True)
class Options:
    python: str | None = None
    specs: Sequence[str] = ()  # a candidate to lay over that Python
    find_links: Sequence[Path] = ()
    offline: bool = False


@dataclass
class Workspace:
    """Cheap to make. It has one database session, so each thread or request needs its own."""

    home: Path
    db: orm.Session
    loaded: Loaded
    scratch: Path  # a temporary folder
    options: Options

    def __post_init__(self) -> None:
        pip_config.use_stack(self.loaded, self.options.python)
        self._written = self.loaded
        self.loaded = cuda_sources.followed(self._written, self.home)

    @property
    def cuda(self) -> cuda_sources.Cuda:
        """The CUDA that the sources follow."""
        return cuda_sources.noted(self._written, self.home)

    def follow(self, cuda: cuda_sources.Cuda) -> None:
        """Have the sources follow this CUDA, here and in later workspaces."""
        cuda_sources.note(self._written, self.home, cuda)
        self.loaded = cuda_sources.followed(self._written, self.home)
        vars(self).pop("locator", None)

    @property
    def watchlist(self) -> Watchlist:
        return self.loaded.watchlist

    @property
    def engine(self) -> Engine:
        return self.db.get_bind().engine

    @property
    def module_path(self) -> list[str]:
        return [] if self.loaded.bundled else [str(self.loaded.path.parent)]

    @property
    def on_fleet(self) -> bool:
        return self.watchlist.executor.kind == "ray"

    @cached_property
    def python(self) -> interpreter.Interpreter:
        return interpreter.choose(self.options.python, self.loaded)

    @cached_property
    def locator(self) -> "Locator":
        from kernelgate.service.upstream.locate import Locator  # it is slow to import, and a poll needs none

        return Locator(self.loaded, self.home, self.options.find_links, self.options.offline, self.options.python)

    def source(self, name: str) -> Source:
        if name not in self.watchlist.sources:
            raise BadInput(f"no source is named {name!r}; {suggest(name, self.watchlist.sources)}")
        return self.watchlist.sources[name]


@contextlib.contextmanager
def open_workspace(watchlist_path: Path | None = None, options: Options | None = None) -> Iterator[Workspace]:
    loaded, home = watchlist.find(watchlist_path), paths.home()
    with database.connect(home) as db, scratch.folder() as folder:
        yield Workspace(home, db, loaded, folder, options or Options())
