"""The packed variants, forced on, on a real GPU."""

import contextlib
import threading

import pytest
import torch
from gradients import batched_gradients

import kernelgate
from kernelgate.kernels import packed_merge, packed_split
from kernelgate.kernels._packed import cases, tiles
from kernelgate.status import Status
from kernelgate.trials import correctness

GPU = torch.device("cuda:0")
KERNELS = ["vectors", "bulk", "plain"]
WAYS = ["baseline", *KERNELS]


def forcing(variant):
    return kernelgate.override({"packed_merge": variant, "packed_split": variant})


def draw(rows=300, width=256, segments=40, dtype="bfloat16", **more):
    """a, b, and the lengths and totals as keywords. They are made on the CPU, which a sanitizer doesn't slow."""
    given = cases.merge_inputs(torch.device("cpu"), rows=rows, width=width, segments=segments, dtype=dtype, **more)
    given = {name: value.cuda() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    return given.pop("a"), given.pop("b"), given


def merged(a, b, a_lengths, b_lengths, **_):
    a_pieces = a.cpu().split(torch.as_tensor(a_lengths).tolist())
    b_pieces = b.cpu().split(torch.as_tensor(b_lengths).tolist())
    return torch.cat([piece for pair in zip(a_pieces, b_pieces, strict=True) for piece in pair])


def assert_round_trip(variant, a, b, given):
    with forcing(variant):
        assert packed_merge.chosen(a, b, **given) == variant
        x = packed_merge(a, b, **given)
        assert packed_split.chosen(x, **given) == variant
        sides = packed_split(x, a_padding=1, b_padding=3, **given)
    assert torch.equal(x.cpu(), merged(a, b, **given))
    for got, side, padding in zip(sides, (a.cpu(), b.cpu()), (1, 3), strict=True):
        assert torch.equal(got.cpu(), torch.cat([side, side.new_zeros(padding, *side.shape[1:])]))


@pytest.fixture(autouse=True)
def poisoned():
    with correctness._poisoned_allocations():
        yield


@pytest.mark.parametrize("variant", packed_merge.variants)
@pytest.mark.parametrize("op", [packed_merge, packed_split], ids=["merge", "split"])
def test_trials_find_each_variant_right_on_small_and_large_cases(op, variant):
    timed = [case | {"rows": case["rows"] // 16} for case in op.spec.cases]
    for case in [*op.spec.edge_cases, *(timed if variant in KERNELS else [])]:
        found = correctness.check(op, variant, case, GPU, contextlib.nullcontext)
        assert found["status"] in (Status.RIGHT, Status.DECLINED), (case, found)


@pytest.mark.parametrize("variant", packed_merge.variants)
def test_every_column_of_rows_wider_than_the_block_is_written(variant):
    for width in (2056 if variant == "bulk" else 2049, 4096):
        assert_round_trip(variant, *draw(19, width, 4))


@pytest.mark.parametrize("width", [1, 2, 4, 7, 8, 100])
def test_narrow_and_ragged_rows(width):
    assert_round_trip("vectors", *draw(9000, width, 700, "float16"))


@pytest.mark.parametrize("variant", KERNELS)
@pytest.mark.parametrize("segments", [1, 16, 33, 1025, 4097])
def test_any_number_of_segments_though_most_are_empty(variant, segments):
    assert_round_trip(variant, *draw(200, 64, segments, "float32"))


@pytest.mark.parametrize("variant", ["vectors", "bulk"])
@pytest.mark.parametrize("limit", [0, 2**27])
def test_a_short_copy_with_its_own_edges_or_a_table(monkeypatch, variant, limit):
    monkeypatch.setattr(tiles, "ALONE_BYTES", limit)
    monkeypatch.setattr(tiles, "_launches", tiles._launches.__wrapped__)
    for rows, width, segments, lengths in [(9, 8, 1, "int64"), (9000, 128, 1024, "int32"), (200, 1000, 301, "int64")]:
        a, b, given = draw(rows, width, segments, lengths=lengths)
        with forcing(variant):
            x = packed_merge(a, b, **given)
            sides = packed_split(x, **given)
        assert torch.equal(x.cpu(), merged(a, b, **given)) and all(map(torch.equal, sides, (a, b)))


@pytest.mark.parametrize("variant", ["baseline", "vectors"])
def test_lengths_of_any_kind(variant):
    a, b, given = draw()
    first, second = given["a_lengths"], given["b_lengths"]
    for a_lengths, b_lengths in [
        (first.int(), second),
        (first.tolist(), second.tolist()),
        (first.cpu().int(), second.int()),
        torch.stack([first, second], 1).unbind(1),
    ]:
        assert_round_trip(variant, a, b, {"a_lengths": a_lengths, "b_lengths": b_lengths})


@pytest.mark.parametrize("variant", WAYS)
def test_any_rank_stride_and_alignment(variant):
    a, b, given = draw(60)
    shifted = torch.cat([b[0, :1], b.flatten()])[1:].view_as(b)
    for sides in [(a, shifted), (a.T.contiguous().T, b[:1].expand_as(b)), (a.view(-1, 4, 64), b.view(-1, 4, 64))]:
        assert_round_trip(variant, *sides, given)


@pytest.mark.parametrize("variant", WAYS)
def test_a_missing_or_empty_side(variant):
    a, b, given = draw(60)
    with forcing(variant):
        assert torch.equal(packed_merge(a, None, **given).cpu(), merged(a, torch.zeros_like(b), **given))
        assert torch.equal(packed_merge(a, None, given["a_lengths"], None), a)
    assert_round_trip(variant, a[:0], b, given | {"a_lengths": 0 * given["a_lengths"], "a_total": 0})


@pytest.mark.parametrize("variant", WAYS)
@pytest.mark.parametrize(
    ("bad", "read_as"),
    [
        ([-5, 3, -(2**62), 1], [0, 3, 0, 37]),
        ([30, 30, 30, 30], [30, 10, 0, 0]),
        ([1, 2**63 - 1, 2**63 - 1, 2], [1, 39, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 40]),
    ],
)
def test_unchecked_bad_lengths_still_move_every_row_once(variant, bad, read_as):
    a, b = torch.randn(2, 40, 128).cuda()
    given = {"a_lengths": torch.tensor(bad).cuda(), "b_lengths": torch.tensor(bad).cuda()}
    with forcing(variant):
        x = packed_merge(a, b, **given, a_total=40, b_total=40)
        assert torch.equal(x.cpu(), merged(a, b, read_as, read_as))
        assert all(map(torch.equal, packed_split(x, **given, a_total=40, b_total=40), (a, b)))
        with pytest.raises(ValueError, match=r"negative|add up"):
            packed_merge(a, b, **given)


@pytest.mark.parametrize("variant", ["baseline", "vectors", "bulk"])
def test_each_op_is_the_others_backward(variant):
    a, b, given = draw(60, padding=2)
    with forcing(variant):
        x = packed_merge(a.requires_grad_(), b.requires_grad_(), **given)
        upstream = torch.randn_like(x).requires_grad_()
        gradients = torch.autograd.grad(x, (a, b), upstream, create_graph=True)
        assert all(map(torch.equal, gradients, packed_split(upstream, a_padding=2, b_padding=4, **given)))
        assert torch.equal(torch.autograd.grad(gradients, upstream, (a, b))[0], x)
        assert torch.equal(torch.autograd.grad(packed_merge(a, None, **given), a, upstream)[0], gradients[0])


@pytest.mark.parametrize("variant", WAYS)
@pytest.mark.parametrize("lengths", ["int32", "list"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_gpu_given_totals_or_lists(variant, lengths):
    a, b, given = draw(lengths=lengths)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with forcing(variant):
            back, _ = packed_split(packed_merge(a, b, **given), b_padding=1, **given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(back, a)


@pytest.mark.parametrize(("variant", "width"), [("vectors", 4096), ("vectors", 4097), ("bulk", 4096), ("plain", 4096)])
@pytest.mark.usefixtures("room")
def test_past_two_billion_elements(variant, width):
    rows = 2**31 // width + 9
    a, b = (torch.randn(count, width, device=GPU, dtype=torch.bfloat16) for count in (rows, 3))
    tail, lengths = a[-7:].clone(), ([rows - 4, 4], [1, 2])
    with forcing(variant):
        assert packed_merge.chosen(a, b, *lengths) == variant
        x = packed_merge(a, b, *lengths)
        del a
        assert torch.equal(x[-10:], torch.cat([tail[:3], b[:1], tail[3:], b[1:]]))
        a, back = packed_split(x, *lengths, 1)
    assert torch.equal(a[-8:-1], tail) and not a[-1].any() and torch.equal(back, b)


@pytest.mark.parametrize(("variant", "dynamic"), [("baseline", True), ("vectors", True), ("bulk", False)])
def test_both_ops_and_their_gradients_compile_as_one_graph(variant, dynamic):
    a, b, given = draw(segments=5)

    def there_and_back(a, b, given):
        x = packed_merge(a, b, **given)
        return x, *packed_split(x, a_padding=2, **given)

    torch.compiler.reset()
    with forcing(variant):
        x, back, _ = torch.compile(there_and_back, fullgraph=True, dynamic=dynamic)(a.requires_grad_(), b, given)
        assert torch.equal(torch.autograd.grad(back, a, back)[0], a)
    assert torch.equal(x.cpu(), merged(a, b, **given)) and torch.equal(back[:-2], a) and not back[-2:].any()


@pytest.mark.parametrize("variant", WAYS)
@pytest.mark.parametrize(("lengths", "segments"), [("int64", 40), ("list", 5), ("list", 300)])
def test_both_ops_are_captured_in_a_cuda_graph(variant, lengths, segments):
    a, b, given = draw(lengths=lengths, segments=segments)
    graph = torch.cuda.CUDAGraph()
    with forcing(variant):
        packed_split(packed_merge(a, b, **given), **given)
        with torch.cuda.graph(graph):
            x = packed_merge(a, b, **given)
            back, _ = packed_split(x, a_padding=1, **given)
    for _ in range(2):
        a.normal_()
        if lengths != "list":
            given["a_lengths"].copy_(given["a_lengths"].roll(1))
        graph.replay()
        assert torch.equal(x.cpu(), merged(a, b, **given)) and torch.equal(back[:-1], a) and not back[-1].any()


@pytest.mark.filterwarnings("ignore:there are no flags")
def test_a_graph_without_totals_is_refused_with_the_remedy():
    a, b, given = draw()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="pass a_total"):
        packed_merge(a + 1, b, given["a_lengths"], given["b_lengths"])


@pytest.mark.parametrize("variant", KERNELS)
def test_several_threads_on_their_own_streams(variant):
    calls, results = [draw() for _ in range(3)], {}

    def work(index):
        a, b, given = calls[index]
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = [packed_merge(a, b, **given) for _ in range(4)][-1].cpu()

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=[index]) for index in range(3)]
    with forcing(variant):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert all(torch.equal(results[index], merged(a, b, **given)) for index, (a, b, given) in enumerate(calls))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_are_the_baselines():
    def gradients(variant):
        with forcing(variant):
            return batched_gradients(packed_split(packed_merge(a, b, **given), **given)[1], (a, b))

    a, b, given = draw()
    a.requires_grad_(), b.requires_grad_()
    torch.testing.assert_close(gradients("vectors"), gradients("baseline"), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_what_a_kernel_cannot_do_is_left_to_the_baseline():
    a, b, given = draw()
    with forcing("vectors"):
        assert packed_merge.chosen(a.double(), b.double(), **given) == "baseline"
        assert packed_merge.chosen(a.cpu(), b.cpu(), **given) == "baseline"
        batched = torch.vmap(lambda a, b: packed_merge(a, b, **given))(a[None], b[None])
    assert torch.equal(batched[0].cpu(), merged(a, b, **given))
