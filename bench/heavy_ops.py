"""Times single ops beside ONNX Runtime on the CPU, at the sizes that people run them, with the same threads.

Each case is a function of a scale. From `--scales 1 10`, times and memory should grow as the job does.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import onnxruntime

import castiron
from cpu_peers import Feed
from measuring import checked_error, medians_in_turns, megabytes, print_markdown

Case = tuple[onnx.ModelProto, Feed]


def model(text: str, **weights: Any) -> onnx.ModelProto:
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]>{text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    return parsed


def r(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def i64(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def boxes(count: int, side: float, size: float) -> np.ndarray:
    corners = np.random.default_rng(0).random((count, 2), np.float32) * side
    return np.concatenate([corners, corners + size], 1)


def roi_align(scale: float) -> Case:
    regions = boxes(int(100 * scale), 20, 5)
    regions[0, 2:] += 100  # one large box among small ones
    return model("""g (float[1,64,h,w] x, float[n,4] r, int64[n] i) => (float[n,64,7,7] y) {
        y = RoiAlign<output_height=7, output_width=7, sampling_ratio=0>(x, r, i) }"""), {
        "x": r(1, 64, 128, 128),
        "r": regions,
        "i": np.zeros(len(regions), np.int64),
    }


def fold(scale: float) -> Case:
    rows = int(64 * scale)
    return model(
        "g (float[b,192,l] x) => (float[b,3,h,w] y) { y = Col2Im<strides=[4,4]>(x, s, k) }",
        s=i64([4 * rows + 4, 512]),
        k=i64([8, 8]),
    ), {"x": r(1, 192, rows * 127)}


def many_outputs(scale: float) -> Case:
    n = int(1000 * scale)
    outputs, names = ", ".join(f"float[1,k] y{i}" for i in range(n)), ", ".join(f"y{i}" for i in range(n))
    return model(f"g (float[{n},k] x) => ({outputs}) {{ {names} = Split<num_outputs={n}>(x) }}"), {
        "x": r(n, 16)
    }


def many_free_inputs(scale: float) -> Case:
    """Its compile time is what grows."""
    n = int(100 * scale)
    inputs, names = ", ".join(f"float[n{i},8] x{i}" for i in range(n)), ", ".join(f"x{i}" for i in range(n))
    return model(f"g ({inputs}) => (float[t,8] y) {{ y = Concat<axis=0>({names}) }}"), {
        f"x{i}": r(99, 8) for i in range(n)
    }


def edge_sums(scale: float) -> Case:
    nodes, edges = int(20000 * scale), int(200000 * scale)
    sources, targets = np.random.default_rng(0).integers(0, nodes, (2, edges))
    return model(
        """g (float[n,64] x, int64[e] s, int64[e,1] t) => (float[n,64] y) {
        m = Gather(x, s)  shape = Shape(m)  i = Expand(t, shape)
        y = ScatterElements<reduction="add">(x, i, m) }"""
    ), {"x": r(nodes, 64), "s": sources, "t": targets[:, None]}


def one(text: str, shape: tuple[int | list[int], ...], **weights: Any) -> Callable[[float], Case]:
    """A model of one input x, whose first axis of `shape` that is a list is scaled."""

    def make(scale: float) -> Case:
        return model(text, **weights), {
            "x": r(*[int(n[0] * scale) if isinstance(n, list) else n for n in shape])
        }

    return make


CASES: dict[str, Callable[[float], Case]] = {
    "roi_align": roi_align,
    "fold": fold,
    "many_outputs": many_outputs,
    "many_free_inputs": many_free_inputs,
    "audio_filter": one(
        "g (float[b,1,n] x) => (float[b,1,m] y) { y = Conv(x, k) }", (1, 1, [100000]), k=r(1, 1, 513)
    ),
    "blur": one(
        "g (float[n,3,h,w] x) => (float[n,3,a,b] y) { y = Conv<group=3>(x, k) }",
        (1, 3, [540], 960),
        k=r(3, 1, 5, 5),
    ),
    "conv3d": one(
        "g (float[b,16,d,h,w] x) => (float[b,16,d,h,w] y) { y = Conv<pads=[1,1,1,1,1,1]>(x, k) }",
        (1, 16, [24], 64, 64),
        k=r(16, 16, 3, 3, 3),
    ),
    "narrow_groups": one(
        "g (float[n,128,h,w] x) => (float[n,128,h,w] y) { y = Conv<group=32, pads=[1,1,1,1]>(x, k) }",
        ([4], 128, 56, 56),
        k=r(128, 4, 3, 3),
    ),
    "max_pool": one(
        "g (float[n,3,h,w] x) => (float[n,3,a,b] y) { y = MaxPool<kernel_shape=[3,3]>(x) }",
        (1, 3, [540], 960),
    ),
    "double_matmul": one(
        "g (float[b,1000] x) => (double[b,1000] y) { d = Cast<to=11>(x)  y = MatMul(d, w) }",
        ([100], 1000),
        w=r(1000, 1000).astype(np.float64),
    ),
    "dft": one("g (float[b,n,1] x) => (float[b,n,2] y) { y = DFT(x) }", ([2], 65536, 1)),
    "top_k": one(
        "g (float[b,n] x) => (float[b,10] y, int64[b,10] i) { y, i = TopK(x, k) }", ([50], 50000), k=i64([10])
    ),
    "routing": one(
        "g (float[b,64] x) => (float[b,8] y, int64[b,8] i) { y, i = TopK(x, k) }", ([16384], 64), k=i64([8])
    ),
    "sort": one(
        "g (float[b,n] x) => (float[b,n] y, int64[b,n] i) { y, i = TopK(x, k) }",
        ([4], 128256),
        k=i64([128256]),
    ),
    "cumsum": one("g (float[b,n] x) => (float[b,n] y) { y = CumSum(x, a) }", ([8], 128256), a=i64(1)),
    "edge_sums": edge_sums,
    "non_zero": one(
        "g (float[a,b] x) => (int64[2,k] y) { m = Greater(x, t)  y = NonZero(m) }",
        ([1000], 4000),
        t=np.float32(3),
    ),
    "grid_sample": one(
        "g (float[n,h,w,2] x) => (float[n,32,h,w] y) { g = Tanh(x)  y = GridSample(image, g) }",
        (1, [128], 128, 2),
        image=r(1, 32, 128, 128),
    ),
    "suppression": one(
        "g (float[1,c,25200] x) => (int64[k,3] y) { y = NonMaxSuppression(b, x, most, iou) }",
        (1, [20], 25200),
        b=boxes(25200, 2000, 40)[None],
        most=i64([100]),
        iou=np.float32([0.5]),
    ),
}


def milliseconds(call: Callable[[], object], threads: int) -> float:
    """The median of the calls that fit in 50 ms. One thread is timed by its CPU time."""
    clock = time.process_time if threads == 1 else time.perf_counter
    # ONNX Runtime's workers spin for a while after a run, and would take a core from whoever comes next.
    time.sleep(0 if threads == 1 else 0.1)
    times: list[float] = []
    while sum(times) < 0.05:
        start = clock()
        call()
        times.append(clock() - start)
    return statistics.median_low(times) * 1e3


def memory_added(name: str, scale: float, threads: int) -> float:
    """In a new process: the most that compiling and a call add, in MB. That includes the results."""
    graph, feed = CASES[name](scale)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = megabytes("VmRSS")
    castiron.compile(graph, device="cpu", threads=threads).run(feed)
    return megabytes("VmHWM") - before


def measure(name: str, scale: float, arguments: argparse.Namespace) -> tuple[float, dict[str, str]]:
    """The speed-up, and the table's row."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        memory = pool.apply(memory_added, (name, scale, arguments.threads))
    graph, feed = CASES[name](scale)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    start = time.perf_counter()
    engine = castiron.compile(graph, device="cpu", threads=arguments.threads)
    results = engine.run(feed)
    first_result_s = time.perf_counter() - start
    error = 0.0
    for result, expected in zip(results.values(), session.run(None, feed), strict=True):
        error = max(error, checked_error(result, expected, 1e-4 if expected.dtype.kind == "f" else 0, name))
    calls = partial(engine.run, feed), partial(session.run, None, feed)
    ours, peer = medians_in_turns(
        [partial(milliseconds, call, arguments.threads) for call in calls], arguments.rounds
    )
    return peer / ours, {
        "Case": name,
        "Scale": f"{scale:g}",
        "Castiron, ms": f"{ours:.2f}",
        "ONNX Runtime, ms": f"{peer:.2f}",
        "Speed-up": f"{peer / ours:.2f}x",
        "Error": f"{error:.1e}",
        "To first result, s": f"{first_result_s:.3f}",
        "Memory, MB": f"{memory:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--scales", nargs="+", type=float, default=[1])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{arguments.threads} threads, ONNX Runtime {onnxruntime.__version__}\n")
    for scale in arguments.scales:
        speed_ups, lines = zip(*(measure(name, scale, arguments) for name in arguments.cases), strict=True)
        mean = statistics.geometric_mean(speed_ups)
        print_markdown([*lines, {"Case": "**geometric mean**", "Speed-up": f"**{mean:.2f}x**"}])


if __name__ == "__main__":
    main()
