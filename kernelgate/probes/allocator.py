"""The driver's stream-ordered allocator. Each probe makes a pool of its own, so the default one is left as it was."""

import contextlib
import ctypes
import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from kernelgate.probes import support
from kernelgate.probes.registry import Outcome, probe
from kernelgate.status import Status

_SMALL = 2 << 20
_WHOLE = 64 << 20  # a pool grows by whole chunks, and this leaves no spare part of one for the next allocation
_PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
_POLICIES = ("REUSE_ALLOW_OPPORTUNISTIC", "REUSE_FOLLOW_EVENT_DEPENDENCIES", "REUSE_ALLOW_INTERNAL_DEPENDENCIES")


class Refused(Exception):
    """The driver doesn't offer a kind of pool, or one of its attributes."""


class Pool:
    """A pool on the first GPU. Its work goes on torch's current stream."""

    def __init__(self, kind: int = _PINNED, limit: int = 0) -> None:
        self._torch = support.torch_on_gpu()
        self._driver = driver = support.need("cuda.bindings.driver", "cuda-bindings")
        from kernelgate.cuda.kernel import call

        self._call = call
        self._torch.zeros(1, device="cuda")  # gives this thread a context
        properties = driver.CUmemPoolProps()
        properties.location.type, properties.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
        properties.maxSize = limit
        # allocType is the first field, and cuda-bindings takes only the types that it was built with.
        ctypes.c_int.from_address(properties.getPtr()).value = kind
        with _may_refuse():
            self._handle = call(driver.cuMemPoolCreate, properties)

    def set(self, attribute: str, value: Any) -> None:
        self._call(self._driver.cuMemPoolSetAttribute, self._handle, self._attribute(attribute), value)

    def keep_memory(self) -> None:
        self.set("RELEASE_THRESHOLD", self._driver.cuuint64_t(2**64 - 1))

    def used(self) -> int:
        return self.read(int(self._attribute("USED_MEM_CURRENT")))

    def read(self, attribute: int) -> int:
        """A 64-bit attribute, by number, since it may be newer than cuda-bindings."""
        from kernelgate.cuda.kernel import DriverError

        value, handle = ctypes.c_uint64(), ctypes.c_void_p(int(self._handle))
        with _may_refuse():
            if code := ctypes.CDLL("libcuda.so.1").cuMemPoolGetAttribute(handle, attribute, ctypes.byref(value)):
                raise DriverError("cuMemPoolGetAttribute", code)
        return value.value

    @contextlib.contextmanager
    def block(self, size: int) -> Iterator[int]:
        address = int(self._call(self._driver.cuMemAllocFromPoolAsync, size, self._handle, self._stream()))
        try:
            yield address
        finally:
            self._call(self._driver.cuMemFreeAsync, address, self._stream())

    def copy(self, target: int, source: int, size: int) -> None:
        self._call(self._driver.cuMemcpyAsync, target, source, size, self._stream())

    def holds(self, address: int, size: int) -> bool:
        """Whether random bytes come back from a block as they went in. It waits for the stream."""
        data = self._torch.randint(256, (size,), dtype=self._torch.uint8, device="cuda")
        back = self._torch.zeros_like(data)
        self.copy(address, data.data_ptr(), size)
        self.copy(back.data_ptr(), address, size)
        return bool(self._torch.equal(data, back))

    def refuses(self, size: int) -> bool:
        from kernelgate.cuda.kernel import DriverError

        try:
            with self.block(size):
                return False
        except DriverError as error:
            if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            return True

    def close(self) -> None:
        self._torch.cuda.synchronize()
        self._call(self._driver.cuMemPoolDestroy, self._handle)

    def _attribute(self, name: str) -> Any:
        return getattr(self._driver.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")

    def _stream(self) -> Any:
        return self._driver.CUstream(self._torch.cuda.current_stream().cuda_stream)


@contextlib.contextmanager
def _may_refuse() -> Iterator[None]:
    from kernelgate.cuda.kernel import DriverError

    try:
        yield
    except DriverError as error:
        if error.name not in ("CUDA_ERROR_NOT_SUPPORTED", "CUDA_ERROR_INVALID_VALUE"):
            raise
        raise Refused(error) from error


def _unless_refused(function: Callable[[], Outcome]) -> Callable[[], Outcome]:
    @functools.wraps(function)
    def run() -> Outcome:
        try:
            return function()
        except Refused as why:
            return support.unsupported("driver", why)

    return run


@probe("allocator.pools")
@_unless_refused
def pools() -> Outcome:
    with contextlib.closing(Pool()) as pool:
        with pool.block(_SMALL) as address:
            right, held = pool.holds(address, _SMALL), pool.used()
        support.torch_on_gpu().cuda.synchronize()
        right = right and pool.used() < _SMALL <= held
    return support.checked(right, "a block came from a new pool in stream order, held its data, and went back")


@probe("allocator.cross_stream_reuse")
@_unless_refused
def cross_stream_reuse() -> Outcome:
    for policy in _POLICIES[:2]:
        right, reused = _hand_over(policy)
        if not right:
            return Outcome(Status.WRONG, f"with {policy}, a block didn't hold its data")
        if reused and policy == _POLICIES[0]:
            return Outcome(Status.SUPPORTED, "an address freed on one stream served another that never waited for it")
        if reused:
            return Outcome(Status.EMULATED, "a freed address served another stream only once that waited for an event")
    return support.unsupported("driver", "the reuse policies are accepted, but a second stream got new memory")


@probe("allocator.managed_pools")
@_unless_refused
def managed_pools() -> Outcome:
    if (kind := _constant("CU_MEM_ALLOCATION_TYPE_MANAGED")) is None:
        return Outcome(Status.ABSENT, "cuda.h doesn't declare CU_MEM_ALLOCATION_TYPE_MANAGED")
    torch = support.torch_on_gpu()
    given = random.randbytes(_SMALL)
    with contextlib.closing(Pool(kind)) as pool, pool.block(_SMALL) as address:
        on_gpu = torch.zeros(_SMALL, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        ctypes.memmove(address, given, _SMALL)
        pool.copy(on_gpu.data_ptr(), address, _SMALL)
        pool.copy(address, on_gpu.bitwise_not_().data_ptr(), _SMALL)
        torch.cuda.synchronize()
        right = ctypes.string_at(address, _SMALL) == given.translate(bytes(range(255, -1, -1)))
    return support.checked(right, "the host and the GPU each read what the other wrote to a managed pool's block")


@probe("allocator.max_pool_size")
@_unless_refused
def max_pool_size() -> Outcome:
    if (attribute := _constant("CU_MEMPOOL_ATTR_MAX_POOL_SIZE")) is None:
        return Outcome(Status.ABSENT, "cuda.h doesn't declare CU_MEMPOOL_ATTR_MAX_POOL_SIZE")
    with contextlib.closing(Pool(limit=_WHOLE)) as pool:
        limit = pool.read(attribute)  # the driver may round it up
        with pool.block(_WHOLE // 2) as address:
            right = pool.holds(address, _WHOLE // 2)
        right = right and limit >= _WHOLE and pool.refuses(limit + _SMALL)
    what = "a pool's limit is read back, a block within it holds its data, and one beyond it is refused"
    return support.checked(right, what, asked=_WHOLE, limit=limit)


def _hand_over(policy: str) -> tuple[bool, bool]:
    """With this policy alone: whether two streams' blocks held their data, and whether they had one address."""
    torch = support.torch_on_gpu()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with contextlib.closing(Pool()) as pool:
        pool.keep_memory()
        for name in _POLICIES:
            pool.set(name, int(name == policy))
        with torch.cuda.stream(first), pool.block(_WHOLE) as freed:
            right = pool.holds(freed, _WHOLE)
        if policy == _POLICIES[0]:
            time.sleep(0.05)  # a synchronisation would hand the block to every stream, whatever the policy
        else:
            second.wait_stream(first)
        with torch.cuda.stream(second), pool.block(_WHOLE) as address:
            return pool.holds(address, _WHOLE) and right, address == freed


def _constant(name: str) -> int | None:
    folder = support.include_folder()
    from kernelgate.cuda import headers

    return headers.constants(name, folder).get(name)
