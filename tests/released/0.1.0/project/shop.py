# A user's ops and probes, as written against this release. Their flags name a hash of this file, so it never changes.
# ruff: noqa
# fmt: off
import time

import torch

import kernelgate


def taking(milliseconds, result):
    time.sleep(milliseconds / 1e3)
    return result


def inputs(device, rows):
    return (torch.randn(rows, 8, device=device),)


@kernelgate.op(cases=[{"rows": 4}], edge_cases=[{"rows": 1}], inputs=inputs, bytes=lambda rows: 64 * rows)
def double(x):
    return taking(12, x * 2)


@double.variant("added", requires=["shop.adds"], accepts=lambda x: x.ndim == 2)
def double_added(x):
    return taking(4, x + x)


@double.variant("squared")
def double_squared(x):
    return x * x


@kernelgate.op(cases=[{"rows": 4}], inputs=inputs)
def negate(x):
    return taking(12, -x)


@negate.variant("subtracted")
def negate_subtracted(x):
    return taking(4, 0 - x)


def adds(device):
    assert (torch.ones(2, device=device) + 1).tolist() == [2, 2]


def needs_a_gpu(device):
    raise NotImplementedError("it needs a GPU")
