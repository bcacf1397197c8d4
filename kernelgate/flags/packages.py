"""Installed versions, read from metadata folders. importlib.metadata costs tens of milliseconds for the same answer."""

import os
import re
import sys
from pathlib import Path


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Installed:
    """The distributions on sys.path. Where two have one name, the first wins, as it does for `import`."""

    def __init__(self, folders: list[str] | None = None) -> None:
        self._metadata: dict[str, Path] = {}
        for folder in sys.path if folders is None else folders:
            try:
                names = os.listdir(folder or ".")  # noqa: PTH208 (a script's folder may hold a great many files)
            except OSError:
                continue
            for name in sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))):
                self._metadata.setdefault(normalise(name.rpartition(".")[0].partition("-")[0]), Path(folder, name))

    def names(self) -> list[str]:
        return list(self._metadata)

    def version(self, name: str) -> str | None:
        found = re.search(r"^Version: *(\S+)", self.metadata(name), re.MULTILINE)
        return found[1] if found else None

    def metadata(self, name: str) -> str:
        entry = self._metadata.get(normalise(name))
        return (_read(entry / "METADATA") or _read(entry / "PKG-INFO") or _read(entry)) if entry else ""

    def folder(self, name: str) -> Path:
        return self._metadata[name].parent

    def files(self, name: str) -> list[str]:
        """What a distribution put in its folder, as far as it says; and always its metadata."""
        import csv

        entry = self._metadata[name]
        listed = [row[0] for row in csv.reader(_read(entry / "RECORD").splitlines()) if row]
        return [file for file in listed if not file.startswith(("../", "/"))] or [entry.name]

    def provider(self, module: str) -> str | None:
        """The distribution that `import module` would load, whatever it is called (`pytorch-triton` for `triton`)."""
        marker = f"{module}/__init__.py"
        folder = next((Path(folder) for folder in sys.path if (Path(folder) / marker).is_file()), None)
        beside = [name for name, entry in self._metadata.items() if entry.parent == folder]
        for name in sorted(beside, key=lambda name: (name != module, module not in name)):
            if f"\n{marker}," in "\n" + _read(self._metadata[name] / "RECORD"):
                return name
        return module if module in self._metadata else None  # an editable or source build lists no files


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
