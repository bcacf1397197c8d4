"""Feature flags for GPU kernels, set by probing and timing the stack they run on."""

from kernelgate.flags.lookup import FlagsWarning, digest, enabled, override, reload
from kernelgate.flags.ops import op

__version__ = "0.1.0"
__all__ = ["FlagsWarning", "digest", "enabled", "op", "override", "reload"]
