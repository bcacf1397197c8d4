"""The promotion rule, on evidence in any order. Each example is a world that answers whatever the rule asks for."""

from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st
from seeded import examples

from kernelgate.service.core.contests import MARGIN, PROCESSES
from kernelgate.service.core.decide import decide
from kernelgate.service.core.records import (
    CaseInfo,
    Check,
    Comparison,
    Evidence,
    OpInfo,
    Pairing,
    Purpose,
    Timing,
    VariantInfo,
)
from kernelgate.status import FAILURES, Status

NAMES = "abc"
BUCKETS = {"small": "S", "odd": "L", "large": "L", "edge": "E", "recorded()": "R"}
OP = OpInfo(
    name="mine.op",
    version="1",
    digest="",
    files=[],
    packages={},
    variants=[VariantInfo(name="a"), VariantInfo(name="b"), VariantInfo(name="c", requires=["f"])],
    cases=[CaseInfo(label=label, timed=label != "edge") for label in list(BUCKETS)[:-1]],
)
NOTHING = Evidence(frozenset("f"), recorded=("recorded()",))


@dataclass
class World:
    speeds: dict[tuple[str, str], float | None]  # None declines the case
    current: dict[str, str]

    def gather(self, evidence=NOTHING):
        """As `check` does."""
        for _ in range(30):
            decision = decide(OP, evidence, self.current)
            if not decision.checks_wanted and not decision.timings_wanted:
                return evidence
            checks = [
                Check(name, case, Status.RIGHT if self.speeds[name, case] else Status.DECLINED, BUCKETS[case])
                for name, case in decision.checks_wanted
            ]
            evidence = more(evidence, *checks, *map(self.time, dict.fromkeys(decision.timings_wanted)))
        raise AssertionError("the rule never stops asking")

    def time(self, of):
        speedup = self.speeds[of.variant, of.case] / self.speeds.get((of.rival, of.case), 1)
        return Timing(of, Status.DONE, Pairing(1, speedup, speedup, speedup - 0.001, speedup + 0.001, speedup))


def more(evidence, *items):
    checks, timings = (tuple(item for item in items if isinstance(item, kind)) for kind in (Check, Timing))
    return replace(evidence, checks=evidence.checks + checks, timings=evidence.timings + timings)


def shuffled(evidence, random):
    items = [*evidence.checks, *evidence.timings]
    return more(replace(evidence, checks=(), timings=()), *random.sample(items, len(items)))


def results(statuses):
    name, case, status = st.sampled_from(NAMES), st.sampled_from(list(BUCKETS)), st.sampled_from(statuses)
    comparison = st.builds(Comparison, st.sampled_from(Purpose), name, st.just("baseline"), case)
    return st.builds(Check, name, case, status) | st.builds(Timing, comparison, status)


def named(decision):
    return {name for ranking in (*decision.rankings.values(), *decision.proposed.values()) for name in ranking}


speeds = st.sampled_from([2.0, 3.0, 2.02, 1.5, 1.025, 1.015, 0.7, None])
worlds = st.builds(
    World,
    st.fixed_dictionaries({(name, case): speeds for name in NAMES for case in BUCKETS}),
    st.dictionaries(st.sampled_from("SLR"), st.sampled_from(NAMES)),
)
randoms = st.randoms(use_true_random=True)


@examples(80)
@given(worlds, results(sorted(FAILURES)), randoms)
def test_no_order_of_evidence_turns_on_a_variant_that_failed(world, failure, random):
    name = failure.variant if isinstance(failure, Check) else failure.of.variant
    world.speeds |= {(name, case): 9.0 for case in BUCKETS}
    good = world.gather()
    assert {ranking[0] for ranking in decide(OP, good, world.current).rankings.values()} == {name}

    # The flag follows the evidence as it arrives, so the variant may be in force when its failure comes.
    arrivals = [*good.checks, *good.timings, failure]
    random.shuffle(arrivals)
    seen, failed = NOTHING, False
    for start in range(0, len(arrivals), 6):
        seen, failed = more(seen, *arrivals[start : start + 6]), failed or failure in arrivals[start : start + 6]
        decision = decide(OP, seen, world.current)
        assert decision.failed == ({name} if failed else set())
        assert not decision.failed & (named(decision) | {of.variant for of in decision.timings_wanted})
        world.current |= {bucket: ranking[0] for bucket, ranking in decision.rankings.items()}
    assert name not in named(decide(OP, world.gather(more(seen, *good.checks)), world.current))


@examples(40)
@given(worlds, st.lists(results([Status.UNKNOWN]), max_size=6), randoms)
def test_neither_order_nor_unknown_results_change_a_flag(world, unknown, random):
    evidence = world.gather()
    expected = decide(OP, evidence, world.current)
    found = decide(OP, shuffled(more(evidence, *unknown), random), world.current)
    assert (found.rankings, found.proposed, found.checks_wanted, found.timings_wanted) == (
        expected.rankings,
        {},
        [],
        [],
    )


@examples(40)
@given(worlds, st.booleans(), randoms)
def test_with_any_evidence_missing_what_is_on_has_earned_it(world, feature, random):
    whole = world.gather()
    kept = [item for item in (*whole.checks, *whole.timings) if random.random() < 0.95]
    evidence = more(replace(NOTHING, features_on=frozenset("f" * feature)), *kept)
    for bucket, ranking in decide(OP, evidence, world.current).rankings.items():
        assert bucket != "E" and (feature or "c" not in ranking)
        for name in ranking:
            cases = [c.case for c in evidence.checks if (c.variant, c.bucket, c.status) == (name, bucket, Status.RIGHT)]
            assert cases
            for case in cases:
                trials = [t for t in evidence.timings if t.of == Comparison(Purpose.TRIAL, name, "baseline", case)]
                assert len(trials) >= PROCESSES and world.speeds[name, case] >= MARGIN


@examples(40)
@given(worlds)
def test_a_second_check_asks_nothing_and_flips_nothing(world):
    evidence = world.gather()
    first = decide(OP, evidence, world.current)
    second = decide(OP, evidence, {bucket: ranking[0] for bucket, ranking in first.rankings.items()})
    assert (second.rankings, second.timings_wanted) == (first.rankings, [])
