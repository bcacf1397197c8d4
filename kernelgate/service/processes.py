"""The service's own child processes: their command lines, and how they are stopped."""

import signal
import sys
from pathlib import Path

WORKER = Path(__file__).parents[1] / "worker"


def main_of(module: str, *arguments: str) -> list[str]:
    """Runs a module's `main`. With our own search path, it is the same kernelgate whatever the working folder holds."""
    count = 1 + len(arguments)
    program = f"import sys; sys.path[:] = sys.argv[{count}:]; from {module} import main; main()"
    return [sys.executable, "-c", program, *arguments, *(str(Path(folder).absolute()) for folder in sys.path)]


def kept(*command: str) -> list[str]:
    """Runs a program that can't outlive this process. The caller must read its standard output through a pipe."""
    return [sys.executable, "-S", "-P", str(WORKER / "keeper.py"), *command]


def interrupt_on_sigterm() -> None:
    """Only the first raises KeyboardInterrupt, since a second would cut the cleaning up short."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
