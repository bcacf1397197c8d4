"""Finding a model's best configuration in one process, and timing it against the model as the program has it."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Mapping
from statistics import median

from kernelgate import models
from kernelgate.flags import lookup, paths, verify_file
from kernelgate.protocol import LAYERS, Plan, ProgramFound, TrialFound
from kernelgate.trials import blocks
from kernelgate.worker.programs import profiling
from kernelgate.worker.programs.outputs import Reference
from kernelgate.worker.programs.replay import FLAGS, Choices, Replay, of_all_ranks

_OFF = {LAYERS: "off"}
_ONLY_FOR_GENERATE, _NOT_FOR_GENERATE = ("cache", "linear"), ("blocks",)
_SERVING: dict[str, Choices] = {LAYERS: {}, "linear": {"linear": "matmul", **_OFF}}  # what calls each one's variants
_PLAIN_SECONDS, _CLOSE_SECONDS = 4.0, 12.0  # of a race, by how far apart its sides are
_LONG_SECONDS = 0.1  # a step that is too long to notice cold caches
_VERIFIED_TOKENS = 4  # of a `generate`, whose later steps make the same calls
_PATIENCE = 4  # times as long, for a large gain that some block contradicts
_FEWEST_IF_PLAIN, _FEWEST_IF_CLOSE = 3, 8  # blocks; three processes of the first are enough for the sign test


class Search:
    """Each option is tried on top of those that were kept. `save` writes `found` out, so that a crash loses little."""

    def __init__(self, replay: Replay, plan: Plan, found: ProgramFound, save: Callable[[], None]) -> None:
        self._replay, self._plan, self._found, self._save = replay, plan, found, save
        self._earlier = list(plan.get("tried", ()))
        self._reference = Reference(replay)
        self._best: Choices = None
        found["tried"] = []

    def run(self) -> None:
        replay, found, held = self._replay, self._found, self._plan["search"]
        replay.use(None)
        found["before_bytes"] = profiling.peak_bytes(replay)
        offered = {choice: options for choice, options in models.offered(replay.model).items() if self._fits(choice)}
        has_winners = any(served for _, served in self._calls({}, _VERIFIED_TOKENS).values())
        replay.use(None)
        # Another program may be why the flag has these, so they need only do no harm here.
        for choice, option in held.items():
            if option in offered.get(choice, ()):
                self._try(choice, option, must_win=False)
        # A graph is the largest gain, and shortens every later trial.
        if "graphed" in offered.get("cache", ()) and held.get("cache") != "graphed":
            self._try("cache", "graphed")
        layers = self._try(LAYERS, "on", must_win=LAYERS in held) if has_winners else None
        before = self._best
        # Compiled blocks come last, since they bypass what the others replace.
        for choice in sorted(offered, key=lambda choice: (choice not in _ONLY_FOR_GENERATE, choice == "blocks")):
            for option in offered[choice]:
                if option != held.get(choice) and not self._is_needless(choice, option):
                    self._try(choice, option)
        if layers and layers["speedup"] and not layers["kept"] and self._best != before:
            layers = self._try(LAYERS, "on", must_win=LAYERS in held)  # a compiler hides launch costs

        choices = {choice: option for choice, option in held.items() if option not in offered.get(choice, ())}
        choices |= {choice: option for choice, option in (self._best or {}).items() if choice != LAYERS}
        if layers:
            choices = {choice: option for choice, option in choices.items() if choice != LAYERS}
            choices |= {} if layers["kept"] else _OFF
        found["choices"] = choices
        if self._best is not None:
            replay.use(choices)
            found["drift"], found["drift_limit"] = self._reference.drift()
            found["calls"] = self._calls(choices)
            found["blocks"] = prove(replay, choices)
            replay.use(choices)
            replay.seconds()
            found["bytes"] = profiling.peak_bytes(replay)
        replay.use(None)
        found["profile"] = {}
        with contextlib.suppress(RuntimeError):  # the program may be running a profiler of its own
            found["profile"] = profiling.shares(replay)  # last, since a profiler may slow later launches

    def _fits(self, choice: str) -> bool:
        return choice not in (_NOT_FOR_GENERATE if self._replay.generates else _ONLY_FOR_GENERATE)

    def _is_needless(self, choice: str, option: str) -> bool:
        graphed = [one for one in self._found["tried"] if (one["choice"], one["option"]) == (choice, "graphed")]
        if option == "graphed":  # one that lost may win with the layers, whose attention reads only the filled cache
            return (
                self._best is None or LAYERS in self._best or any(one["kept"] or not one["speedup"] for one in graphed)
            )
        # Compiling a whole step takes a minute, in each process, and would drop the variants that a graph holds.
        return option == "static" and any(one["kept"] and (one["speedup"] or 0) > blocks.PLAIN for one in graphed)

    def _try(self, choice: str, option: str, *, must_win: bool = True) -> TrialFound:
        candidate = {**(_OFF if self._best is None else self._best), choice: option}
        if choice == LAYERS:
            del candidate[choice]
        trial = TrialFound(choice=choice, option=option, kept=False, harmful=True, speedup=None, reason="")
        if self._earlier and (self._earlier[0]["choice"], self._earlier[0]["option"]) == (choice, option):
            trial = self._earlier.pop(0)
        elif barred := [one for one in self._plan["barred"] if (one["choice"], one["option"]) == (choice, option)]:
            trial = barred[0]
        else:
            self._found["trying"] = trial | {"reason": "the program crashed or hung with it"}
            self._save()
            self._judge(trial, candidate, must_win=must_win)
        self._found["tried"].append(trial)
        self._found["trying"] = None
        self._save()
        self._best = candidate if trial["kept"] else self._best
        return trial

    def _judge(self, trial: TrialFound, candidate: Mapping[str, str], *, must_win: bool) -> None:
        margin = self._plan["margin"]
        try:
            if trial["choice"] in _SERVING and (wrong := self._wrong_variant(trial["choice"])):
                trial["reason"] = wrong
                return
            self._replay.use(candidate)
            if (drift := self._reference.drift()).error > drift.limit:
                trial["reason"] = f"it changes the outputs by {drift.error:.2g}, and the limit is {drift.limit:.2g}"
                return
            ratios = sorted(blocks.ratios(_race(self._replay, self._best, candidate, 1, 1)))
        except Exception as error:
            trial["reason"] = f"it fails: {described(error)}"
            return
        trial["speedup"] = speedup = median(ratios)
        low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        wins, trial["harmful"] = speedup >= margin and low > 1, speedup <= 1 / margin and high < 1
        trial["kept"] = wins or not (must_win or trial["harmful"])
        trial["reason"] = "faster" if wins else "slower" if trial["harmful"] else "no clear gain"

    def _wrong_variant(self, choice: str) -> str:
        """Each call that a variant serves in one step is compared with the baseline, on its real tensors."""
        self._replay.use(_SERVING[choice])
        earlier = list(verify_file.mismatches(paths.home()))
        os.environ["KERNELGATE_VERIFY"] = "1"
        lookup.forget()
        try:
            self._replay.seconds(_VERIFIED_TOKENS)
        finally:
            del os.environ["KERNELGATE_VERIFY"]
            lookup.forget()
        new = [one for one in verify_file.mismatches(paths.home()) if one not in earlier]
        found = [one for each in of_all_ranks(new) for one in each]
        return next((f"{one.op}:{one.variant} is wrong on the program's tensors: {one.reason}" for one in found), "")

    def _calls(self, choices: Mapping[str, str], most_tokens: int | None = None) -> dict[str, tuple[int, int]]:
        """In one step."""
        self._replay.use(None)
        self._replay.use(choices)
        applied = self._replay.applied
        assert applied
        try:
            self._replay.seconds(most_tokens)
        except Exception:
            if not any(served for _, served in applied.calls().values()):  # else the layers' trial says why
                raise
        return of_all_ranks(applied.calls())[0]


def time_flags(replay: Replay, found: ProgramFound) -> None:
    """The configuration that a program gets from the flags file, in a process that has had no other."""
    if not replay.generates:  # which has been made once already, to find its length
        replay.seconds()
    began = time.perf_counter()
    replay.use(FLAGS)
    assert replay.applied
    found["choices"] = replay.applied.choices
    replay.seconds()
    first = time.perf_counter() - began
    found["startup_seconds"] = max(0.0, first - replay.seconds())
    found["blocks"] = prove(replay, FLAGS)


def prove(replay: Replay, choices: Choices) -> list[blocks.Block]:
    return _race(replay, None, choices, _FEWEST_IF_PLAIN, _FEWEST_IF_CLOSE)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _race(replay: Replay, a: Choices, b: Choices, if_plain: int, if_close: int) -> list[blocks.Block]:
    """Blocks until its time is up, and at least so many.

    After a change of sides one step goes untimed, unless it is a long one of the model's own, which sets nothing up.
    """

    def time_one(side: str) -> float:
        choices = a if side == "A" else b
        if replay.use(choices) and (choices is not None or not is_long):
            replay.seconds()
        return 1e6 * replay.seconds()

    def time_each(order: str) -> list[float]:
        return [max(times) for times in zip(*of_all_ranks([time_one(side) for side in order]), strict=True)]

    is_long = all(of_all_ranks(replay.seconds() > _LONG_SECONDS))
    found, rng, began = list[blocks.Block](), random.Random(0), time.perf_counter()
    while len(found) < blocks.BLOCKS:
        found += blocks.measure(time_each, 1, rng)
        ratios = blocks.ratios(found)
        # Only more blocks can outvote one that other work has disturbed.
        allowed = _CLOSE_SECONDS * (_PATIENCE if median(ratios) > blocks.PLAIN and min(ratios) <= 1 else 1)
        is_plain = blocks.is_plain(found)
        is_late = any(of_all_ranks(time.perf_counter() - began > (_PLAIN_SECONDS if is_plain else allowed)))
        if_soon = blocks.FEWEST_BLOCKS if is_plain else blocks.BLOCKS
        if len(found) >= ((if_plain if is_plain else if_close) if is_late else if_soon):
            break
    return found
