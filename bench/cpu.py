"""Times Castiron and ONNX Runtime on the zoo, in float32, with the same file and the same threads."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnxruntime

import castiron
import zoo
from measuring import Row, checked_error, medians_in_turns, print_table


def milliseconds(call: Callable[[], object]) -> float:
    # ONNX Runtime's workers spin for a while after a run, and would take a core from whoever comes next.
    time.sleep(0.2)
    call()
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure(name: str, path: Path, batches: list[int], threads: int) -> Iterator[Row]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    start = time.perf_counter()
    engine = castiron.compile(path, device="cpu", threads=threads)
    compile_s = time.perf_counter() - start
    for batch in batches:
        feed = {key: x.numpy() for key, x in zip(zoo.input_names(name), zoo.inputs(name, batch), strict=True)}
        start = time.perf_counter()
        result = engine(**feed)
        first_s = time.perf_counter() - start
        error = checked_error(result, session.run(None, feed)[0], 1e-4, name)
        timers = [
            lambda feed=feed: milliseconds(lambda: engine.run(feed)),
            lambda feed=feed: milliseconds(lambda: session.run(None, feed)),
        ]
        ours, peer = medians_in_turns(timers, rounds=7)
        yield Row(name, batch, ours, peer, error, compile_s + first_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(zoo.MODELS), choices=[*zoo.MODELS, *zoo.OTHERS])
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--exporter", default="dynamo", choices=["torchscript", "dynamo"])
    arguments = parser.parse_args()
    rows: list[Row] = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            path = zoo.export(name, zoo.build(name), Path(folder, "model.onnx"), arguments.exporter)
            rows += measure(name, path, arguments.batches, arguments.threads)
    print(f"float32, {arguments.threads} threads, ONNX Runtime {onnxruntime.__version__}\n")
    print_table(rows, "ONNX Runtime")


if __name__ == "__main__":
    main()
