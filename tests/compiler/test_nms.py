"""Non-maximum suppression of more boxes than one tile or one warp holds."""

import numpy as np
import pytest

import castiron
from tests.support.devices import DEVICES, TUNED_DEVICES, assert_one_engine_matches
from tests.support.graphs.building import f32, i64, model

UNLIMITED = 2**63 - 1


def scattered(batch, classes, count, field):
    """Scores tie often, and corners come in either order."""
    random = np.random.default_rng(count)
    corners = random.integers(0, field, (batch, count, 2))
    sides = random.integers(4, 12, (batch, count, 2)) * random.choice([-1, 1], (batch, count, 2))
    return {
        "boxes": f32(np.concatenate([corners, corners + sides], 2)),
        "scores": f32(random.integers(-50, 200, (batch, classes, count)) / 200),
    }


def suppression(limit, overlap=0.37):
    text = """g (float[B,N,4] boxes, float[B,C,N] scores) => (int64[?,3] kept) {
        kept = NonMaxSuppression(boxes, scores, limit, overlap, least) }"""
    return model(text, limit=i64([limit]), overlap=f32([overlap]), least=f32([0]))


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("limit", [0, 1, 33, 700, UNLIMITED])
def test_sparse_and_crowded_lists(limit, device):
    sizes = [(1, 1, 5000, 300), (2, 3, 1025, 20), (3, 2, 31, 9), (1, 1, 9000, 30), (2, 2, 1, 5), (1, 2, 0, 5)]
    assert_one_engine_matches(suppression(limit), [scattered(*size) for size in sizes], device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_box_that_was_removed_removes_no_other(device):
    count = 1100
    left = np.arange(count)[:, None]
    feed = {"boxes": f32([left * [0, 1, 0, 1] + [0, 0, 1, 3]]), "scores": f32([[np.arange(count, 0, -1)]])}
    kept = castiron.compile(suppression(UNLIMITED), device=device).run(feed)["kept"]
    assert kept[:, 2].tolist() == list(range(0, count, 2))


@pytest.mark.parametrize("device", DEVICES)
def test_limits_and_thresholds_may_come_with_the_call(device):
    text = """g (float[B,N,4] boxes, float[B,C,N] scores, int64[1] limit, float[1] overlap, float[1] least)
        => (int64[?,3] kept) { kept = NonMaxSuppression(boxes, scores, limit, overlap, least) }"""
    settings = [(5, 0.3, 0), (60, 0.1, 0.5), (UNLIMITED, 0.9, -1), (0, 0.3, 0), (-3, 0.3, 0), (9, 0.3, 2)]
    feeds = [
        scattered(2, 2, 70, 20) | {"limit": i64([limit]), "overlap": f32([overlap]), "least": f32([least])}
        for limit, overlap, least in settings
    ]
    assert_one_engine_matches(model(text), feeds, device)


@pytest.mark.parametrize("device", DEVICES)
def test_without_a_least_score_only_nan_takes_no_part(device):
    text = """g (float[1,N,4] boxes, float[1,1,N] scores) => (int64[?,3] kept) {
        kept = NonMaxSuppression(boxes, scores, limit) }"""
    engine = castiron.compile(model(text, limit=i64([9])), device=device)
    apart = f32([np.arange(5)[:, None] * 2 + [0, 0, 1, 1]])
    assert engine(apart, f32([[[-np.inf, -0.0, np.nan, 0.0, np.inf]]]))[:, 2].tolist() == [4, 1, 3, 0]
