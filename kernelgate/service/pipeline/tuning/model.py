"""Tuning one model: its ops' trials, the search among its choices, and the flips that a proof allows."""

from collections.abc import Iterator

from kernelgate.protocol import LAYERS, ModelFound, Plan, ProgramFound, TrialFound
from kernelgate.service.core.contests import MARGIN
from kernelgate.service.core.tunings import Calls, Share, Trial, Tuning
from kernelgate.service.pipeline import probing, survey
from kernelgate.service.pipeline.target import Target
from kernelgate.service.pipeline.trialling import Trials
from kernelgate.service.pipeline.tuning.program import Program
from kernelgate.service.pipeline.tuning.proof import Harmful, NoGain, Proof, went_wrong
from kernelgate.service.store import tunings
from kernelgate.service.store.flag_versions import Flag, Standing

_KERNELS = "kernelgate.kernels"
_LAYERS_OFF = {LAYERS: "off"}
_MOST_SEARCHES = 3  # each after the first is without a variant that was wrong on the program's tensors


class ModelTuning:
    """It fills `result` in as it goes, so that a tuning which is cut short still tells what it knows."""

    def __init__(self, program: Program, target: Target, model: ModelFound, plan: Plan, result: Tuning) -> None:
        self._program, self._target, self._model, self._plan, self._result = program, target, model, plan, result
        flag = self._flag({})
        same = (one.value for one in target.flags.all() if one[:2] == flag[:2] and isinstance(one.value, dict))
        self._held: dict[str, str] = next(same, {})
        result.model, result.version, result.label = flag.name, flag.version, model["label"]
        result.step = "forward" if plan["kind"] == "training" and not plan["backward"] else plan["kind"]
        result.swapped, result.skipped, result.choices = model["swapped"], model["skipped"], self._held

    def run(self) -> None:
        result = self._result
        try:
            self._require_evidence_can_count()
            self._look()
            choices = self._find_and_prove()
            result.outcome = "faster"
        except NoGain as why:
            result.reason = str(why)
            # What does harm is turned off even so: a later check may flip the ops' winners.
            is_harmful = {(one.choice, one.option): one.harmful for one in result.tried}
            choices = {choice: option for choice, option in self._held.items() if not is_harmful.get((choice, option))}
            choices |= _LAYERS_OFF if is_harmful.get((LAYERS, "on")) else {}
        self._flip(choices)

    def _require_evidence_can_count(self) -> None:
        if (self._model["device"] == "cuda") != bool(self._target.stack.gpu):
            advice = "; tune it with CUDA_VISIBLE_DEVICES= set empty" if self._model["device"] == "cpu" else ""
            raise NoGain(f"the model is on {self._model['device']}, which isn't this stack's device{advice}")
        if not self._model["digest"]:
            raise NoGain("the model's source can't be fingerprinted, as when it isn't in a file")

    def _look(self) -> None:
        """The watchlist needn't name the bundled ops, or the features that the choices need."""
        target, model = self._target, self._model
        known = {one.name for one in (*target.catalogue.ops, *target.catalogue.features)}
        if not known.issuperset((*model["ops"], *model["features"])):
            modules = [_KERNELS] if model["ops"] else []
            survey.record(survey.look(target, model["features"], modules=modules))

    def _find_and_prove(self) -> dict[str, str]:
        target, result = self._target, self._result
        trials = Trials(target, target.ops(self._model["ops"]) if self._model["ops"] else [])
        needed = {*self._model["features"], *(one.name for one in target.required_by(list(trials.ops.values())))}
        self._features = [one for one in target.catalogue.features if one.name in needed]
        probing.ask(target, probing.unanswered(target, self._features))
        on = target.evidence.features_on(self._features)
        for _ in range(_MOST_SEARCHES):
            trials.settle()
            staged = [*(Flag.of_feature(one, one.name in on) for one in self._features), *trials.winners()]
            found = self._search(staged := target.flags.pinned(staged))
            if not found.get("mismatches"):
                break
            result.tried += [Trial.model_validate(one) for one in found["tried"] if one["choice"] == LAYERS]
        else:
            trials.settle()
        self._take(found)
        if "blocks" not in found:
            said = "; ".join(f"{one.choice}={one.option}: {one.reason}" for one in result.tried)
            raise NoGain(said or "no variant has won for its calls, and no whole-model choice fits it here")
        try:
            Proof(self._program, self._plan, [*staged, self._flag(found["choices"])], result).make(found["blocks"])
        except NoGain as why:
            for one in [one for one in result.tried if one.kept]:
                one.harmful, one.reason = isinstance(why, Harmful), str(why)
                one.kept = not one.harmful and self._held.get(one.choice) == one.option
            raise
        return found["choices"]

    def _search(self, staged: list[Flag]) -> ProgramFound:
        """An option that ends the process is ruled out, and the search goes on in another."""
        plan = self._plan | Plan(search=self._held, margin=MARGIN, barred=list(self._harming_other_steps()))
        while True:
            ran = self._program.run(f"Trying choices for {self._model['label']}", plan, staged)
            if not (ran.failed and (fatal := ran.found.get("trying"))):
                break
            plan = plan | Plan(tried=[*ran.found["tried"], fatal])
        if ran.failed or "profile" not in ran.found:
            raise NoGain(went_wrong(ran, "while its step was repeated"))
        return ran.found

    def _harming_other_steps(self) -> Iterator[TrialFound]:
        """One flag serves a model's training and its generating, so neither may turn on what harms the other."""
        target, result = self._target, self._result
        found = tunings.newest_first(target.workspace.db, stack_id=target.stack.id, model=self._plan["model"])
        latest = {one.step: one for one in reversed(found) if one.version == result.version and one.tried}
        for step, tuning in latest.items():
            for one in {(one.choice, one.option): one for one in tuning.tried}.values():
                if one.harmful and step != result.step:
                    why = f"in a {step} step: {one.reason}"
                    yield TrialFound(
                        choice=one.choice, option=one.option, kept=False, harmful=False, speedup=None, reason=why
                    )

    def _take(self, found: ProgramFound) -> None:
        result = self._result
        result.tried += [one for one in map(Trial.model_validate, found["tried"]) if one not in result.tried]
        result.profile = [Share(name=name, share=share) for name, share in found["profile"].items()]
        result.before_bytes, result.bytes = found["before_bytes"], found.get("bytes")
        result.drift, result.drift_limit = found.get("drift"), found.get("drift_limit")
        result.calls = {op: Calls(calls=calls, served=served) for op, (calls, served) in found.get("calls", {}).items()}
        if calls := sum(one.calls for one in result.calls.values()):
            result.served = sum(one.served for one in result.calls.values()) / calls

    def _flip(self, choices: dict[str, str]) -> None:
        target, result = self._target, self._result
        if result.outcome == "faster":
            probing.flip(target, self._features)
            if served := [op for op, calls in result.calls.items() if calls.served]:
                Trials(target, target.ops(served)).flip()
        self._bar_failed_variants()
        if choices != self._held or result.outcome == "faster":
            gain = f"the model's step is {result.speedup or 0:.2f}× as fast"
            reasons = {one.choice: f"{one.option}: {one.reason}" for one in result.tried}
            reasons |= {one.choice: gain for one in result.tried if one.kept and result.outcome == "faster"}
            target.set_flag(self._flag(choices), reasons)
        result.choices = choices
        if target.flags.all():
            target.flags.publish(target.workspace.home)

    def _bar_failed_variants(self) -> None:
        """One that is on, and that these trials found wrong, can't wait for the next check."""
        target = self._target
        for flag in (flag for flag in target.flags.all() if flag.name in self._model["ops"]):
            left = Standing.of(target.workspace.db, target.stack.id, flag).without_failed(flag)
            if left.rankings != flag.rankings:
                target.set_flag(left, "its variant failed on a program's calls")

    def _flag(self, choices: dict[str, str]) -> Flag:
        return Flag.of_model(self._plan["model"], self._model, choices)
