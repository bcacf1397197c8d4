"""The packed ops with no GPU: the baselines, and the kernels compiled for each architecture or interpreted."""

import re
import shutil

import emulated_packed
import pytest
import torch
from gradients import batched_gradients
from helpers import ROOT, SUPPORT, triton_is_before

from kernelgate.cuda import compiler
from kernelgate.flags import call_text
from kernelgate.kernels import packed_merge, packed_split
from kernelgate.kernels._packed import advice, cases, launchers, plain, rows, tiles
from kernelgate.kernels._packed.lengths import Segments
from kernelgate.trials.calls import Call

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

CPU = torch.device("cpu")
A, B = torch.tensor([10.0, 11, 12]), torch.tensor([20.0, 21, 22])
KINDS = {
    "list": list,
    "long tuple": lambda lengths: (*lengths, *[0] * plain.FEW_SEGMENTS),
    "int32": lambda lengths: torch.tensor(lengths, dtype=torch.int32),
    "long int64": lambda lengths: torch.tensor([0] * plain.FEW_SEGMENTS + lengths),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def as_lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def test_merge_interleaves_and_split_undoes_it_and_appends_zeros(kind):
    x = packed_merge(A, B, kind([2, 1]), kind([1, 2]))
    assert x.tolist() == [10, 11, 20, 12, 21, 22]
    assert as_lists(packed_split(x, kind([2, 1]), kind([1, 2]), 2)) == [[10, 11, 12, 0, 0], [20, 21, 22]]


def test_a_missing_b_is_zeros_and_missing_lengths_are_empty_segments(kind):
    assert packed_merge(A, None, kind([2, 1]), kind([1, 2])).tolist() == [10, 11, 0, 12, 0, 0]
    assert packed_merge(A, None, kind([2, 1]), None).tolist() == [10, 11, 12]
    assert as_lists(packed_split(A, kind([2, 1]), None, b_padding=1)) == [[10, 11, 12], [0]]


@pytest.mark.parametrize("lengths", [[], [0], [0] * 40, torch.zeros(0, dtype=torch.int64)], ids=len)
def test_no_rows_or_no_segments(lengths):
    nothing = torch.empty(0, 2, dtype=torch.int8)
    assert packed_merge(nothing, nothing, lengths, lengths).shape == (0, 2)
    assert as_lists(packed_split(nothing, lengths, lengths, 1)) == [[[0, 0]], []]


def test_each_op_is_the_others_backward_with_padding_too(kind):
    lengths, totals = (kind([2, 0, 1]), kind([0, 1, 1])), {"a_total": 3, "b_total": 2}
    a, b, x = (torch.randn(count, 2, 3, requires_grad=True) for count in (4, 2, 5))
    sides, merged = packed_split(x, *lengths, 1), packed_merge(a, b, *lengths, **totals)
    assert as_lists(torch.autograd.grad(merged, (a, b), x)) == as_lists(sides)
    assert torch.equal(torch.autograd.grad(sides, x, (a, b))[0], merged)
    assert torch.equal(torch.autograd.grad(packed_merge(a, None, *lengths, **totals), a, x)[0], sides[0])


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"a_lengths": [4, -1]}, ValueError, "a_lengths holds a negative length: -1"),
        ({"b_lengths": torch.tensor([-1, 4]), "b_total": 3}, ValueError, "b_lengths holds a negative"),
        ({"a_lengths": [1, 1]}, ValueError, "a_lengths add up to 2, but a has 3 rows"),
        ({"a_lengths": torch.tensor([2**62] * 4 + [3]), "b_lengths": [3, 0, 0, 0, 0]}, ValueError, "add up to 184"),
        ({"b_total": 2}, ValueError, "b_lengths add up to 3, but b_total is 2"),
        ({"b_total": 4}, ValueError, "b_total is 4, but b has 3 rows"),
        ({"a_total": torch.tensor(3)}, TypeError, "a_total must be an int"),
        ({"b_lengths": [3]}, ValueError, "a_lengths has 2 segments, but b_lengths has 1"),
        ({"b_lengths": None}, ValueError, "b_lengths is None, but b has 3 rows"),
        ({"a_lengths": [1.5, 1.5]}, TypeError, "only ints"),
        ({"a_lengths": torch.ones(2)}, TypeError, "int32 or int64"),
        ({"a_lengths": torch.tensor([[2, 1]])}, ValueError, "one dimension"),
        ({"a_lengths": 3}, TypeError, "a list or a tensor"),
        ({"a": None}, TypeError, "a must be a tensor"),
        ({"a": A[0]}, ValueError, "is a scalar"),
        ({"b": B[:, None]}, ValueError, "differ only in their first size"),
        ({"b": B.half()}, ValueError, "b is torch.float16"),
    ],
)
def test_bad_arguments_to_merge_are_named_whichever_variant_runs(changed, error, message):
    for variant in ("baseline", "vectors"):
        with pytest.raises(error, match=message):
            packed_merge.function(variant)(**{"a": A, "b": B, "a_lengths": [2, 1], "b_lengths": [1, 2]} | changed)


@pytest.mark.parametrize("variant", ["baseline", "vectors"])
def test_bad_arguments_to_split_are_named(variant):
    with pytest.raises(ValueError, match=r"add up to 1 \+ 1, but x has 3 rows"):
        packed_split.function(variant)(A, [1], [1])
    with pytest.raises(ValueError, match="b_padding is negative"):
        packed_split.function(variant)(A, [1], [2], 0, -1)


@pytest.mark.parametrize(
    ("bad", "read_as"), [([-5, 1, 0], [0, 1, 2]), ([2, 2, 2], [2, 1, 0]), ([1, 2**63 - 1, 2**63 - 1], [1, 2, 0])]
)
def test_the_baseline_moves_every_row_once_whatever_unchecked_lengths_hold(bad, read_as):
    segments = Segments(torch.tensor(bad), torch.tensor(bad), 3, 3)
    x = plain.merge(A, B, segments)
    assert torch.equal(x, packed_merge(A, B, read_as, read_as))
    assert as_lists(plain.split(x, segments, 0, 0)) == as_lists((A, B))


def there_and_back(a, b, a_lengths, b_lengths):
    x = packed_merge(a, b, a_lengths, b_lengths)
    return x, *packed_split(x, a_lengths, b_lengths, 1)


@pytest.mark.parametrize(("name", "dynamic"), [("list", True), ("int32", False)])
def test_the_baselines_compile_as_one_graph(name, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(there_and_back, fullgraph=True, dynamic=dynamic, backend="eager")
    lengths = KINDS[name]([2, 1]), KINDS[name]([1, 2])
    assert as_lists(compiled(A, B, *lengths)) == as_lists(there_and_back(A, B, *lengths))
    if name == "int32":
        with pytest.raises(ValueError, match="a_lengths add up to 4, but a has 3 rows"):
            compiled(A, B, torch.tensor([2, 2], dtype=torch.int32), lengths[1])


@pytest.fixture
def stand_in(monkeypatch):
    """For the kernels, so that what surrounds them can run."""

    def launch(move):
        move.merged.data_ptr(), move.a.data_ptr()  # which a batched tensor lacks
        segments = Segments(*move[4:])
        if move.is_split:
            paddings = len(move.a) - move.a_total, len(move.b) - move.b_total
            torch._foreach_copy_([move.a, move.b], plain.split(move.merged, segments, *paddings))
        else:
            move.merged.copy_(plain.merge(move.a, move.b, segments))

    monkeypatch.setattr(launchers, "_launcher", lambda variant: launch)


def test_a_variant_and_its_backward_compile_as_one_graph(stand_in):
    def program(a, lengths):
        x = packed_merge.function("vectors")(a, None, lengths, [1, 2])
        return x, packed_split.function("vectors")(x, lengths, [1, 2], 1)[0]

    a = A.clone().requires_grad_()
    x, back = torch.compile(program, fullgraph=True, backend="aot_eager")(a, torch.tensor([2, 1]))
    assert x.tolist() == [10, 11, 0, 12, 0, 0] and back.tolist() == [10, 11, 12, 0]
    assert torch.equal(torch.autograd.grad(back, a, back)[0], A)


@pytest.mark.parametrize("side", [0, 1])
def test_a_variants_backward_takes_a_batch_of_gradients(stand_in, side):
    def program(variant):
        x = packed_merge.function(variant)(a, b, [2, 1], [1, 1], a_total=3, b_total=2)
        return packed_split.function(variant)(x, [1, 1], [0, 3], 1, 2)[side]

    a, b = (torch.randn(count, 2, requires_grad=True) for count in (4, 3))
    ours, right = map(batched_gradients, (program("vectors"), program("baseline")), [(a, b)] * 2)
    torch.testing.assert_close(ours, right, rtol=0, atol=0)


def test_buckets_are_a_few_classes():
    def size_class(width, lengths):
        return packed_split.bucket(torch.empty(1, width), lengths, lengths).partition(" | ")[2]

    on_a_device = torch.empty(2, dtype=torch.int32, device="meta")
    assert size_class(64, on_a_device) == size_class(8192, [0] * 4096) == "wide rows"
    assert size_class(60, on_a_device) == size_class(2049, on_a_device) == "narrow or ragged rows"
    assert size_class(64, [0] * 32) == size_class(64, torch.zeros(32)) == "few listed segments"
    assert size_class(64, [0] * 40_000) == "countless segments"


@pytest.mark.parametrize("op", [packed_merge, packed_split], ids=["merge", "split"])
def test_recorded_calls_are_rebuilt_with_valid_lengths(op):
    for case in op.spec.edge_cases:
        given = op.spec.inputs(CPU, **case | {"segments": 7})
        without_totals = {name: value for name, value in given.items() if not name.endswith("_total")}
        for arguments in (given, without_totals):
            rebuilt = Call.make(op, call_text.write(torch, arguments, CPU), CPU).run(op)
            assert len(rebuilt) == 2 if op is packed_split else len(rebuilt) >= case["rows"]


def test_the_triton_kernels_in_the_interpreter(project):
    program = """
        import interpreter_masks, torch
        from kernelgate.kernels._packed import advice, launchers, plain, rows
        from kernelgate.kernels._packed.lengths import Segments

        rows._SEGMENTS = 4
        torch._C._set_deterministic_algorithms(True)  # new memory holds NaN
        good, bad = torch.tensor([2, 0, 0, 1, 3, 0], dtype=torch.int32), torch.tensor([1, -9, 0, 1, 2**62, 7])
        shapes = [(2049, torch.half, True), (4096, torch.half, False), (3, torch.float, True)]
        for variant in advice.CONFIGS:
            for width, dtype, has_b in shapes if variant == "block_2048" else shapes[:1]:
                a, b = torch.randn(2, 7, width, dtype=dtype)
                b, segments = b if has_b else None, Segments(good, bad, 6, 5)
                x = launchers.merge(variant, a, b, *segments)
                assert torch.equal(x, plain.merge(a, b, segments))
                sides = launchers.split(variant, x, *segments, 1, 2)
                assert all(map(torch.equal, sides, plain.split(x, segments, 1, 2)))
        print("right")
    """
    assert project.python(program, TRITON_INTERPRET="1", PYTHONPATH=f"{ROOT}:{SUPPORT}").stdout == "right\n"


def test_each_piece_of_advice_changes_the_code(compile_for):
    kernels, ptx = compile_for(90), {}
    given = cases.merge_inputs(CPU, rows=9, width=4096, segments=3, dtype="bfloat16")
    for name, config in advice.CONFIGS.items():
        rows.launch(launchers.Move(False, torch.cat([given["a"], given["b"]]), **given), config)
        ptx[name] = kernels["packed_rows"].asm["ptx"]
    assert [name for name in ptx if "evict_last" in ptx[name]] == ["evict_last"]
    assert [name for name in ptx if ".reqntid 128" in ptx[name]] == ["four_warps"]
    if not triton_is_before("3.9"):
        pytest.xfail("Triton 3.9 gives this kernel 16-bit loads and stores, which it doesn't pipeline")
    assert [name for name in ptx if "cp.async" in ptx[name]] == ["four_stages"]
    blocks = ["block_128", "block_256", "block_512", "plain", "block_2048"]
    assert [ptx[name].count("st.global.v4") for name in blocks] == [0, 1, 2, 4, 8]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_short_copy_is_one_kernel_that_makes_its_own_edges(monkeypatch):
    monkeypatch.setattr(tiles._cuda, "load", emulated_packed.Kernel)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for name in ("_launches", "_copier"):
        monkeypatch.setattr(tiles, name, getattr(tiles, name).__wrapped__)
    calls = [
        cases.merge_inputs(CPU, rows=rows, width=width, segments=segments, dtype="float16", lengths=lengths)
        for rows, width, segments, lengths in [(9, 8, 1, "int64"), (9000, 8, 1024, "int32"), (90, 1000, 301, "int64")]
    ]
    bad = {"a_lengths": torch.tensor([-5, 2**63 - 1, 2**63 - 1, 1]), "b_lengths": torch.tensor([1, -(2**62), 0, 1])}
    for given in [*calls, calls[2] | bad, calls[2] | {"b": None}]:
        a, b, *found = (given[name] for name in ("a", "b", "a_lengths", "b_lengths", "a_total", "b_total"))
        x = launchers.merge("bulk", a, b, *found)
        assert torch.equal(x, plain.merge(a, b, Segments(*found)))
        a_back, b_back = launchers.split("vectors", x, *found, 0, 0)
        assert torch.equal(a_back, a) and torch.equal(b_back, torch.zeros_like(b_back) if b is None else b)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_the_cuda_kernels_compile(arch):
    def ptx(name, **defines):
        return compiler.build(compiler.read(tiles.FOLDER / f"{name}.cu"), arch, defines).ptx

    is_recent = arch != "sm_80"
    assert ("griddepcontrol.launch_dependents" in ptx("edges")) == is_recent
    for split in (0, 1) if arch == "sm_90a" else (0,):
        vectors = ptx("vectors", SPLIT=split, **tiles.choose(16, 16, bulk=False).defines)
        assert ".v4." in vectors and "vote.sync.ballot" in vectors
        if is_recent:
            assert vectors.index("ld.global") < vectors.index("griddepcontrol.wait")
            assert "griddepcontrol" not in ptx("vectors", SPLIT=split, **tiles.alone().defines)
            bulk = ptx("bulk", SPLIT=split, **tiles.choose(16, 16, bulk=True).defines)
            assert "cp.async.bulk.shared" in bulk and "cp.async.bulk.global" in bulk


@pytest.mark.parametrize(
    ("source", "run", "instruction"),
    [(8, 8, "st.global.v2"), (4, 4, r"st.global.[ub]32"), (4, 2, "shf.r"), (2, 2, r"st.global.[ub]16")],
)
def test_lesser_alignments_get_narrower_kernels(source, run, instruction):
    form = tiles.choose(source, run, bulk=True)
    ptx = compiler.build(compiler.read(tiles.FOLDER / f"{form.name}.cu"), "sm_90a", form.defines | {"SPLIT": 0}).ptx
    assert re.search(instruction, ptx)
