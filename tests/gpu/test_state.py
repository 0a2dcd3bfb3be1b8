"""Sessions with tensors on the GPU: one graph for each call, streams, and when a call waits."""

import collections

import numpy as np
import pytest

import castiron
from models.streaming import silero_vad
from tests.support.devices import needs_gpu
from tests.support.graphs.building import model

pytestmark = needs_gpu
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_call_of_silero_vad_replays_one_graph_and_allocates_nothing(place):
    session = castiron.compile(silero_vad(), states={"state": "stateN"}, device="cuda").session()
    feed = {"input": torch.randn(1, 576, device=place), "sr": np.array(16000)}
    out = {"output": torch.empty(1, 1, device=place)}
    for _ in range(6):
        session.run(feed, out)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(10):
            session.run(feed, out)
        session.synchronize()
    events = profiler.profiler.kineto_results.events()
    # The kernels of one graph launch share its id.
    launches = collections.Counter(event.correlation_id() for event in events if event.name() == "kernel")
    assert len(launches) == 10 and min(launches.values()) > 5
    assert not [event.name() for event in events if "Alloc" in event.name()]


def test_a_refit_keeps_the_captured_graph():
    layers = (
        torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).cuda().eval().requires_grad_(False)
    )
    x, out = torch.randn(8, 64, device="cuda"), torch.empty(8, 64, device="cuda")
    engine = castiron.compile(layers, (x,), device="cuda")
    feed, outputs = {engine.inputs[0].name: x}, {engine.outputs[0].name: out}
    for _ in range(6):
        engine.run(feed, outputs)
    layers[0].weight.neg_()
    engine.refit(layers)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        engine.run(feed, outputs)
        engine.synchronize()
    events = profiler.profiler.kineto_results.events()
    launches = collections.Counter(event.correlation_id() for event in events if event.name() == "kernel")
    assert len(launches) == 1 and min(launches.values()) >= 4
    assert not [event.name() for event in events if "Capture" in event.name()]
    torch.testing.assert_close(out, layers(x))


def test_calls_on_other_streams_keep_their_order_and_do_not_wait():
    source = model("""g (float[n] h, float[n] x) => (float[n] next, float[n] y) {
        doubled = Add(h, h)
        next = Add(doubled, x)
        y = Neg(next)
    }""")
    session = castiron.compile(source, states={"h": "next"}, device="cuda").session()
    zeros, ones = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda")
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    threes = ones * 3
    for stream in (None, slow, quick) * 2:
        session.run({"x": zeros}, stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(10**9)
        session(ones)
    assert not slow.query()
    session.run({"x": threes}, stream=quick)
    assert session.state["h"].tolist() == [5] * 8


def test_tuning_leaves_a_cache_as_it_is(tmp_path):
    source = model("""g (float[9,8] cache, int64[N,1] rows, float[N,8] x) => (float[9,8] next, float[1,1] y) {
        next = ScatterND(cache, rows, x)
        y = ReduceSum(next)
    }""")
    options = {"states": {"cache": "next"}, "device": "cuda", "tune": True, "cache_dir": tmp_path}
    session, expected = castiron.compile(source, **options).session(), np.zeros((9, 8), np.float32)
    for rows in ([0], [3, 4], [5, 6, 8]):
        expected[rows] = x = np.full((len(rows), 8), len(rows), np.float32)
        assert session(np.array(rows)[:, None], x) == expected.sum()
