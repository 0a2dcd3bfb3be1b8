"""Grouped matmuls, and the counting that routes tokens to them."""

import pytest
import torch
import torch.nn.functional as F

import castiron
from tests.pytorch.checking import Fn, assert_same, check, moved, place_of
from tests.support.devices import DEVICES, TUNED_DEVICES, needs_wgmma

# A row at a time, one tile for each group, and several tiles; some with empty groups, or rows after the last.
COUNTS = [
    (1, 0, 1, 0),
    (0, 0, 0, 1),
    (3, 0, 9, 5),
    (0, 32, 0, 0),
    (33, 0, 0, 0),
    (1, 70, 0, 130),
    (40, 41, 39, 64),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_grouped_rows_meet_their_own_matrices(is_transposed, device):
    weights = torch.randn(4, 8, 8)
    model = Fn(lambda m, x, ends: F.grouped_mm(x, m.w.mT if is_transposed else m.w, offs=ends), w=weights)
    calls = [
        (torch.randn(sum(own) + i % 2, 8), torch.tensor(own).cumsum(0).int()) for i, own in enumerate(COUNTS)
    ]
    engine = castiron.compile(
        model.to(place_of(device)), moved(calls[2], device), device=device, fallback=False
    )
    for (x, ends), own in zip(calls, COUNTS, strict=True):
        *parts, rest = x.split([*own, len(x) - sum(own)])
        products = [part @ (w.T if is_transposed else w) for part, w in zip(parts, weights, strict=True)]
        assert_same(engine(*moved((x, ends), device)).cpu(), torch.cat([*products, torch.zeros_like(rest)]))


@needs_wgmma
@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize(("groups", "depth", "width"), [(4, 72, 96), (70, 512, 768), (8, 1024, 416)])
def test_grouped_halves_take_one_kernel(groups, depth, width, tune):
    model = Fn(lambda m, x, ends: F.grouped_mm(x, m.w.mT, offs=ends), w=torch.randn(groups, width, depth))
    model = model.cuda().bfloat16()
    engine = None
    for most in (40, 2, 900):
        counts = torch.randint(most, (groups,)) * (torch.arange(groups) % 3 != 1) + (
            torch.arange(groups) == 2
        )
        x, ends = torch.randn(int(counts.sum()) + 3, depth).cuda().bfloat16(), counts.cumsum(0).int().cuda()
        engine = engine or castiron.compile(model, (x, ends), fallback=False, tune=tune)
        *parts, rest = x.float().split([*counts.tolist(), 3])
        products = [part @ w.float().T for part, w in zip(parts, model.w, strict=True)]
        expected = torch.cat([*products, rest.new_zeros(3, width)])
        assert_same(engine(x, ends).float(), expected, rtol=2**-8, atol=1e-3)
    assert engine.report.kernel_kinds["grouped_matmul"] == 1
    engine(x, ends.flip(0) - 50)  # which means nothing, but must stay within its tensors
    engine.synchronize()


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_histc_counts_what_lies_within_its_bounds(device):
    calls = [(torch.randn(n, 3),) for n in (9, 1, 200)] + [(torch.ones(2, 3),)]
    check(lambda x: (x.histc(5, -1, 1), x.histc(7)), calls, device)
