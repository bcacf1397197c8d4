"""A call without its data, as one line of text:

    recorded x=bfloat16[3000x1000]:strides1x3000:offset1:grad dims=(0,1) mode="fast" to=float16

That line is also the label of the case that is made from it, so any task that names the case can rebuild it, on any
machine. It comes from outside, so it is read by the small parser here, which can only ever give plain values.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kernelgate.flags.buckets import ALIGNMENT, is_lazy

PREFIX = "recorded"
LONGEST, LONGEST_STRING = 1000, 64

_DEEPEST = 8
_SIZES = r"\d{1,15}(?:x\d{1,15})*"
_TENSOR = re.compile(
    rf"([a-z]\w*)\[({_SIZES})?\](?::strides({_SIZES}))?(?::offset(\d\d?))?(:grad)?(:cpu)?", flags=re.ASCII
)
_STRING = r'"(?:[^"\\]|\\.)*"'
_SCALAR = re.compile(rf"{_STRING}|-?\d[\d.e+-]*|(?:true|false|null|NaN|-?Infinity)\b", flags=re.ASCII)
_WORD = re.compile(r"\w+", flags=re.ASCII)


class Unrecordable(Exception):
    """The call can't be made again from its description. The message says why."""


class Dtype(NamedTuple):
    name: str


class Tensor(NamedTuple):
    dtype: Dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # unless it is contiguous
    offset: int  # elements past an aligned address
    grad: bool
    on_cpu: bool  # in a call that is on a GPU

    @property
    def span(self) -> int:
        """The elements of memory that it lies in."""
        if self.strides is None or 0 in self.shape:
            return self.offset + math.prod(self.shape)
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


def is_recorded(case: str) -> bool:
    return case.partition(" ")[0] == PREFIX


def label(case: Mapping[str, Any] | str) -> str:
    """The name of any case: one of an op's own, or a recorded call."""

    def text(value: object) -> str:
        return str(getattr(value, "__name__", value)).removeprefix("torch.")  # a function's repr holds its address

    if isinstance(case, str):
        return case
    return " ".join(f"{name}={text(value)}" for name, value in case.items()) or "default"


def write(torch: Any, arguments: Mapping[str, Any], device: Any) -> str:
    def text(name: str, value: Any, depth: int = 0) -> str:
        kind = type(value)
        if not _WORD.fullmatch(name) or depth > _DEEPEST:
            raise Unrecordable("an argument has an odd name, or is nested too deeply")
        if isinstance(value, torch.Tensor):
            return _write_tensor(torch, name, value, device)
        if kind in (tuple, list, torch.Size):
            items = ",".join(text(name, item, depth + 1) for item in value)
            return f"[{items}]" if kind is list else f"({items})"
        if kind is dict and all(type(key) is str for key in value):
            return "{" + ",".join(f"{text(name, k)}={text(name, v, depth + 1)}" for k, v in value.items()) + "}"
        if kind is torch.dtype:
            return str(value).removeprefix("torch.")
        if kind is str and len(value) > LONGEST_STRING:
            raise Unrecordable(f"{name} is a long string, which may be data")
        if value is None or kind in (bool, int, float, str):
            return json.dumps(value)
        raise Unrecordable(f"{name} is a {kind.__name__}, which can't be made again")

    line = " ".join([PREFIX, *(f"{name}={text(name, value)}" for name, value in arguments.items())])
    if len(line) > LONGEST:
        raise Unrecordable("it has too many arguments")
    return line


def _write_tensor(torch: Any, name: str, tensor: Any, device: Any) -> str:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        raise Unrecordable(f"{name} isn't a plain, dense tensor")
    if is_lazy(tensor):
        raise Unrecordable(f"{name} is a conjugated or negated view")
    if tensor.device != device and tensor.device.type != "cpu":
        raise Unrecordable("its tensors are on several devices")
    try:
        offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    except RuntimeError:
        raise Unrecordable("it is made inside vmap or another transform") from None
    parts = [
        f"{str(tensor.dtype).removeprefix('torch.')}[{'x'.join(map(str, tensor.shape))}]",
        not tensor.is_contiguous() and f"strides{'x'.join(map(str, tensor.stride()))}",
        offset and f"offset{offset}",
        tensor.requires_grad and torch.is_grad_enabled() and "grad",
        tensor.device != device and "cpu",
    ]
    return ":".join(part for part in parts if part)


def read(line: str) -> dict[str, Any]:
    """The arguments by name, with a Tensor or a Dtype in the place of each of torch's. Raises ValueError."""
    if len(line) > LONGEST or not line.isprintable() or not is_recorded(line):
        raise ValueError("it isn't a recorded call")
    reader, arguments = _Reader(line, len(PREFIX)), {}
    while reader.at < len(line):
        reader.expect(" ")
        name = reader.match(_WORD)[0]
        reader.expect("=")
        arguments[name] = reader.value(0)
    return arguments


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def elements(line: str) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors(read(line)))


def resized(line: str, sizes: Mapping[int, int]) -> str:
    """With each of these sizes replaced, in every tensor's shape. The strides stay."""

    def replaced(found: re.Match[str]) -> str:
        return "x".join(str(sizes.get(int(size), size)) for size in found[1].split("x")) if found[1] else found[0]

    return re.sub(rf"{_STRING}|(?<=\w\[)({_SIZES})", replaced, line)


class _Reader:
    def __init__(self, line: str, at: int) -> None:
        self.line, self.at = line, at

    def value(self, depth: int) -> Any:
        if depth > _DEEPEST:
            raise ValueError("the call is nested too deeply")
        if self._take("("):
            return tuple(self.value(depth + 1) for _ in self._until(")"))
        if self._take("["):
            return [self.value(depth + 1) for _ in self._until("]")]
        if self._take("{"):
            return {self._key(): self.value(depth + 1) for _ in self._until("}")}
        if _SCALAR.match(self.line, self.at):
            return json.loads(self.match(_SCALAR)[0])
        if not _TENSOR.match(self.line, self.at):
            return Dtype(self.match(_WORD)[0])
        dtype, shape, strides, offset, grad, on_cpu = self.match(_TENSOR).groups("")
        sizes, steps = (tuple(map(int, text.split("x"))) if text else () for text in (shape, strides))
        if steps and len(steps) != len(sizes):
            raise ValueError("a tensor's strides don't fit its shape")
        return Tensor(Dtype(dtype), sizes, steps or None, int(offset or 0), bool(grad), bool(on_cpu))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if (found := pattern.match(self.line, self.at)) is None:
            raise ValueError(f"the call can't be read at column {self.at + 1}")
        self.at = found.end()
        return found

    def expect(self, mark: str) -> None:
        self.match(re.compile(re.escape(mark)))

    def _take(self, mark: str) -> bool:
        found = self.line.startswith(mark, self.at)
        self.at += found
        return found

    def _until(self, end: str) -> Iterator[None]:
        while not self._take(end):
            yield
            if not self.line.startswith(end, self.at):
                self.expect(",")

    def _key(self) -> Any:
        key = json.loads(self.match(_SCALAR)[0])
        self.expect("=")
        return key
