"""Ops: a baseline, its variants, and the dispatch of each call."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from kernelgate.flags import (
    autocast,
    buckets,
    captured,
    choice,
    compiled,
    environment,
    graphs,
    lookup,
    memo,
    objects,
    second_order,
    tracing,
)
from kernelgate.flags.overrides import BASELINE, WORDS
from kernelgate.flags.spec import Case, Spec, Variant, as_names

if TYPE_CHECKING:
    from kernelgate.flags.checkpointing import Handover

__all__ = ["Case", "Op", "Spec", "Variant"]

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_NOT_REMEMBERED = (KeyError, *memo.NO_KEY)
_SERVING = "serving"  # its answers are kept apart, since a prepared baseline can't be told from a variant
_serials = itertools.count()


class Op(Generic[P, R]):
    """A function that runs the variant which won on this stack, or else its baseline. Made by `kernelgate.op`."""

    def __init__(self, baseline: Callable[P, R], spec: Spec, title: str | None = None) -> None:
        import inspect

        functools.update_wrapper(self, baseline, updated=())
        package = objects.module_name(baseline.__module__).partition(".")[0]
        self.name = f"{package}.{title or baseline.__name__}"
        self.id = f"{self.name}#{next(_serials)}"  # a factory's ops share a name
        self.baseline, self.spec = baseline, spec
        self.variants: dict[str, Variant] = {}
        self.memo: dict[memo.Key, Callable[..., R]] = {}
        # By variant, or for the baseline: takes a call's arguments, and gives a quicker function for all calls with its
        # key, or None. That function must keep no tensor, and run the code that a check of the variant runs.
        self.preparers: dict[str, Callable[..., Callable[..., R] | None]] = {}
        self.stopped: dict[str, Handover] = {}  # the variants that KERNELGATE_VERIFY has found wrong in this process
        self._key: Callable[..., memo.Key] = _no_key_yet
        self._keys: dict[bool, Callable[..., memo.Key]] = {}  # by whether they are for complex tensors
        self._is_compiling = tracing.dynamo_test()
        self.captured = captured.Captured()
        self._signature = inspect.signature(baseline)
        parameters = self._signature.parameters.values()
        self.positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        self._named = tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        for name in spec.mutates:
            if name not in self._named and name not in range(len(self.positional)):
                raise ValueError(
                    f"{self.name}: mutates names {name!r}, but the parameters are {', '.join(self._named)}"
                )
        if strangers := [name for name in spec.unbucketed if name not in self._named]:
            raise ValueError(f"{self.name}: unbucketed names {strangers[0]!r}, which is no parameter")
        written = [self.positional[key] if isinstance(key, int) else key for key in spec.mutates]
        written += [p.name for p in parameters if p.name == "out" and (p.default is None or p.kind == p.KEYWORD_ONLY)]
        self.written = tuple(dict.fromkeys(written))
        self.replaced: Callable[..., Any] | None = None  # the baseline of the op that had this name before
        lookup.ops[self.id] = self

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # An attribute that holds a function is read fastest apart from its call, and an empty ** costs a dict.
        is_compiling = self._is_compiling
        if is_compiling():
            return compiled.call(self, args, kwargs)  # type: ignore[no-any-return]
        key = self._key
        try:
            function = self.memo[key(*args, **kwargs) if kwargs else key(*args)]
        except _NOT_REMEMBERED:
            function = None
        if function is None:
            function = self._remember(args, kwargs)
        return function(*args, **kwargs) if kwargs else function(*args)

    def variant(
        self,
        name: str,
        *,
        requires: Sequence[str] = (),
        accepts: Callable[..., bool] | None = None,
        packages: Sequence[str] = (),
        asked: Callable[..., bool] | None = None,
        from_package: str | None = None,
    ) -> Callable[[F], F]:
        """Register another way to compute the op, with the baseline's signature.

        `requires` names the features that it needs. `accepts` takes the op's arguments and says whether the variant
        can handle them; its answer is remembered, so it may depend on a tensor's metadata but not on its values.
        `packages` names other distributions that it uses: a new version of one brings a new trial.
        `asked` takes the op's arguments and says whether the caller wants this variant, won or not: see `allowed`.
        `from_package` names an optional distribution. Without it there is no such variant, and a new version of it
        brings a new trial of this variant alone.
        """
        if not isinstance(name, str):
            raise TypeError(f'{self.name}: a variant needs a name, as in @{self.baseline.__name__}.variant("fused")')
        if not name or name.lower() in WORDS or not all(letter.isalnum() or letter in "_-." for letter in name):
            raise ValueError(f"{self.name}: a variant's name is letters, digits and '_-.', and can't be {name!r}")

        def register(function: F) -> F:
            from kernelgate.flags import provenance, signatures
            from kernelgate.flags.packages import Installed

            if name in self.variants:
                raise ValueError(f"{self.name} already has a variant named {name!r}")
            plain = function.__func__ if isinstance(function, staticmethod | classmethod) else function
            call = signatures.conformed(plain, self.baseline)
            self.captured.add_variant(name, plain, self.baseline)
            version = from_package and Installed().version(from_package)
            provenance.registered(self.name, plain)  # installed or not, so that the op's version is the same
            if version or not from_package:
                release = f"{from_package}=={version}" if version else ""
                self.variants[name] = Variant(
                    plain, as_names(requires), accepts, as_names(packages), call, asked, release
                )
            lookup.forget()
            return function

        return register

    def chosen(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """The name of the variant that this call would run, or "baseline"."""
        if self._is_compiling():
            return compiled.choose(self, args, kwargs)[0]
        name = choice.choose(self, args, kwargs, in_graph=graphs.is_capturing())[0]
        return BASELINE if name in self.stopped else name

    def serving(self, /, *args: P.args, **kwargs: P.kwargs) -> Callable[P, R] | None:
        """What would run this uncompiled call, or None for the baseline. A recording counts the call then."""
        try:
            function = self.memo[_SERVING, self._key(*args, **kwargs)]
        except _NOT_REMEMBERED:
            function = self._remember(args, kwargs, serving=True)
        while stands_for := getattr(function, "stands_for", None):
            function = stands_for()
        return None if function is self.baseline else function

    def allowed(self, names: Sequence[str], device: object) -> list[str]:
        """Those of these variants that may run at `device` without having won, the best supported first.

        That leaves out any that failed its check there, or needs a feature that is off, and all of them while
        the op has a pin to its baseline. An override has the last word.
        """
        return lookup.allowed(self.id, " ".join(names), device).split()

    def function(self, name: str) -> Callable[..., R]:
        return self.baseline if name == BASELINE else self.variants[name].call

    def prepared(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., R]:
        """`function(name)`, for calls like this one alone: what their shapes and strides settle is worked out now."""
        prepare, torch = self.preparers.get(name), tracing.loaded_torch()
        if prepare is None or torch._C._len_torch_dispatch_stack():  # a dispatch mode must see each operation
            return self.function(name)
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:  # the function itself says what is wrong, under its own name
            return self.function(name)
        return prepare(*args, **kwargs) or self.function(name)

    def bucket(self, /, *args: Any, **kwargs: Any) -> str:
        """The name of this call's bucket, as it stands in the op's flag."""
        return choice.bucket(self, args, kwargs)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given. Bound by hand, since torch.compile traces this."""
        given = {}
        for position, value in enumerate(args):
            given[self.positional[position] if position < len(self.positional) else str(position)] = value
        return {**given, **kwargs}

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[buckets.Facts, Any]:
        """The facts that make up the call's bucket, and its device."""
        call = self.read(args, kwargs)
        return call.facts(self.captured.digest()), call.device()

    def unidentified(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why no flag can vouch for this call, which therefore gets the baseline. None if one can."""
        return self.captured.problem() or self.read(args, kwargs).problem

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> buckets.Reader:
        """An eager call's arguments, and its class if the op has its own `bucket`."""
        call = buckets.Reader(tracing.loaded_torch(), self.spec)
        self.read_arguments(call, args, kwargs)
        if self.spec.bucket is not None:
            call.add_class(self.spec.bucket(*args, **kwargs))
        return call

    def read_arguments(self, call: buckets.Reader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = self.named(args, kwargs)
        for name in self._named:  # f(x), f(x=x) and f(x, dim=-1) share a bucket
            if name in given:
                call.add(name, given[name])
            elif name in self._defaults:
                call.add_default(name, self._defaults[name])
        for name in sorted([name for name in given if name not in self._named]):
            call.add(name, given[name])

    def __reduce__(self) -> str:
        return self.baseline.__qualname__

    def __repr__(self) -> str:
        return f"<kernelgate op {self.name}>"

    def _remember(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, serving: bool = False) -> Callable[..., R]:
        remembered = self.memo  # taken first: if the flags change meanwhile, the choice goes to a discarded memo
        name, plan = eager = choice.choose(self, args, kwargs)
        if (torch := tracing.loaded_torch()) is None or tracing.is_tracing():
            return self.baseline if name in self.stopped else self.function(name)
        function = self._ready(torch, name, plan, args, kwargs, serving=serving)
        if (in_graph := choice.for_graph(self, args, kwargs)) and in_graph != eager:
            prepare = functools.partial(self._ready, torch, *in_graph, serving=serving)
            if in_graph[0] != BASELINE and _verified_every():
                from kernelgate.flags import verifying

                verifying.rehearse(torch, self, in_graph[0], prepare, args, kwargs)
            function = graphs.either(torch, function, prepare, self.baseline if in_graph[0] == BASELINE else None)
        if len(remembered) >= memo.MOST_KEYS:
            remembered.clear()
        for_complex = True in self._keys or memo.has_complex(torch, (*args, *kwargs.values()))
        if for_complex not in self._keys:
            self._keys[for_complex] = memo.key_maker(torch, self.baseline, for_complex=for_complex)
            self._is_compiling = tracing.dynamo_test()
        self._key = key = self._keys[for_complex]
        with contextlib.suppress(*memo.NO_KEY):  # such a call is chosen for afresh each time
            remembered[(_SERVING, key(*args, **kwargs)) if serving else key(*args, **kwargs)] = function
        return function

    def _ready(
        self, torch: Any, name: str, plan: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, serving: bool
    ) -> Callable[..., R]:
        """What runs this choice for all calls with this one's key."""
        function = self.function(name)
        if not (autocast.has_casts(plan) or (serving and name == BASELINE)):
            with autocast.off(torch, plan) if plan else contextlib.nullcontext():
                function = self.prepared(name, args, kwargs)
        if name != BASELINE and lookup.is_first_order(self, name):
            function = second_order.refusing(torch, function, self.name, name, args, kwargs)
        if plan:
            function = autocast.following(torch, self, plan, function)
        if name == BASELINE and self.variants and is_recording():
            from kernelgate.flags import recording

            function = recording.counted(torch, self, args, kwargs)
        if name != BASELINE and ((every := _verified_every()) or name in self.stopped):
            from kernelgate.flags import verifying

            function = verifying.watched(torch, self, name, function, every)
        return function


def is_recording() -> bool:
    if (word := environment.value("RECORD").lower() or "off") not in WORDS:
        lookup.warn(f"KERNELGATE_RECORD is 1 or 0, not {word!r}, so nothing is recorded", topic="record")
    return WORDS.get(word, False)


def _verified_every() -> int:
    """KERNELGATE_VERIFY, or 0 if nothing is to be compared."""
    word = environment.value("VERIFY").lower() or "off"
    if word in WORDS:
        return int(WORDS[word])
    if word.isascii() and word.isdecimal() and len(word) < 19:
        return int(word)
    problem = f"KERNELGATE_VERIFY is a whole number, as 100 for one call in 100, and not {word[:40]!r}"
    lookup.warn(f"{problem}, so nothing is compared", topic="verify")
    return 0


def _no_key_yet(*args: Any, **kwargs: Any) -> memo.Key:
    """Stands in until an op's first call, when torch is at hand."""
    return ()
