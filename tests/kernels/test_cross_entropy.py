"""The fused loss with no GPU: its baseline and buckets, and its variant compiled and interpreted."""

import itertools
import re

import losses
import pytest
import torch
from helpers import SUPPORT
from torch.nn import functional

from kernelgate.kernels._cross_entropy import cases, chunked, linear_cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

CPU = torch.device("cpu")


def tensors(dtype="float32"):
    arguments = losses.small(CPU, dtype)
    return arguments["hidden"], arguments["weight"], arguments["labels"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_baseline_is_torchs_loss_on_fp32_logits(dtype):
    hidden, weight, labels = tensors(dtype)
    logits = (hidden @ weight.T).float()
    found = linear_cross_entropy(hidden.view(2, 3, -1), weight, labels.view(2, 3))
    torch.testing.assert_close(found, functional.cross_entropy(logits, labels))
    total = functional.cross_entropy(2 * (logits / 2).tanh(), labels, reduction="sum")
    for divisor in (8, 8.0, torch.tensor([8])):
        torch.testing.assert_close(linear_cross_entropy(hidden, weight, labels, softcap=2, divisor=divisor), total / 8)


def test_with_every_label_ignored_the_mean_is_nan_as_in_torch_and_the_gradients_are_zero():
    hidden, weight, labels = tensors()
    loss = linear_cross_entropy(hidden, weight, labels.fill_(3), ignore_index=3)
    assert loss.isnan() and not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, weight)))
    assert linear_cross_entropy(hidden, weight, labels, ignore_index=3, divisor=5) == 0
    assert linear_cross_entropy(hidden[:0], weight, labels[:0], divisor=5) == 0


@pytest.mark.parametrize("label", [-100, -1, 300])
def test_a_label_out_of_range_gives_nan(label):
    hidden, weight, labels = tensors()
    loss = linear_cross_entropy(hidden, weight, labels.fill_(1).index_fill(0, torch.tensor(2), label), ignore_index=0)
    assert loss.isnan() and torch.autograd.grad(loss, weight)[0].isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"weight": torch.zeros(16, 300)}, ValueError, r"not \[6, 16\] and \[16, 300\]"),
        ({"weight": torch.zeros(0, 16)}, ValueError, "with some words"),
        ({"weight": torch.zeros(300, 16).half()}, TypeError, "not torch.float32 and torch.float16"),
        ({"labels": torch.zeros(6)}, TypeError, "labels must be int64"),
        ({"labels": torch.zeros(2, 3).long()}, ValueError, r"shape \[6\], and have \[2, 3\]"),
        ({"labels": torch.zeros(6, device="meta").long()}, ValueError, "labels must be on hidden's device"),
        ({"divisor": torch.ones((), device="meta")}, ValueError, "divisor must be on hidden's device"),
        ({"divisor": torch.ones(2)}, ValueError, "one real number"),
        ({"divisor": "mean"}, TypeError, "divisor must be None"),
        ({"softcap": 0}, ValueError, "softcap must"),
        ({"ignore_index": None}, TypeError, "ignore_index must"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**losses.small(CPU) | change)


def test_the_op_traces_as_one_graph():
    losses.compiling(linear_cross_entropy, CPU, "eager")


def test_models_that_gave_no_case_fall_in_buckets_that_have_one():
    def bucket(**case):
        return linear_cross_entropy.bucket(**cases.inputs("meta", **case))

    known = {bucket(**case) for case in cases.CASES}
    models = (4096, 128256), (3584, 152064), (2304, 256000)
    for (width, words), dtype, train in itertools.product(models, ("bfloat16", "float16"), ("both", "hidden", "none")):
        assert bucket(tokens=2048, width=width, words=words, dtype=dtype, train=train, softcap=30.0) in known
    assert bucket(tokens=256, width=4096, words=128256, dtype="bfloat16") not in known


def test_fill_makes_a_recorded_call_valid():
    arguments = losses.small(CPU, divisor="tensor")
    arguments["labels"].zero_(), arguments["divisor"].zero_()
    cases.fill(**arguments)
    assert linear_cross_entropy(**arguments).isfinite() and arguments["labels"].any()


def test_chunks_stay_within_their_budget_and_many_are_summed_in_fp32():
    for tokens, words in itertools.product(
        (1, 2047, 2048, 4097, 8192, 8193, 16384, 16385, 100_000), (1001, 128256, 262144)
    ):
        step = chunked.chunk_tokens(tokens, words, 2)
        assert step * words * 2 <= chunked.CHUNK_BYTES and (step < tokens or tokens < 2048)
        hidden, weight = (torch.empty(rows, 8, dtype=torch.bfloat16, device="meta") for rows in (tokens, words))
        is_wide = chunked.new_gradients(hidden, weight, True, True)[1].dtype == torch.float32
        assert is_wide == (tokens > chunked.NARROW_CHUNKS * step)
    assert chunked.chunk_tokens(8192, 128256, 2) == 2048


def test_the_variant_in_the_interpreter(project):
    program = f"import sys; sys.path.append({str(SUPPORT)!r}); import interpreted_cross_entropy"
    assert project.python(program, TRITON_INTERPRET="1").stdout == "right\n"


def test_an_odd_vocabulary_is_read_and_written_in_whole_vectors(compile_for):
    kernels, logits = compile_for(90), torch.empty(2, 50304, dtype=torch.bfloat16)[:, :50257]
    chunked.row_losses(logits, torch.zeros(2).long(), torch.zeros(2), torch.ones(()), -100, 30.0, True)
    kernel = kernels["cross_entropy_rows"]
    assert "ld.global.v4" in kernel.asm["ptx"] and re.search(r"st\.global\S*\.v4", kernel.asm["ptx"])
    assert kernel.metadata.shared <= 99 * 1024  # what the smallest GPUs have
