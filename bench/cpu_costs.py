"""What a CPU engine costs besides its kernels: loading, memory, compiling, a call, idling, and company."""

import argparse
import multiprocessing
import os
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import castiron
from cpu_models import ZOO, feed_of, files_of
from cpu_peers import LOADERS
from measuring import medians_in_turns, megabytes

THREADS = len(os.sched_getaffinity(0))


def first_result(runtime: str, name: str, path: Path) -> tuple[float, float, float]:
    """In a new process: the seconds, the most memory that it added, and what the engine holds afterwards."""
    feed = feed_of(name, 1)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    resident, private = megabytes("VmRSS"), megabytes("RssAnon")
    start = time.perf_counter()
    run = LOADERS[runtime](path, THREADS, feed)
    run(feed)
    return time.perf_counter() - start, megabytes("VmHWM") - resident, megabytes("RssAnon") - private


def loading(arguments: argparse.Namespace) -> None:
    print(
        "| Model | File, MB | Castiron, s | ONNX Runtime, s | Peak, MB | Held, MB | ONNX Runtime's peak, MB |"
    )
    print("|---" * 7 + "|")
    totals = np.zeros(2)
    for name, path in files_of(list(ZOO), arguments.folder, arguments.exporter).items():
        samples = []
        for runtime in ("castiron", "onnxruntime") * 3:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                samples.append(pool.submit(first_result, runtime, name, path).result())
        ours, peer = np.median(samples[::2], axis=0), np.median(samples[1::2], axis=0)
        totals += ours[0], peer[0]
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) * 1e-6
        memory = f"{ours[1]:.0f} | {ours[2]:.0f} | {peer[1]:.0f}"
        print(f"| {name} | {size:.0f} | {ours[0]:.2f} | {peer[0]:.2f} | {memory} |")
    print(f"| **all** | | **{totals[0]:.2f}** | **{totals[1]:.2f}** | | | |\n")


def model_of(nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto]) -> bytes:
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 16])
        for name in ("x", nodes[-1].output[0])
    )
    graph = onnx.helper.make_graph(nodes, "graph", [x], [y], weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def deep_model(kind: str, count: int) -> bytes:
    """Of `count` nodes: residual layers, one pointwise chain, or branches that all read the input."""
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(op: str, *inputs: str) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"v{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def weight(*shape: int) -> str:
        weights.append(
            onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), f"w{len(weights)}")
        )
        return str(weights[-1].name)

    last, branches = "x", []
    while len(nodes) + len(branches) < count:
        if kind == "layers":
            hidden = add("Relu", add("Add", add("MatMul", last, weight(16, 16)), weight(16)))
            last = add("LayerNormalization", add("Add", hidden, last), weight(16))
        elif kind == "chain":
            last = add("Tanh", add("Add", last, weight(16)))
        else:
            branches.append(add("Softmax", add("MatMul", "x", weight(16, 16))))
    for branch in branches:
        last = add("Add", last, branch)
    return model_of(nodes, weights)


def compiling(_arguments: argparse.Namespace) -> None:
    feed = {"x": np.ones((2, 16), np.float32)}
    for kind in ("layers", "chain", "branches"):
        seconds = []
        for model in (deep_model(kind, 2000), deep_model(kind, 20000)):
            start = time.process_time()
            castiron.compile(model, device="cpu", threads=1).run(feed)
            seconds.append(time.process_time() - start)
        small, large = seconds
        print(f"{kind}: {small:.2f} s for 2,000 nodes, {large:.2f} s for 20,000 ({large / small:.1f}x)")


def calling(_arguments: argparse.Namespace) -> None:
    model = model_of([onnx.helper.make_node("Relu", ["x"], ["y"])], [])
    engine = castiron.compile(model, device="cpu")
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    x = np.linspace(-1, 1, 16, dtype=np.float32)[None]
    feed = {"x": x}
    np.testing.assert_array_equal(engine(x), np.maximum(x, 0))
    calls = {
        "run": lambda: engine.run(feed),
        "call": lambda: engine(x),
        "ONNX Runtime": lambda: session.run(None, feed),
    }
    times = medians_in_turns([partial(timeit.timeit, call, number=1000) for call in calls.values()], 21)
    print(
        "one op:",
        ", ".join(f"{name} {seconds * 1e3:.2f} us" for name, seconds in zip(calls, times, strict=True)),
    )


def sharing(arguments: argparse.Namespace) -> None:
    paths = files_of(["resnet50", "minilm"], arguments.folder, arguments.exporter)
    first, second = (
        partial(castiron.compile(path, device="cpu").run, feed_of(name, 1)) for name, path in paths.items()
    )

    def seconds(*calls: Callable[[], object]) -> float:
        return sum(timeit.timeit(call, number=1) for call in calls)

    def at_once() -> float:
        start = time.perf_counter()
        for job in [pool.submit(seconds, *[first] * 2) for _ in range(2)]:
            job.result()
        return time.perf_counter() - start

    with ThreadPoolExecutor(2) as pool:
        timers = [
            partial(seconds, *[first] * 4),
            partial(seconds, *[second] * 4),
            partial(seconds, *[first, second] * 4),
            at_once,
        ]
        alone, other_alone, in_turn, together = medians_in_turns(timers, 7)
    print(f"two engines in turn take {in_turn / (alone + other_alone):.2f} of their times alone")
    print(
        f"two threads calling one engine take {together / alone:.2f} of one thread's time for the same calls"
    )
    idle = []
    for _ in range(3):
        first()
        start = time.process_time()
        time.sleep(0.3)
        idle.append(time.process_time() - start)
    print(f"in the 300 ms after a call, the process uses {statistics.median(idle) * 1e3:.2f} ms of CPU")


def main() -> None:
    parts = {part.__name__: part for part in (loading, compiling, sharing, calling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--exporter", default="dynamo", choices=["torchscript", "dynamo"])
    parser.add_argument(
        "--folder", type=Path, default=Path("build/bench-models"), help="keeps the exported files"
    )
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
