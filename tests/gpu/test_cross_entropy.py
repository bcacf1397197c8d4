"""The fused loss's variant, forced on, on a real GPU."""

import contextlib

import losses
import pytest
import torch

import kernelgate
from kernelgate.kernels._cross_entropy import cases, linear_cross_entropy
from kernelgate.trials import correctness

GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def _forced():
    torch.manual_seed(0)
    with kernelgate.override({"linear_cross_entropy": "chunked"}):
        assert linear_cross_entropy.chosen(**losses.small(GPU)) == "chunked"
        yield


@pytest.mark.parametrize("case", cases.EDGES, ids=str)
def test_trials_find_it_right_on_the_edge_cases(case):
    found = correctness.check(linear_cross_entropy, "chunked", case, GPU, contextlib.nullcontext)
    assert found["status"] == "right", found


def test_trials_find_it_right_on_the_large_cases(room):
    for case in cases.CASES:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = correctness.check(linear_cross_entropy, "chunked", case, GPU, contextlib.nullcontext)
        assert found["status"] == "right", (case, found)
        assert torch.cuda.max_memory_allocated() - before < 5 * 2**30, case


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_extreme_values(dtype):
    losses.extreme_values(linear_cross_entropy, GPU, dtype)


@pytest.mark.parametrize(
    "check",
    [losses.loss_scaling, losses.backward_passes, losses.second_derivative_with_tied_embeddings, losses.autocast],
)
def test_training(check):
    check(linear_cross_entropy, GPU)


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: linear_cross_entropy(**given), fullgraph=True)
    losses.assert_right(compiled, losses.small(GPU, "bfloat16", divisor="number", softcap=30.0))


@pytest.mark.parametrize("divisor", [None, "number", "tensor"])
def test_capture_in_a_cuda_graph_with_the_backward_pass(divisor):
    arguments, fresh = (losses.small(GPU, tokens=2100, divisor=divisor) for _ in range(2))

    def step(function, given):
        loss = function(**given)
        return loss.detach(), *torch.autograd.grad(3 * loss, (given["hidden"], given["weight"]))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(linear_cross_entropy, arguments)
    with torch.cuda.graph(graph, stream=stream):
        found = step(linear_cross_entropy, arguments)
    fresh["labels"][-50:] = -100
    for name in ("hidden", "weight", "labels"):
        arguments[name].detach().copy_(fresh[name].detach())
    graph.replay()
    graph.replay()
    torch.testing.assert_close(found, step(losses.baseline, fresh))


def test_a_large_number_of_chunks_costs_the_weights_gradient_no_precision():
    losses.assert_right(linear_cross_entropy, losses.small(GPU, "bfloat16", tokens=2**18))


def test_four_chunks_in_bf16_are_accurate_enough():
    losses.assert_right(linear_cross_entropy, cases.inputs(GPU, 8192, 256, 16000, "bfloat16"))


def test_a_large_call_holds_less_than_its_logits(room):
    arguments = cases.inputs(GPU, 8192, 256, 128256, "bfloat16")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear_cross_entropy(**arguments).backward()
    assert torch.cuda.max_memory_allocated() - before < 0.35 * 8192 * 128256 * 2


def test_a_weight_of_over_two_billion_elements(room):
    """Its last rows and their gradient lie past 2³¹. All other words have logits far below theirs."""
    width, words, used = 8192, 2**18 + 256, 256
    near = cases.inputs(GPU, 64, width, used, "bfloat16", ignored=0)
    with torch.no_grad():
        near["hidden"][:, 0] = 1
        weight = near["weight"].new_zeros(words, width)
        weight[:, 0], weight[-used:] = -1000, near["weight"]
    loss = linear_cross_entropy(near["hidden"], weight.requires_grad_(), near["labels"] + words - used)
    (gradient,) = torch.autograd.grad(3 * loss, weight)
    (expected,) = torch.autograd.grad(3 * (right := losses.baseline(**near)), near["weight"])
    torch.testing.assert_close(loss, right, rtol=2e-3, atol=0)
    assert (gradient[-used:] - expected).float().norm() < 0.02 * expected.float().norm()
    assert gradient[:-used].amax() == gradient[:-used].amin() == 0


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("words", [1001, 50257])
def test_the_row_kernel_alone(words, softcap):
    """With no product around it, since cuBLAS's kernels can crash racecheck."""
    losses.rows_alone(GPU, words, softcap)
