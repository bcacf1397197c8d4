"""Is the candidate what got loaded? A search path or a preloaded library can quietly put another copy in its place."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

from kernelgate.flags.packages import Installed
from kernelgate.worker import loaded

# Other libraries are bundled by several packages at once, so a second copy of one of those proves nothing.
_LIBRARY = re.compile(r"lib(nvrtc|cudart|cublas|cublasLt|cudnn|nccl|triton|torch_cpu|torch_cuda)\.so(\.\d+)?")


class Expectation:
    def __init__(self, packages: dict[str, str]) -> None:
        self._problem = ""
        self._modules: dict[str, Path] = {}
        self._libraries: dict[str, Path] = {}
        installed = Installed()
        for name, version in packages.items():
            if (found := installed.version(name)) != version:
                self._problem = f"{name} {found} comes before {version} on the module search path"
                return
            for file in map(Path, installed.files(name)):
                if len(file.parts) == 2 and file.name == "__init__.py" and file.parts[0].isidentifier():
                    self._modules[file.parts[0]] = (installed.folder(name) / file).resolve()
                elif _LIBRARY.fullmatch(file.name):
                    self._libraries[file.name] = (installed.folder(name) / file).resolve()

    def intruder(self) -> str:
        """Asked after each task, since libraries load when they are first used."""
        if self._problem:
            return self._problem
        for name, file in self._modules.items():
            spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
            if spec and spec.origin and Path(spec.origin).resolve() != file:
                return f"{name} is imported from {Path(spec.origin).parent}"
        for path in sorted(loaded.mapped()) if self._libraries else []:
            if any(path.name.startswith(name) and path != file for name, file in self._libraries.items()):
                return f"{path} is loaded in place of the candidate's copy"
        return ""
