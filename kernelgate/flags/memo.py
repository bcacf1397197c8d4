"""The key under which an op remembers a call's choice: all that a bucket or an `accepts` may depend on.

It is made on every eager call. So, as dataclasses does for __init__, the function is written out for the op's own
parameters: a loop over *args and **kwargs is a fifth slower.
"""

from collections.abc import Callable, Iterable
from typing import Any

from kernelgate.flags import captured, objects, tracing

Key = tuple[Any, ...]

MOST_KEYS = 4096  # a program with ever-changing shapes starts over
_MOST_ITEMS = 256  # a longer list, of lengths say, is seldom the same twice, and thousands of them would fill memory

# Arguments that don't fit the op or have hidden state, or a tensor with no storage of its own.
NO_KEY = (TypeError, RuntimeError)

# The helpers' names start with two underscores, so that no parameter hides them. A float or a bool goes with its type,
# or 1, 1.0 and True would be one key. Asking each tensor whether it is lazy would add a quarter to the time, and few
# can be: a conjugated view is complex, and a negated one is an imaginary part, which is never aligned.
_ARGUMENT = (
    "({0}.shape, {0}.is_contiguous() or {0}.stride(), {0}.device, {0}.requires_grad and __grad_enabled(), {1},"
    " (__skew := {0}.data_ptr() & 15) and (__skew, {0}.is_neg())) if (__kind := __type({0})) in __tensors"
    " else {0} if __kind in __bare else (__kind, {0}) if __kind in __scalars else __container({0})"
)
_REAL_DTYPE, _ANY_DTYPE = "{0}.dtype", "(__dtype, {0}.is_conj()) if (__dtype := {0}.dtype).is_complex else __dtype"
# A call in a trace has no key. The first three are quick, and every tracer of real tensors sets one of them.
_UNTRACED = (
    "__no_key() if ((__modes := __dispatch_modes()) or __jit_tracing() or __function_modes()) and __is_tracing() else "
)


def key_maker(torch: Any, function: Callable[..., Any], *, for_complex: bool) -> Callable[..., Key]:
    """A function with the same parameters, which gives a call's key or raises one of NO_KEY.

    Unless it is `for_complex` it is quicker, and its key for a call with a complex tensor must not be remembered.
    """
    import inspect

    def container(value: Any) -> Key:
        kind = type(value)
        if kind in (tuple, list, dict) and len(value) > _MOST_ITEMS:
            raise TypeError
        if kind is tuple or kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            return kind, *map(argument, value)
        if kind is dict:
            return kind, *value, *map(argument, value.values())
        return contents(value)

    def contents(value: Any) -> Key:
        key: list[Any] = []
        found = [value]
        for item in found:
            if type(item) in tensors or type(item) in scalars:
                key.append(argument(item))
                continue
            title, parts = objects.parts(torch, item, captured.class_title)
            if parts is None or len(found) + len(parts) > objects.MOST_VALUES:
                raise TypeError
            key.append((type(item), title, *parts))
            found += parts.values()
        return tuple(key)

    def autocast_dtypes() -> Key:
        enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        return enabled("cuda") and dtype("cuda"), enabled("cpu") and dtype("cpu")

    def no_key() -> Key:
        raise TypeError

    tensors = {torch.Tensor, torch.nn.Parameter}
    scalars = {bool, int, float, str, type(None), type(...), torch.dtype}
    names = {
        "__type": type,
        "__tensors": tensors,
        "__scalars": scalars,
        "__bare": scalars - {bool, float},
        "__no_key": no_key,
        "__jit_tracing": torch._C._is_tracing,
        "__dispatch_modes": torch._C._len_torch_dispatch_stack,
        "__function_modes": torch._C._is_torch_function_mode_enabled,
        "__is_tracing": tracing.is_tracing,
        "__container": container,
        "__grad_enabled": torch.is_grad_enabled,
        "__autocasting": torch._C._is_any_autocast_enabled,
        "__autocast_dtypes": autocast_dtypes,
        "__forward_ad": torch.autograd.forward_ad,
    }
    argument = eval(f"lambda value: {_argument('value', _ANY_DTYPE)}", names)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    ]
    dtype = _ANY_DTYPE if for_complex else _REAL_DTYPE
    modes = ["__modes", "__autocasting() and __autocast_dtypes()", "__forward_ad._current_level"]
    parts = [*modes, *(_argument(p.name, dtype) for p in parameters)]
    signature = str(inspect.Signature(parameters))[1:-1]
    make: Callable[..., Key] = eval(f"lambda {signature}: {_UNTRACED}({', '.join(parts)})", names)
    return make


def has_complex(torch: Any, arguments: Iterable[Any]) -> bool:
    return any(isinstance(argument, torch.Tensor) and argument.is_complex() for argument in arguments)


def _argument(name: str, dtype: str) -> str:
    return _ARGUMENT.format(name, dtype.format(name))
