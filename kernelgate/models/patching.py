"""Methods replaced on one instance of a module. A pickle, a copy or a replica of it has none of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

Method = Callable[..., Any]
Serve = Callable[[Method, Any, tuple[Any, ...], dict[str, Any]], Any]  # given the own method, the module and the call

_LIST = "_kernelgate_patches"
_OVERHEAD = (_LIST, "__getstate__", "_replicate_for_data_parallel")


class Patch:
    """Sets an attribute of one module until `undo`."""

    def __init__(self, module: nn.Module, name: str, value: object) -> None:
        attributes = vars(module)
        self.module, self.name, self.value = module, name, value
        self.before = {name: attributes[name]} if name in attributes else {}
        self.active = True
        if _LIST not in attributes:
            attributes[_LIST] = []
            attributes["__getstate__"] = MethodType(_state, module)
            attributes["_replicate_for_data_parallel"] = MethodType(_replica, module)
        self.under: Patch | None = next((one for one in attributes[_LIST] if one.value is attributes.get(name)), None)
        attributes[_LIST].append(self)
        attributes[name] = value

    def undo(self) -> None:
        """A method that someone else has wrapped since stays where it is, and passes every call on."""
        self.active = False
        attributes = vars(self.module)
        self.remove_from(attributes)
        attributes[_LIST].remove(self)
        if not attributes[_LIST]:
            for name in _OVERHEAD:
                del attributes[name]

    def remove_from(self, attributes: dict[str, Any]) -> None:
        if attributes.get(self.name) is self.value:
            del attributes[self.name]
            lowest = self
            while lowest.under is not None and not lowest.under.active:  # undone while this one covered it
                lowest = lowest.under
            attributes.update(lowest.before)


def wrap(module: nn.Module, name: str, serve: Serve) -> Patch:
    """Sends a method's eager calls to `serve`. torch.compile traces the module's own, which it can fuse."""
    original, theirs = getattr(type(module), name, None), vars(module).get(name)

    def own(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if theirs is not None:
            return theirs(*args, **kwargs)
        return getattr(type(self), name)(self, *args, **kwargs)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not patch.active or getattr(type(self), name, None) is not original:
            return own(self, *args, **kwargs)
        return serve(own, self, args, kwargs)

    for function in (own, method):
        function.__code__ = _code_for(function.__code__, f"{type(module).__qualname__}.{name}")
    # generate and the Trainer read a forward's signature.
    functools.update_wrapper(method, getattr(getattr(module, name), "__func__", original or method), updated=())
    patch = Patch(module, name, MethodType(method, module))
    return patch


@functools.cache
def _code_for(code: CodeType, method: str) -> CodeType:
    """torch.compile limits the compilations of a code object, so unrelated methods mustn't share one."""
    return code.replace(co_qualname=f"{code.co_name} of {method}")


@contextlib.contextmanager
def kept(patches: list[Patch]) -> Iterator[None]:
    yield
    for patch in reversed(patches):
        patch.undo()


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether the instance has a method of its own, which isn't just its class's, bound to it."""
    method = vars(module).get(name)
    return method is not None and method != MethodType(getattr(type(module), name), module)


def is_replaced_by_others(module: nn.Module, name: str) -> bool:
    """Whether the instance has a method that is no patch, over or under those that are."""
    patches = [one for one in vars(module).get(_LIST, ()) if one.name == name]
    methods = [vars(module).get(name), *(one.before.get(name) for one in patches)]
    return any(method is not None and all(method is not one.value for one in patches) for method in methods)


def is_hooked(module: nn.Module) -> bool:
    """Whether leaving out a call of it, or changing what it returns, would be noticed."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def _without_patches(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    for patch in reversed(vars(module)[_LIST]):
        patch.remove_from(attributes)
    for name in _OVERHEAD:
        attributes.pop(name, None)
    return attributes


def _state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    return _without_patches(module, dict(state)) if isinstance(state, dict) else state


def _replica(module: nn.Module) -> Any:
    replica = type(module)._replicate_for_data_parallel(module)
    _without_patches(module, vars(replica))
    return replica
