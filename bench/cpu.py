"""Times Castiron and its peers on the CPU, in float32, with the same file and the same threads."""

import argparse
import importlib.metadata
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from cpu_models import OTHERS, ZOO, feed_of, files_of
from cpu_peers import LOADERS, Feed, Run
from measuring import checked_error, medians_in_turns


def peak_gflops(threads: int) -> float:
    """With all the cores at work together."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peak")
        source = Path(__file__).with_name("peak.c")
        subprocess.run(
            ["cc", "-O3", "-march=native", "-ffp-contract=fast", source, "-o", program], check=True
        )
        copies = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(threads)]
        return sum(float(copy.communicate()[0]) for copy in copies)


def milliseconds(run: Run, feed: Feed, seconds: float) -> float:
    """The median of the calls that fit in `seconds`, and so of one if it is longer."""
    # ONNX Runtime's workers spin for a while after a run, and would take a core from whoever comes next.
    time.sleep(seconds)
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times) * 1e3


def measure(
    name: str, path: Path, batch: int, peak: float, arguments: argparse.Namespace
) -> tuple[float, str]:
    """The speed-up over ONNX Runtime, and the table's row."""
    feed = feed_of(name, batch)
    runs = {key: LOADERS[key](path, arguments.threads, feed) for key in ("castiron", "onnxruntime")}
    expected = runs["onnxruntime"](feed)
    error = checked_error(runs["castiron"](feed), expected, 1e-4, name)
    for peer in arguments.peers:
        try:
            run = LOADERS[peer](path, arguments.threads, feed)
            checked_error(run(feed), expected, 1e-3, name)
            runs[peer] = run
        except Exception as failure:  # a peer that cannot run the model, or runs it wrongly, gets no time
            print(f"<!-- {peer} on {name}: {' '.join(str(failure).split())[:200]} -->")
    timers = {key: partial(milliseconds, run, feed, arguments.seconds) for key, run in runs.items()}
    # On its one thread, tract would take as long as all the others together.
    times = {"tract": timers.pop("tract")()} if "tract" in timers else {}
    times |= zip(timers, medians_in_turns(list(timers.values()), arguments.rounds), strict=True)
    speed_up = times["onnxruntime"] / times["castiron"]
    share = f"{ZOO[name] * batch / times['castiron'] * 1e3 / peak:.0%}" if name in ZOO else ""
    cells = [
        f"{times[key]:.1f}" if key in times else "fails"
        for key in ("castiron", "onnxruntime", *arguments.peers)
    ]
    return speed_up, f"| {name} | {batch} | {' | '.join(cells)} | {speed_up:.2f}x | {share} | {error:.1e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*ZOO, *OTHERS], choices=[*ZOO, *OTHERS])
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[1, 8], help="of the zoo; the others run at 1"
    )
    parser.add_argument("--peers", nargs="*", default=["openvino", "tract"], choices=["openvino", "tract"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--seconds", type=float, default=0.15, help="of each runtime's turn, and of the rest before it"
    )
    parser.add_argument("--exporter", default="dynamo", choices=["torchscript", "dynamo"])
    parser.add_argument(
        "--folder", type=Path, default=Path("build/bench-models"), help="keeps the exported files"
    )
    arguments = parser.parse_args()
    paths = files_of(arguments.models, arguments.folder, arguments.exporter)
    peak = peak_gflops(arguments.threads)
    peers = ["onnxruntime", *arguments.peers]
    versions = ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in peers)
    print(f"float32, {arguments.threads} threads, a peak of {peak:.0f} GFLOP/s, {versions}. Times are ms.\n")
    print(f"| Model | Batch | castiron | {' | '.join(peers)} | Speed-up | Share of peak | Error |")
    print("|---" * (len(peers) + 6) + "|")

    def report(names: list[str], batch: int) -> list[float]:
        speed_ups = []
        for name in names:
            speed_up, row = measure(name, paths[name], batch, peak, arguments)
            speed_ups.append(speed_up)
            print(row, flush=True)
        return speed_ups

    for batch in arguments.batches:
        if speed_ups := report([name for name in paths if name in ZOO], batch):
            mean = statistics.geometric_mean(speed_ups)
            print(
                f"| **geometric mean** | {batch} |{' |' * (len(peers) + 1)} **{mean:.2f}x** | | |", flush=True
            )
    report([name for name in paths if name not in ZOO], 1)


if __name__ == "__main__":
    main()
