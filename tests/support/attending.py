"""Attention written out from its definition, and inputs to compare it on."""

import torch
from torch.nn.functional import max_pool2d

from kernelgate.kernels._attention import flex, masks


def visible(q, keys, causal, window, documents):
    batch, queries = q.shape[0], q.shape[2]
    key = torch.arange(keys, device=q.device)
    position = torch.arange(keys - queries, keys, device=q.device)[:, None]
    seen = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=q.device)
    if causal:
        seen &= key <= position
    if window is not None:
        seen &= (key - position).abs() < window
    if documents is not None:
        ids = documents.expand(batch, keys)
        seen &= (ids[:, position] == ids[:, None, :])[:, None]
    return seen


def plain_attention(q, k, v, causal=False, window=None, documents=None, scale=None, lengths=None, key_mask=None):
    if lengths is not None:  # each sequence by itself, cut to its length
        batch, keys = len(q), k.shape[2]
        parts = []
        for at, length in enumerate(lengths.expand(batch).tolist()):
            one, filled = slice(at, at + 1), slice(max(length, 0))
            ids, seen = (x if x is None else x.expand(batch, keys)[one, filled] for x in (documents, key_mask))
            cut = q[one], k[one, :, filled], v[one, :, filled]
            parts.append(plain_attention(*cut, causal, window, ids, scale, None, seen))
        return torch.cat(parts)
    heads, width, seen = q.shape[1], q.shape[3], visible(q, k.shape[2], causal, window, documents)
    if key_mask is not None:
        key_mask = key_mask.expand(len(q), -1)
        seen &= key_mask[:, None, None]
        k, v = (x.masked_fill(~key_mask[:, None, :, None], 0) for x in (k, v))
    group = torch.arange(heads, device=q.device) * k.shape[1] // max(heads, 1)
    scores = q.double() @ k.double()[:, group].mT * (width**-0.5 if scale is None else scale)
    return (scores.masked_fill(~seen, -1e300).softmax(-1) * seen) @ v.double()[:, group]


def draw(queries, keys, *, batch=2, heads=4, groups=2, width=64, **options):
    return [torch.randn(batch, h, n, width, **options) for h, n in ((heads, queries), (groups, keys), (groups, keys))]


def ids_of(kind, batch, keys, device="cpu"):
    starts = torch.rand(batch, keys, device=device).argsort()[:, :2]
    ordered = torch.zeros(batch, keys, dtype=torch.int64, device=device).scatter_(1, starts, 1).cumsum(1)
    return {
        None: None,
        "ordered": ordered,
        "shared": ordered[0].int(),
        "huge": (1 - ordered) << 40,  # their low halves are all the same
        "in pieces": (torch.arange(keys, device=device) * 5 // keys % 2).expand(batch, keys),
        "shuffled": torch.randint(3, (keys, batch), device=device, dtype=torch.uint8).T,
    }[kind]


def static_cache(queries, keys, lengths, masked, **options):
    """q, k and v, and the cache's masks. Whatever these leave out holds NaN."""
    q, k, v = draw(queries, keys, **options)
    batch, device = len(q), q.device
    mask = {"key_mask": torch.rand(keys, batch, device=device).T < 0.7} if masked else {}
    is_read = mask.get("key_mask", torch.ones(batch, keys, dtype=torch.bool, device=device))
    if lengths is not None:
        mask["lengths"] = torch.tensor(lengths, device=device)
        is_read = is_read & (torch.arange(keys, device=device) < mask["lengths"].expand(batch)[:, None])
    for x in (k, v):
        x.detach().masked_fill_(~is_read[:, None, :, None], torch.nan)
    return (q, k, v), mask


def padded_cache(keys, **options):
    """Four sequences, whose masks leave a middle part, nothing, both ends, and the last key."""
    q, k, v = draw(1, keys, batch=4, groups=1, **options)
    seen = torch.zeros(4, keys, dtype=torch.bool, device=q.device)
    seen[0, 37:-5] = seen[2, :3] = seen[2, -70:] = seen[3, -1] = True
    return (q, *(x.masked_fill(~seen[:, None, :, None], torch.nan) for x in (k, v))), {"key_mask": seen}


# Queries, keys, lengths, whether there is a key mask, causal, window.
CACHES = [
    (1, 700, [700, 301], False, True, None),
    (1, 700, 513, True, True, 300),
    (1, 40, [0, 1], False, False, None),
    (3, 300, [2, 10**12], True, True, None),
    (5, 300, [-4, 290], False, False, 3),
    (2, 90, None, True, False, 10**10),
]


def assert_attends(function, q, k, v, **mask):
    """In the output, and in each gradient that is asked for."""
    got, expected = [function(q, k, v, **mask)], [plain_attention(q, k, v, **mask)]
    assert got[0].dtype == q.dtype
    if wanted := [x for x in (q, k, v) if x.requires_grad]:
        weights = torch.randn_like(got[0])
        got += torch.autograd.grad(got[0], wanted, weights)
        expected += torch.autograd.grad(expected[0], wanted, weights.double())
    error = max(3 * torch.finfo(q.dtype).eps, 1e-5)
    for mine, right in zip(got, expected, strict=True):
        torch.testing.assert_close(mine.double(), right.double(), rtol=error, atol=error * (2 if wanted else 1))


def assert_block_lists(q, keys, causal, window, documents, rows):
    """Each block with something to see is listed once, and as full only if all of it is seen. Gives the surplus."""
    call = masks.Call(q, q.new_empty(1, 1, keys, 1), q, causal, window, documents)
    mask = flex.build_mask(q.device, call.ids(), len(q), q.shape[2], keys, *call.band(), rows)
    seen, surplus = visible(q, keys, causal, window, documents)[: len(mask[0])].float(), 0
    some, hidden = (max_pool2d(x, (rows, flex.BLOCK), ceil_mode=True).bool() for x in (seen, 1 - seen))

    def times_listed(counts, indices):
        listed = torch.arange(indices.shape[-1], device=q.device) < counts[..., None]
        return torch.zeros_like(indices).scatter_add(-1, indices.long(), listed.int())

    for edge, full in [
        (times_listed(*mask[0:2]), times_listed(*mask[2:4])),
        (times_listed(*mask[4:6]).mT, times_listed(*mask[6:8]).mT),
    ]:
        assert (edge + full)[some].eq(1).all() and not full[hidden].any()
        surplus += int(edge[~some].sum() + edge[~hidden].sum())
    return surplus
