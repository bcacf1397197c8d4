"""The key under which an op remembers a call's choice: all that a bucket or an `accepts` may depend on.

It is made on every eager call. So, as dataclasses does for __init__, the function is written out for the op's own
parameters: a loop over *args and **kwargs is a fifth slower.
"""

from collections.abc import Callable
from typing import Any

Key = tuple[Any, ...]

MOST_KEYS = 4096  # a program with ever-changing shapes starts over
_MOST_ITEMS = 256  # a longer list, of lengths say, is seldom the same twice, and thousands of them would fill memory

# Arguments that don't fit the op or have hidden state, or a tensor with no storage of its own.
NO_KEY = (TypeError, RuntimeError)

# The helpers' names start with two underscores, so that no parameter hides them. A scalar goes with its type, or 1, 1.0
# and True would be one key. Asking each tensor whether it is lazy would add a quarter to the time, and few can be: a
# conjugated view is complex, and a negated one is an imaginary part, which is never aligned.
_ARGUMENT = (
    "({0}.shape, {0}.is_contiguous() or {0}.stride(), {0}.device, {0}.requires_grad and __grad_enabled(),"
    " (__dtype, {0}.is_conj()) if (__dtype := {0}.dtype).is_complex else __dtype,"
    " (__skew := {0}.data_ptr() & 15) and (__skew, {0}.is_neg()))"
    " if (__kind := __type({0})) in __tensors else (__kind, {0}) if __kind in __scalars else __container({0})"
)


def key_maker(torch: Any, function: Callable[..., Any]) -> Callable[..., Key]:
    """A function with the same parameters, which gives a call's key or raises one of NO_KEY."""
    import inspect

    def container(value: Any) -> Key:
        kind = type(value)
        if kind in (tuple, list, dict) and len(value) > _MOST_ITEMS:
            raise TypeError
        if kind is tuple or kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            return kind, *map(argument, value)
        if kind is dict:
            return kind, *value, *map(argument, value.values())
        raise TypeError

    names = {
        "__type": type,
        "__tensors": {torch.Tensor, torch.nn.Parameter},
        "__scalars": {bool, int, float, str, type(None), type(...), torch.dtype},
        "__container": container,
        "__grad_enabled": torch.is_grad_enabled,
        "__autocasting": torch._C._is_any_autocast_enabled,
        "__forward_ad": torch.autograd.forward_ad,
    }
    argument = eval(f"lambda value: {_ARGUMENT.format('value')}", names)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    ]
    parts = ["__autocasting()", "__forward_ad._current_level", *(_ARGUMENT.format(p.name) for p in parameters)]
    make: Callable[..., Key] = eval(f"lambda {str(inspect.Signature(parameters))[1:-1]}: ({', '.join(parts)})", names)
    return make
