"""The table of all tasks."""

from collections.abc import Callable

from kernelgate.worker import catalogue, measuring, modules, probing, survey
from kernelgate.worker.context import Context, Json

TASKS: dict[str, Callable[[Context, Json], Json]] = {
    "environment": survey.environment,
    "stacks": survey.stacks,
    "libraries": survey.libraries,
    "module": modules.load,
    "catalogue": catalogue.catalogue,
    "compilable": catalogue.compilable,
    "probe": probing.probe,
    "compile": probing.compile_only,
    "check": measuring.check,
    "time": measuring.time,
    "benchmark": measuring.benchmark,
    "sample": measuring.sample,
}
