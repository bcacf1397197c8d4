import pytest
import torch
import torch.utils.flop_counter
from helpers import write_flags

import kernelgate
from kernelgate import FlagsWarning

pytestmark = pytest.mark.usefixtures("no_gpu")
X = torch.zeros(60, 100)
BUCKET = "x=cpu:float32[64x128] step=0"


def make(**options):
    """An op whose output tells which function ran."""

    @kernelgate.op(cases=[{}], inputs=lambda device: (X,), **options)
    def mark(x, step=0):
        """The baseline."""
        return x + step

    mark.variant("one")(lambda x, step=0: x + 1)
    mark.variant("two", requires=["f"], accepts=lambda x, step=0: x.shape[0] % 2 == 0)(lambda x, step=0: x + 2)
    return mark


@pytest.fixture
def mark():
    op = make()
    write_flags({op.name: {BUCKET: "two"}, "f": True, "g": False}, {op.name: {"fallbacks": {BUCKET: ["one"]}}})
    return op


def ran(op, *args, **kwargs):
    name = {0: "baseline", 1: "one", 2: "two"}[int(op(*args, **kwargs).flatten()[0])]
    assert op.chosen(*args, **kwargs) == name
    return name


def test_an_op_looks_like_its_function(mark):
    assert (mark.__name__, mark.__doc__, mark.name.rpartition(".")[2]) == ("mark", "The baseline.", "mark")


def test_a_call_is_prepared_once_for_its_key_and_never_under_a_dispatch_mode(mark):
    shapes = []
    mark.preparers["two"] = lambda x, step=0: shapes.append(len(x)) or (None if len(x) == 34 else lambda x: x + 20)
    assert [int(mark(x)[0, 0]) for x in (X, X + 1, X[:40], X[:34], X[:34])] == [20, 21, 20, 2, 2]
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert mark(X)[0, 0] == 2
    assert (mark(X)[0, 0], mark.serving(X)(X)[0, 0], shapes) == (20, 20, [60, 40, 34, 60])


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((X, 0, 0), {}), ((X,), {"stride": 1})])
def test_arguments_that_do_not_fit_are_refused_under_the_ops_name_and_never_prepared(mark, args, kwargs):
    mark.preparers["baseline"] = lambda x, **_: lambda x: x
    with kernelgate.override({mark.name: "baseline"}), pytest.raises(TypeError, match=r"mark\(\)"):
        mark(*args, **kwargs)


def test_a_prepared_baseline_is_no_variant(mark):
    mark.preparers["baseline"] = lambda x, step=0: lambda x: x - 1
    assert [(mark(X[:2])[0, 0], mark.serving(X[:2])) for _ in range(2)] == [(-1, None)] * 2


def test_the_winner_runs_however_the_call_is_written(mark):
    assert {ran(mark, X), ran(mark, x=X), ran(mark, X, 0), ran(mark, X, step=0), ran(mark, X[:34])} == {"two"}


@pytest.mark.parametrize(
    "other",
    [
        X[:32],
        X.double(),
        X[None],
        torch.zeros(100, 60).T,
        torch.zeros(60, 120)[:, :100],
        torch.zeros(100).expand(60, 100),
        torch.zeros(6001)[1:].view(60, 100),
        X.clone().requires_grad_(),
        X.as_subclass(type("Mine", (torch.Tensor,), {})),
    ],
)
def test_a_call_that_the_evidence_does_not_cover_gets_the_baseline(mark, other):
    assert [ran(mark, X), ran(mark, other), ran(mark, X)] == ["two", "baseline", "two"]


def test_a_view_whose_memory_does_not_hold_its_values_gets_the_baseline():
    op, z = make(any_layout=True), torch.zeros(60, 100, dtype=torch.cfloat)
    pairs = [(z, z.conj()), *((one.imag, one.conj().imag) for one in (z, z[0, 1:2], z.cdouble()))]
    write_flags({op.name: {op.bucket(plain): "one" for plain, _ in pairs}})
    for plain, lazy in pairs:
        assert [op(x).flatten()[0] for x in (plain, lazy, plain)] == [1, 0, 1]


def test_scalars_and_torchs_modes_are_part_of_the_bucket(mark):
    assert [ran(mark, X, step) for step in (0, 0.0, False)] == ["two", "baseline", "baseline"]
    with torch.autocast("cpu"):
        assert ran(mark, X) == "baseline"
    with torch.autograd.forward_ad.dual_level():
        assert ran(mark, X) == "baseline"
    assert torch.vmap(mark)(X[None]).sum() == 0
    weight = torch.nn.Parameter(X)
    with torch.no_grad():
        assert ran(mark, weight) == "two"
    assert ran(mark, weight.detach().requires_grad_()) == "baseline"


def test_a_choice_is_remembered_for_identical_calls_only():
    asked = []

    @kernelgate.op(cases=[{}], inputs=tuple)
    def op(*args, **kwargs): ...

    op.variant("v", accepts=lambda *args, **kwargs: asked.append(1))(print)
    same_bytes = [X, X.T, X.view(100, 60), X.int(), X.to("meta"), torch.zeros(6001)[1:].view(60, 100)]
    calls = [((x,), {}) for x in same_bytes] + [
        ((X, 1), {}),
        ((X, X), {}),
        (([X], 1), {}),
        (([X, 1],), {}),
        ((X,), {"k": 1}),
        ((), {"k": X}),
    ]
    with kernelgate.override({"op": "v"}):
        for args, kwargs in calls * 3:
            op(*args, **kwargs)
        assert len(asked) == len(calls)
        for hidden in (object(), X.to_sparse()) * 2:
            op(hidden)
        assert len(asked) == len(calls) + 4


def test_any_parameters_will_do():
    @kernelgate.op(cases=[{}], inputs=tuple)
    def odd(self, /, type, tensor=X, *, other=print):
        return "baseline"

    odd.variant("v")(lambda *args, **kwargs: "v")
    with kernelgate.override({"odd": "v"}):
        assert [odd(X, type=1), odd(X, type=1), len(odd.memo)] == ["v", "v", 1]
    with pytest.raises(TypeError, match=r"odd\(\) missing 1 required"), pytest.warns(FlagsWarning, match="no flags"):
        odd(X)


def test_the_fallback_runs_where_the_winner_declines_or_loses_a_feature(mark):
    assert ran(mark, X[:59]) == "one"
    with kernelgate.override({"f": False}):
        assert ran(mark, X) == "one"
    assert ran(mark, X) == "two"


def test_overrides_by_short_and_full_name(mark):
    with kernelgate.override({"mark": "baseline"}):
        assert ran(mark, X) == "baseline" and not kernelgate.enabled("mark")
        with kernelgate.override({mark.name: "one"}):
            assert ran(mark, X.double()) == "one"
    with kernelgate.override({"mark": "two"}):
        assert ran(mark, X[:3]) == "baseline"
    with kernelgate.override({"mark": "two", "f": False}):
        assert ran(mark, X) == "baseline"
    assert kernelgate.enabled("mark")


def test_forcing_a_variant_that_does_not_exist(mark, monkeypatch):
    with (
        pytest.raises(ValueError, match="no variant 'three'; it has baseline, one, two"),
        kernelgate.override({"mark": "three"}),
    ):
        pass
    monkeypatch.setenv("KERNELGATE_OVERRIDE", "mark=three")
    with pytest.warns(FlagsWarning, match="no variant 'three'"):
        assert ran(mark, X) == "baseline"


def test_a_short_name_that_two_packages_share(mark):
    def baseline(x): ...

    baseline.__name__, baseline.__module__ = "mark", "elsewhere"
    kernelgate.op(cases=[{}], inputs=tuple)(baseline)
    with pytest.raises(ValueError, match="give the full name"), kernelgate.override({"mark": "one"}):
        pass
    with kernelgate.override({"mark": "baseline"}):
        assert ran(mark, X) == "baseline"
    baseline.__module__ = "elsewhere.again"
    with pytest.raises(ValueError, match=r"two ops are named elsewhere\.mark"):
        kernelgate.op(cases=[{}], inputs=tuple)(baseline)


def test_an_ops_own_bucket_replaces_sizes_but_not_the_dtype():
    op = make(bucket=lambda x, step=0: x.shape[-1] > 10)
    write_flags({op.name: {"x=cpu:float32 | True": "one"}})
    assert [ran(op, x) for x in (X, X[None, :3], X.half(), torch.zeros(3))] == ["one", "one", "baseline", "baseline"]
    with pytest.warns(FlagsWarning, match="IndexError"):
        assert ran(op, torch.tensor(0.0)) == "baseline"


def test_mistakes_in_a_definition(mark):
    with pytest.raises(ValueError, match="already has a variant named 'one'"):
        mark.variant("one")(print)
    with pytest.raises(ValueError, match="can't be 'baseline'"):
        mark.variant("baseline")
    with pytest.raises(TypeError, match="needs a name"):
        mark.variant(print)
    with pytest.raises(TypeError, match="list of dicts"):
        kernelgate.op(cases={"rows": 1}, inputs=tuple)
    with pytest.raises(ValueError, match="mutates names 'out'"):
        make(mutates=["out"])


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_ops_and_lookups_break_no_graph(mark, warm, dynamic):
    def model(x, step):
        on = 10 * kernelgate.enabled("f", x.device) + 100 * kernelgate.enabled("g") + 1000 * kernelgate.enabled("f")
        return mark(x, step) + mark(x.double()) + on

    if warm:
        model(X, 0)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    calls = [(X, 0), (torch.zeros(59, 100), 0), (torch.zeros(8, 100), 0), (X, 5), (torch.zeros(100, 60).T, 0)]
    assert [int(compiled(*call)[0, 0]) for call in calls] == [1012, 1011, 1010, 1015, 1010]


def test_a_compiled_graph_keeps_its_choice(mark):
    torch.compiler.reset()
    compiled = torch.compile(mark, fullgraph=True, backend="eager")
    assert compiled(X)[0, 0] == 2
    with kernelgate.override({"all": False}):
        assert (compiled(X)[0, 0], mark(X)[0, 0]) == (2, 0)


def test_a_script_has_the_name_that_check_imports_it_by(project):
    source = "import kernelgate\n@kernelgate.op(cases=[{}], inputs=tuple)\ndef f(): ...\nprint(f.name)"
    script = project.write("train.py", source)
    assert project.python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')").stdout == "train.f\n"


def test_a_variant_reads_a_call_as_the_baseline_does():
    @kernelgate.op(cases=[{}], inputs=tuple)
    def shift(x, by=1, *, times=2):
        return x

    shift.variant("renamed")(lambda t, amount=5, *, times=7: t + amount * times)
    shift.variant("reordered")(lambda times, by, x: x + by * times)
    for variant in shift.variants:
        torch.compiler.reset()
        with kernelgate.override({"shift": variant}):
            compiled = torch.compile(lambda x: shift(x=x, times=3), fullgraph=True, backend="eager")
            results = [shift(X), shift(x=X), shift(X, 2), shift(X, by=2, times=3), compiled(X)]
            assert [int(result[0, 0]) for result in results] == [2, 2, 4, 6, 3]
            with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
                shift(by=2)


def test_a_variant_that_is_asked_for_runs_unless_it_failed_or_a_feature_is_off():
    op = make()
    op.variant("two_parts", requires=["f", "g"], asked=lambda x, step=0: step == 7)(lambda x, step=0: x + 2)
    op.variant("portable", requires=["f"], asked=lambda x, step=0: step == 7)(lambda x, step=0: x + 1)

    def asked(flags, failed=()):
        write_flags({op.name: {}, **flags}, {op.name: {"failed": list(failed)}})
        kernelgate.reload()
        assert op.chosen(X) == "baseline"
        return op.chosen(X, 7)

    assert asked({}) == asked({"f": True}) == asked({"f": True, "g": False}) == "portable"
    assert asked({"f": False}) == asked({"f": True, "g": True}, ["two_parts", "portable"]) == "baseline"
    assert asked({"f": True, "g": True}, ["two_parts"]) == "portable"
    with_a_failure = kernelgate.digest()
    assert asked({"f": True, "g": True}) == "two_parts" and kernelgate.digest() != with_a_failure
    assert torch.equal(torch.compile(op, fullgraph=True, backend="eager")(X, 7), X + 2)
    for settings, name in (({"all": False}, "baseline"), ({"g": False}, "portable"), ({op.name: "one"}, "one")):
        with kernelgate.override(settings):
            assert op.chosen(X, 7) == name


def test_an_op_may_leave_layouts_or_a_parameter_out_of_its_buckets():
    op = make(any_layout=True)
    assert op.bucket(torch.zeros(6001)[1:].view(100, 60).T) == BUCKET != op.bucket(X.clone().requires_grad_())
    op = make(bucket=lambda x, step=0: "all", unbucketed=["step"])
    assert op.bucket(X, X) == op.bucket(X) == "x=cpu:float32 | all"
    with pytest.raises(ValueError, match="unbucketed needs a bucket function"):
        make(unbucketed=["step"])
    with pytest.raises(ValueError, match="unbucketed names 'stop', which is no parameter"):
        make(bucket=len, unbucketed=["stop"])
