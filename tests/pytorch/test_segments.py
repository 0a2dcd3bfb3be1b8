"""Embedding bags and message passing, which read their rows in place."""

import pytest
import torch
import torch.nn.functional as F

import castiron
from tests.pytorch.checking import check, moved
from tests.support.devices import DEVICES, TUNED_DEVICES

HALF = {"rtol": 2e-3, "atol": 2e-3}


def bags(*offsets, count, width=12):
    return torch.randn(30, width), torch.randint(0, 30, (count,)), torch.tensor(offsets)


def every_mode(table, indices, offsets):
    return (
        F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=indices / 30),
        F.embedding_bag(indices, table, offsets, mode="mean", padding_idx=4),
        F.embedding_bag(indices, table, offsets, mode="max", padding_idx=7),
        F.embedding_bag(indices, table, offsets, mode="mean"),
        F.embedding_bag(indices, table, offsets, mode="max"),
        F.embedding_bag(
            indices,
            table,
            F.pad(offsets, (0, 1), value=indices.shape[0]),
            mode="mean",
            include_last_offset=True,
        ),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_bags_may_be_empty_long_or_padded(device):
    calls = [bags(0, 0, 3, 3, 20, count=20), bags(0, 9, 700, count=705), bags(*range(0, 90, 2), count=400)]
    check(every_mode, calls, device, {"rtol": 1e-4, "atol": 1e-4})


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_matrix_of_indices_needs_no_scan(dtype, device):
    table = torch.randn(30, 16).to(dtype)
    calls = [(table, torch.randint(0, 30, (rows, 5))) for rows in (3, 70)]
    engine = check(lambda table, ids: F.embedding_bag(ids, table, mode="sum"), calls, device, HALF)
    assert "scan" not in engine.report.kernel_kinds


@pytest.mark.parametrize("device", DEVICES)
def test_bad_indices_and_offsets_raise(device):
    def last_offset_ends(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode="sum", include_last_offset=True)

    table, indices, offsets = bags(0, 2, 6, count=6)
    engine = check(last_offset_ends, [(table, indices, offsets)], device)
    for bad, size in [
        ((indices + 30, offsets), 30),
        ((indices - 30, offsets), 30),
        ((indices, offsets + 1), 7),
    ]:
        with pytest.raises(castiron.InputError, match=f"out of range for an axis of size {size}"):
            engine(*moved((table, *bad), device))
            engine.synchronize()


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("spelling", ["index_add", "scatter_add"])
def test_messages_are_summed_without_being_stored(spelling, device):
    def propagate(x, sources, targets, weights):
        messages = x[sources] * weights[:, None, None]
        if spelling == "index_add":
            return torch.zeros_like(x).index_add(0, targets, messages)
        return torch.zeros_like(x).scatter_add(0, targets[:, None, None].expand_as(messages), messages)

    def graph(nodes, edges):
        return torch.randn(nodes, 2, 4), *torch.randint(0, nodes, (2, edges)), torch.randn(edges)

    engine = check(propagate, [graph(11, 50), graph(300, 5000)], device)
    (core,) = engine._executor.cores()
    assert engine.report.kernel_kinds["segment_reduce"] == 1
    assert not any("mul" in kernel.origins for kernel in core.compiled.kernels())
    x, sources, targets, weights = graph(11, 50)
    with pytest.raises(castiron.InputError, match=r"out of range for an axis of size 11, in node 'index'"):
        engine(*moved((x, sources + 11, targets, weights), device))
        engine.synchronize()


@pytest.mark.parametrize("device", DEVICES)
def test_a_mean_refuses_offsets_that_descend(device):
    table, indices, offsets = bags(0, 1, 3, count=6)
    engine = check(lambda t, i, o: F.embedding_bag(i, t, o, mode="mean"), [(table, indices, offsets)], device)
    with pytest.raises(castiron.InputError, match="out of range"):
        engine(table.numpy(), indices.numpy(), offsets[[0, 2, 1]].numpy())
