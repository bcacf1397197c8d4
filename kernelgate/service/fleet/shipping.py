"""What is sent to a node: the source that the watchlist names, and a candidate's wheel files. Nothing else is read."""

import ast
import os
import re
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelgate.flags.packages import normalise
from kernelgate.flags.source import KERNEL_SUFFIXES, includes
from kernelgate.service.config.watchlist import Loaded
from kernelgate.service.core.errors import BadInput
from kernelgate.service.upstream import requirements
from kernelgate.service.upstream.specs import Spec

_MOST_BYTES, _MOST_FILES = 32 << 20, 5000
_THE_NODES_OWN = {"kernelgate", "torch", "triton", "numpy", *sys.stdlib_module_names}


class Bundle:
    """Files of one folder, with what they import or include from it."""

    def __init__(self, root: Path, home: Path) -> None:
        self._root, self._home = Path(os.path.normpath(root)), home.resolve()
        self.files: dict[str, bytes] = {}
        self._tops, self._listed, self._bytes = set(_THE_NODES_OWN), set[Path](), 0
        self._queue: list[Path] = []

    def name(self, file: Path) -> str:
        """Its path on a node, from the folder that jobs run in."""
        file = Path(os.path.normpath(file))
        return file.relative_to(self._root).as_posix() if file.is_relative_to(self._root) else f".outside{file}"

    def _import(self, module: str) -> None:
        if not (top := module.partition(".")[0]) or top in self._tops:
            return
        self._tops.add(top)
        self._queue.append(self._root / f"{top}.py")
        self._walk(self._root / top, (".py", *KERNEL_SUFFIXES))

    def _walk(self, top: Path, suffixes: tuple[str, ...]) -> None:
        """Hidden files, environments and the state folder are passed over."""
        for folder, inner, names in os.walk(top):
            if "pyvenv.cfg" in names or "conda-meta" in inner or Path(folder).resolve() == self._home:
                inner.clear()
                continue
            inner[:] = [name for name in inner if not name.startswith(".") and name != "__pycache__"]
            self._queue += [Path(folder, name) for name in names if name.endswith(suffixes) and name[0] != "."]

    def _gather(self) -> None:
        while self._queue:
            self._take(Path(os.path.normpath(self._queue.pop())))

    def _take(self, file: Path) -> None:
        if (name := self.name(file)) in self.files or not file.is_file():
            return
        self._bytes += file.stat().st_size
        if self._bytes > _MOST_BYTES or len(self.files) >= _MOST_FILES:
            raise BadInput(
                f"the source to send to the nodes, {name} among it, is over the limit of {_MOST_BYTES >> 20} MiB or "
                f"{_MOST_FILES} files; install it on them, and keep the watchlist in another folder"
            )
        content = self.files[name] = file.read_bytes()
        if file.parent not in self._listed:
            self._listed.add(file.parent)
            self._queue += [path for path in file.parent.iterdir() if path.suffix in KERNEL_SUFFIXES]
        named = self._scan(content) if file.suffix == ".py" else includes(content)
        paths = (Path(os.path.normpath(file.parent / name)) for name in named if name.endswith(KERNEL_SUFFIXES))
        self._queue += [path for path in paths if path.is_relative_to(self._root) or path.is_relative_to(file.parent)]

    def _scan(self, source: bytes) -> Iterator[str]:
        """Follows a module's imports, and gives the strings in it that may name a file."""
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            return  # the node will say why it can't be imported
        for node in ast.walk(tree):
            match node:
                case ast.Import(names=names):
                    for alias in names:
                        self._import(alias.name)
                case ast.ImportFrom(module=str(module), level=0):
                    self._import(module)
                case ast.Constant(value=str(text)) if len(text) < 200 and text.isprintable():
                    yield text


class Sources(Bundle):
    """The watchlist's modules and probe files. They are read once, so every node of a run has the same."""

    def __init__(self, loaded: Loaded, home: Path) -> None:
        super().__init__(loaded.path.parent, home)
        features = loaded.watchlist.features.values()
        for module in [] if loaded.bundled else [*loaded.watchlist.ops, *(f.run or "" for f in features)]:
            self._import(module.partition(":")[0])
        self._queue += [feature.compile.path(self._root) for feature in features if feature.compile]
        self._gather()


def wheels(specs: Sequence[Spec], folders: Sequence[Path], installed: Mapping[str, str]) -> list[Path]:
    """From these folders: the newest wheel that fits each spec, and each requirement that a node doesn't meet."""
    stock: dict[str, dict[Version, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in (file for folder in folders for file in sorted(folder.glob("*.whl"))):
        try:
            name, version, _, _ = parse_wheel_filename(file.name)
        except InvalidWheelFilename:
            continue
        stock[name][version].append(file)

    found = {spec.file.name: spec.file for spec in specs if spec.file}
    wanted = [Requirement(spec.text) for spec in specs if not spec.file]
    needed = [requirement for file in found.values() for requirement in _requires(file, set())]
    seen: set[str] = set()
    while wanted or needed:
        named, requirement = bool(wanted), (wanted or needed).pop()
        package = normalise(requirement.name)
        met = package in installed and requirement.specifier.contains(installed[package], prereleases=True)
        if str(requirement) in seen or (met and not named):
            continue
        seen.add(str(requirement))
        fitting = list(requirement.specifier.filter(stock[package]))
        for file in stock[package][max(fitting)] if fitting else ():
            found.setdefault(file.name, file)
            needed += _requires(file, requirement.extras)
    return list(found.values())


def _requires(wheel: Path, extras: set[str]) -> Iterator[Requirement]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            with archive.open(name) as stream:
                lines = BytesHeaderParser().parsebytes(stream.read(1 << 20)).get_all("Requires-Dist", [])
    except (zipfile.BadZipFile, StopIteration):
        return  # the installer will say what is wrong with it
    yield from (each for each in requirements.parsed(map(str, lines)) if requirements.applies(each, extras))
