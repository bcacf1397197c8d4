"""The variants of `copy` and `transpose`, forced on, on a real GPU. Inputs are random bits, so NaNs are among them."""

import contextlib
import math
import random
import threading

import pytest
import torch

import kernelgate
from kernelgate.kernels import copy, transpose
from kernelgate.trials import correctness

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

WIDTHS = [torch.bfloat16, torch.float32]
EVEN, BOXED = [(64, 64), (3, 72, 200), (2, 1, 264, 136)], [(3, 128, 256), (2, 520, 128), (128, 584)]
SHAPES = {
    **dict.fromkeys(("scalar", "padded", "swizzled", "cp_async"), EVEN),
    **dict.fromkeys(("tma_32b", "tma_64b", "tma_128b"), BOXED),
    "shifted": [(65, 67), (3, 127, 129), (2, 128, 65), (2, 129, 64), (250, 131), (2, 120, 67)],
    "fitted": [(300, 7, 9), (2, 9001, 3), (2, 2, 8200), (2, 256), (129, 2, 2), (2, 63, 300), (2, 8192, 2)],
}
ALIGNED = ["scalar", "vector", "unrolled", "cp_async", "bulk", "persisting"]
# One call for each way to launch: the op, the variant, and the input's shape.
CALLS = [
    (transpose, "swizzled", (2, 136, 200)),
    (transpose, "tma_128b", (2, 128, 256)),
    (transpose, "shifted", (2, 131, 67)),
    (transpose, "fitted", (2, 999, 3)),
    (copy, "vector", (2, 33, 65)),
    (copy, "persisting", (2, 513, 515)),
]
each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call[1])


def noise(shape, dtype=torch.bfloat16, offset=0):
    halves = (offset + math.prod(shape)) * dtype.itemsize // 2
    return torch.randint(-(2**15), 2**15, (halves,), dtype=torch.int16, device="cuda").view(dtype)[offset:].view(shape)


def assert_same_bits(out, expected):
    assert out.is_contiguous() and out.dtype == expected.dtype
    bits = {2: torch.int16, 4: torch.int32}[out.itemsize]
    assert torch.equal(out.detach().view(bits), expected.detach().view(bits))


def forced(op, variant, x):
    keywords = {"reused": True} if variant == "persisting" else {}
    with kernelgate.override({op.name: variant}):
        assert op.chosen(x, **keywords) == variant
        return op(x, **keywords)


def right(op, x):
    return x.mT if op is transpose else x


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("variant", SHAPES)
def test_transpose_keeps_every_bit(variant, dtype):
    for shape in SHAPES[variant]:
        x = noise(shape, dtype)
        assert_same_bits(forced(transpose, variant, x), x.mT)


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("variant", ALIGNED)
def test_copy_keeps_every_bit(variant, dtype):
    for shape in ((), (7,), (8,), (1024,), (1025,), (3, 4099)):
        x = noise(shape, dtype)
        assert_same_bits(forced(copy, variant, x), x)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_every_misalignment(dtype):
    for offset in range(1, 16 // dtype.itemsize):
        for count in (1, 16, 2051):
            x = noise((count,), dtype, offset)
            assert_same_bits(forced(copy, "shifted", x), x)
        for variant, shape in (("shifted", (2, 64, 72)), ("shifted", (67, 65)), ("fitted", (333, 5))):
            x = noise(shape, dtype, offset)
            assert_same_bits(forced(transpose, variant, x), x.mT)


def test_a_launcher_copes_with_an_address_that_a_trace_could_not_know():
    x = noise((128, 128), offset=1)
    for variant in ("swizzled", "cp_async", "tma_128b"):
        assert_same_bits(transpose.function(variant)(x), x.mT)
    for variant in ALIGNED:
        assert_same_bits(copy.function(variant)(x), x)


def test_copy_of_a_transposed_view():
    for x in (noise((2, 72, 136)), noise((65, 131), torch.float32), noise((64, 64), torch.float16, offset=1)):
        assert_same_bits(forced(copy, "transposed", x.mT), x.mT)


def test_a_large_number_of_random_shapes():
    rng = random.Random(0)
    for _ in range(600):
        shape = rng.randint(1, 4), *(round(2 ** rng.uniform(0, 11)) * rng.choice((1, 1, 8)) for _ in range(2))
        if math.prod(shape) < 2**24:
            x = noise(shape, rng.choice(WIDTHS), rng.choice((0, 0, rng.randrange(8))))
            for name in (name for name, variant in transpose.variants.items() if variant.accepts(x)):
                assert_same_bits(transpose.function(name)(x), x.mT)


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        *((variant, (65544, 32776)) for variant in ("scalar", "swizzled", "cp_async", "tma_128b")),
        ("shifted", (65539, 32771)),
        ("fitted", (2**29 + 9, 4)),
        ("fitted", (4, 2**29 + 9)),
        ("fitted", (2**25 + 9, 8, 8)),
    ],
)
@pytest.mark.usefixtures("room")
def test_transpose_past_two_billion_elements(variant, shape):
    x = noise(shape)
    assert_same_bits(forced(transpose, variant, x), x.mT)


@pytest.mark.usefixtures("room")
def test_copy_past_two_billion_elements():
    x = noise((2**31 + 4099,))
    for variant in ALIGNED[:-1]:
        assert_same_bits(forced(copy, variant, x), x)
    assert_same_bits(forced(copy, "shifted", x[1:]), x[1:])


def test_what_no_kernel_takes_is_left_to_the_baseline():
    x = torch.randn(128, 256, device="cuda")
    for op, variant in ((transpose, "swizzled"), (transpose, "fitted"), (copy, "vector")):
        with kernelgate.override({op.name: variant}):
            for given in (x[:0], x[:, ::2], x[:, :128], x[:1].expand(128, -1), x.double(), x.cpu()):
                assert op.chosen(given) == "baseline" and torch.equal(op(given), right(op, given))
            assert torch.equal(torch.vmap(op)(x[None])[0], right(op, x))


def test_only_a_caller_who_asks_gets_persistence_and_the_set_aside_stays():
    from kernelgate.kernels._copy.launchers import set_aside

    x = noise((2**19 + 3,))
    before = set_aside(x)
    with kernelgate.override({"memory.l2_persistence": True}):
        assert (copy.chosen(x), copy.chosen(x, reused=True)) == ("baseline", "persisting")
        assert_same_bits(copy(x, reused=True), x)
        assert copy.chosen(x[:999], reused=True) == "baseline"
    with kernelgate.override({"memory.l2_persistence": False}):
        assert copy.chosen(x, reused=True) == "baseline"
    assert set_aside(x) == before


def test_persistence_of_a_buffer_too_large_for_the_set_aside():
    from cuda.bindings import driver

    x = noise((torch.cuda.get_device_properties(0).L2_cache_size + 3,))
    assert_same_bits(forced(copy, "persisting", x), x)
    driver.cuCtxResetPersistingL2Cache()


@pytest.mark.parametrize("call", [call for call in CALLS if call[1] != "tma_128b"], ids=lambda call: call[1])
def test_gradients(call):
    op, variant, shape = call
    x = torch.randn(shape, device="cuda", requires_grad=True)
    (gradient,) = torch.autograd.grad(forced(op, variant, x).square().sum(), x, create_graph=True)
    assert torch.equal(gradient, 2 * x)
    assert torch.equal(torch.autograd.grad(gradient.sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.parametrize(
    ("compiler", "dynamic"),
    [("aot_eager", False), ("aot_eager", True), pytest.param("inductor", True, marks=pytest.mark.slow)],
)
@each_call
def test_variants_compile_as_one_graph(call, compiler, dynamic):
    op, variant, shape = call
    x = torch.randn(shape, device="cuda", requires_grad=variant != "tma_128b")
    keywords, graphs = {"reused": True} if variant == "persisting" else {}, []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch.compiler.reset()
    with kernelgate.override({"memory.l2_persistence": True} if keywords else {op.name: variant}):
        out = torch.compile(lambda x: op(x, **keywords), fullgraph=True, dynamic=dynamic, backend=backend)(x)
    assert torch.equal(out, right(op, x)) and repr(variant) in graphs[0]
    assert not x.requires_grad or torch.equal(torch.autograd.grad(out, x, out)[0], x)


@each_call
def test_variants_are_captured_in_a_cuda_graph(call):
    op, variant, shape = call
    x, graph = noise(shape), torch.cuda.CUDAGraph()
    forced(op, variant, x)
    with torch.cuda.graph(graph):
        out = forced(op, variant, x)
    x.copy_(noise(shape))
    graph.replay()
    assert_same_bits(out, right(op, x))


@each_call
def test_variants_run_in_a_new_thread_on_its_stream(call):
    op, variant, shape = call
    x, stream, results = noise(shape), torch.cuda.Stream(), []
    torch.cuda.synchronize()

    def work():
        results.append(op.function(variant)(x))  # before anything else has given the thread a context
        with torch.cuda.stream(stream):
            results.append(op.function(variant)(x))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    assert len(results) == 2
    for out in results:
        assert_same_bits(out, right(op, x))


@pytest.mark.parametrize("op", [copy, transpose], ids=lambda op: op.name)
def test_the_trial_finds_each_variant_right_on_edge_cases_and_large_ones(op):
    gpu, cases = torch.device("cuda:0"), [*op.spec.edge_cases, op.spec.cases[-1]]
    for variant in op.variants:
        found = [correctness.check(op, variant, case, gpu, contextlib.nullcontext) for case in cases]
        assert {result["status"] for result in found} - {"declined"} == {"right"}, (variant, found)
