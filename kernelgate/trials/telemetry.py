"""The GPU's clocks, throttling, load and free memory, from NVML."""

import time
from typing import Any

_THROTTLES = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
# A power cap is how a busy GPU normally runs. These cut the clock by half or more, and come and go.
UNSTEADY = frozenset({"hardware slowdown", "hardware thermal", "power brake"})

_BUSY_PERCENT = 10
_BUSY_WAIT = 4.0  # seconds: NVML averages over up to one, and our own last child may just have ended


class Monitor:
    """A reading that NVML doesn't give, as on a MIG slice, is None."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def read(self) -> dict[str, Any]:
        reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        return {
            "sm_mhz": self._ask("nvmlDeviceGetClockInfo", self._nvml.NVML_CLOCK_SM),
            "memory_mhz": self._ask("nvmlDeviceGetClockInfo", self._nvml.NVML_CLOCK_MEM),
            "celsius": self._ask("nvmlDeviceGetTemperature", self._nvml.NVML_TEMPERATURE_GPU),
            "throttled": [name for bit, name in _THROTTLES.items() if reasons & bit],
        }

    def others_load(self) -> int:
        """The percentage of time that other work keeps the GPU busy, or 0. Ask while nothing of ours runs."""
        deadline = time.monotonic() + _BUSY_WAIT
        while (rates := self._ask("nvmlDeviceGetUtilizationRates")) and rates.gpu >= _BUSY_PERCENT:
            if time.monotonic() > deadline:
                return int(rates.gpu)
            time.sleep(0.05)
        return 0

    def free_bytes(self) -> int | None:
        memory = self._ask("nvmlDeviceGetMemoryInfo")
        return None if memory is None else int(memory.free)

    def _ask(self, query: str, *args: Any) -> Any:
        try:
            return getattr(self._nvml, query)(self._handle, *args)
        except (self._nvml.NVMLError, AttributeError):
            return None
