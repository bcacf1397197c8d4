"""A compiled kernel on one GPU."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver

from kernelgate.cuda import compiler, headers

_Attribute = driver.CUfunction_attribute
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_STAY = contextlib.nullcontext()
_RAISING = threading.Lock()  # or one thread might lower the limit on shared memory that another has just raised
witnesses: list[set["Kernel"]] = []  # the last gathers each kernel that is launched


class DriverError(RuntimeError):
    def __init__(self, call: str, code: int) -> None:
        _, name = driver.cuGetErrorName(driver.CUresult(code))
        self.name: str = name.decode() if name else f"error {code}"
        super().__init__(f"{call} gave {self.name}")


def call(function: Any, *args: Any) -> Any:
    result = function(*args)
    if result[0] != _SUCCESS:
        raise DriverError(function.__name__, int(result[0]))
    return result[1] if len(result) > 1 else None


def arch(device: int) -> str:
    return compiler.arch_for(*torch.cuda.get_device_capability(device))


def launch_attribute(name: str, member: str, value: int | Mapping[str, object]) -> Any:
    """CU_LAUNCH_ATTRIBUTE_`name`, with that member of its union set to a number or to a struct's fields."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    if isinstance(value, int):
        setattr(attribute.value, member, value)
    else:
        for field, content in value.items():
            setattr(getattr(attribute.value, member), field, content)
    return attribute


class Arguments:
    """A launch's arguments as the driver takes them. Each is a tensor or a ctypes value."""

    __slots__ = ("_pointers", "_values", "address")

    def __init__(self, *args: Any) -> None:
        self._values = [ctypes.c_void_p(arg.data_ptr()) if isinstance(arg, torch.Tensor) else arg for arg in args]
        self._pointers = (ctypes.c_void_p * len(args))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


def refillable(args: Sequence[Any]) -> tuple[Callable[..., None], Arguments]:
    """`Arguments`, and a function that writes new values to those that are given as formats of the struct module."""
    formats = [f"{arg}0Q" for arg in args if isinstance(arg, str)]  # each padded to eight bytes
    layout = struct.Struct("".join(formats))
    buffer, offset, parts = ctypes.create_string_buffer(layout.size), 0, []
    for size in map(struct.calcsize, formats):
        parts.append((ctypes.c_char * size).from_buffer(buffer, offset))
        offset += size
    arguments = Arguments(*(parts.pop(0) if isinstance(arg, str) else arg for arg in args))
    return functools.partial(layout.pack_into, buffer, 0), arguments


class Kernel:
    def __init__(self, cubin: bytes, name: str, device: int) -> None:
        self.name, self._device, self._shared_allowed = name, device, 0
        torch.cuda.init()
        self._context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, device))
        self._context_id = int(self._context)
        with self.current():
            self._function = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode())

    @classmethod
    def from_file(cls, path: Path, name: str, device: int, defines: Mapping[str, object]) -> "Kernel":
        """A source that includes one of CUDA's own headers gets the stack's. The others need only NVRTC."""
        source = compiler.read(path)
        include = headers.folders() if "#include <" in source else []
        try:
            return cls(compiler.cached_cubin(source, arch(device), defines, include), name, device)
        except compiler.CompileError as error:
            headers.blame_missing_wheel(error)
            raise

    def launch(
        self,
        blocks: int,
        threads: int,
        *args: Any,
        cluster: int = 0,
        shared: int = 0,
        early: bool = False,
        cooperative: bool = False,
    ) -> None:
        """Queue the kernel on torch's current stream for its GPU. `args` make an `Arguments`, or are one.

        `shared` is bytes of dynamic shared memory. An `early` kernel may start before the one ahead of it has ended,
        and must run `griddepcontrol.wait` before it touches memory. A `cooperative` kernel's blocks all run at once,
        so they may wait for each other, and there can be only `blocks_at_once` of them.
        """
        if shared > self._shared_allowed:
            self._allow_shared(shared)
        arguments = args[0] if args and type(args[0]) is Arguments else Arguments(*args)
        # torch.cuda.current_stream() gives the same handle, but takes as long as the launch.
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        config = _config(blocks, threads, cluster, stream, shared, early, cooperative)
        # The thread's context may be another GPU's, or none yet.
        with _STAY if int(driver.cuCtxGetCurrent()[1]) == self._context_id else self.current():
            call(driver.cuLaunchKernelEx, config, self._function, arguments.address, 0)
        if witnesses:
            witnesses[-1].add(self)

    def bound(
        self,
        blocks: int,
        threads: int,
        *args: Any,
        cluster: int = 0,
        shared: int = 0,
        early: bool = False,
        cooperative: bool = False,
    ) -> Callable[..., None]:
        """A `launch` to make again and again, from any thread, with all that stays the same worked out beforehand.

        An argument is a ctypes value, or a format of the struct module, such as "P" for an address. Each launch takes
        the values of all the formats, in order.
        """
        if shared > self._shared_allowed:
            self._allow_shared(shared)
        configs: dict[int, Any] = {}
        spare = [refillable(args)]  # a thread takes one for the length of its launch
        device, function, queue = self._device, self._function, driver.cuLaunchKernelEx
        current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice

        def launch(*values: float) -> None:
            try:
                fill, arguments = taken = spare.pop()
            except IndexError:
                fill, arguments = taken = refillable(args)
            fill(*values)
            if (config := configs.get(stream := current_stream(device))) is None:
                config = configs[stream] = _config(blocks, threads, cluster, stream, shared, early, cooperative)
            # A new thread has no context yet. That is rare, and a refusal is quicker to see than to foresee.
            if current_device() != device or queue(config, function, arguments.address, 0)[0] != _SUCCESS:
                with self.current():
                    call(queue, config, function, arguments.address, 0)
            spare.append(taken)
            if witnesses:
                witnesses[-1].add(self)

        return launch

    def launch_with(self, attributes: Sequence[Any], blocks: int, threads: int, *args: Any) -> None:
        """`launch` with any launch attributes. It is slower, since their configuration can't be cached."""
        arguments = Arguments(*args)
        config = _config.__wrapped__(blocks, threads, 0, torch.cuda.current_stream(self._device).cuda_stream)
        config.attrs, config.numAttrs = list(attributes), len(attributes)
        with self.current():
            call(driver.cuLaunchKernelEx, config, self._function, arguments.address, 0)

    def allow_large_clusters(self) -> None:
        """Opt in to cluster sizes that CUDA doesn't promise on every GPU."""
        with self.current():
            attribute = _Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            call(driver.cuFuncSetAttribute, self._function, attribute, 1)

    def blocks_at_once(self, threads: int) -> int:
        """On the whole GPU, with no dynamic shared memory."""
        with self.current():
            each = call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, self._function, threads, 0)
        return int(each * torch.cuda.get_device_properties(self._device).multi_processor_count)

    def clusters_at_once(self, threads: int, cluster: int, shared: int) -> int:
        """A cluster must lie within one group of SMs, so some SMs may be left over."""
        self._allow_shared(shared)
        with self.current():
            config = _config(cluster, threads, cluster, 0, shared)
            return int(call(driver.cuOccupancyMaxActiveClusters, self._function, config))

    def resources(self) -> dict[str, int]:
        attributes = {
            "registers": _Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
            "spill_bytes": _Attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
            "shared_bytes": _Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        }
        with self.current():
            found = {name: call(driver.cuFuncGetAttribute, key, self._function) for name, key in attributes.items()}
        return found | {"shared_bytes": found["shared_bytes"] + self._shared_allowed}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the kernel's context the thread's, for driver calls that act on that."""
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def _allow_shared(self, size: int) -> None:
        properties: Any = torch.cuda.get_device_properties(self._device)
        if size > (limit := properties.shared_memory_per_block_optin):
            raise RuntimeError(f"{self.name} needs {size} B of shared memory, and the GPU has {limit}")
        with _RAISING, self.current():
            if size > self._shared_allowed:
                attribute = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(driver.cuFuncSetAttribute, self._function, attribute, size)
                self._shared_allowed = size


@functools.lru_cache(maxsize=1024)
def _config(
    blocks: int,
    threads: int,
    cluster: int,
    stream: int,
    shared: int = 0,
    early: bool = False,
    cooperative: bool = False,
) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream, config.sharedMemBytes = driver.CUstream(stream), shared
    attributes = []
    if cluster:
        attributes.append(launch_attribute("CLUSTER_DIMENSION", "clusterDim", {"x": cluster, "y": 1, "z": 1}))
    if early:
        attributes.append(
            launch_attribute("PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed", 1)
        )
    if cooperative:
        attributes.append(launch_attribute("COOPERATIVE", "cooperative", 1))
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
