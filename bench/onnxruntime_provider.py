"""What it costs to call Castiron through ONNX Runtime: the zoo, with arrays on the host on both sides.

With `--cpp`, a C++ client takes its turns too. `make test-hosts` leaves an installation for it in
build/onnxruntime.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import castiron
from castiron import onnxruntime_provider
from cpu_models import ZOO, feed_of, files_of
from cpu_peers import Feed
from measuring import checked_error, medians_in_turns, print_markdown


def milliseconds(run: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times) * 1e3


def build_client(installation: Path, folder: Path) -> Path:
    headers = next(installation.glob("include/**/onnxruntime_cxx_api.h")).parent
    library = installation.resolve() / "lib/libonnxruntime.so"
    source, client = Path(__file__).with_name("onnxruntime_client.cpp"), folder / "onnxruntime_client"
    flags = [
        "-O2",
        "-std=c++20",
        f"-I{headers}",
        library,
        f"-Wl,-rpath,{library.parent},--allow-shlib-undefined",
    ]
    subprocess.run(["c++", source, *flags, "-o", client], check=True)
    return client


@contextlib.contextmanager
def from_cpp(
    client: Path, path: Path, feed: Feed, options: list[str], seconds: float
) -> Iterator[tuple[Callable[[], float], np.ndarray]]:
    """The client's timer, and its flat result."""
    with tempfile.TemporaryDirectory() as folder:
        for position, array in enumerate(feed.values()):
            array.tofile(f"{folder}/{position}.data")
            np.savetxt(f"{folder}/{position}.shape", array.shape, "%d")
        command = [client, onnxruntime_provider.library_path(), path, folder, *options]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def timer() -> float:
                print(seconds, file=process.stdin, flush=True)
                return float(process.stdout.readline())

            timer()
            yield timer, np.fromfile(f"{folder}/output", np.float32)


def measure(name: str, path: Path, client: Path | None, arguments: argparse.Namespace) -> dict[str, str]:
    precision, limit = ("fp16", 2e-2) if arguments.device == "cuda" else ("exact", 1e-4)
    options = {"device": arguments.device, "precision": precision, "threads": arguments.threads}
    feed = feed_of(name, arguments.batch)
    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)[0]
    engine = castiron.compile(path, **options)
    session = onnxruntime.InferenceSession(path, onnxruntime_provider.session_options(**options))
    runs = [lambda: next(iter(engine.run(feed).values())), lambda: session.run(None, feed)[0]]
    errors = [checked_error(run(), expected, limit, name) for run in runs]
    timers = [partial(milliseconds, run, arguments.seconds) for run in runs]
    with contextlib.ExitStack() as stack:
        if client:
            settings = list(map(str, options.values()))
            timer, result = stack.enter_context(from_cpp(client, path, feed, settings, arguments.seconds))
            errors.append(checked_error(result, expected.ravel(), limit, f"{name} from C++"))
            timers.append(timer)
        own, *hosted = medians_in_turns(timers, arguments.rounds)
    line = {"Model": name, "Castiron, ms": f"{own:.3f}"}
    for language, ms in zip(("Python", "C++"), hosted, strict=False):
        line[f"From {language}, over that"] = f"{ms / own:.3f}"
    return line | {"Error": f"{max(errors):.1e}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", default=list(ZOO), choices=list(ZOO))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpp", type=Path, metavar="FOLDER", help="an installation of ONNX Runtime")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each side's turn")
    parser.add_argument("--exporter", default="dynamo", choices=["torchscript", "dynamo"])
    parser.add_argument(
        "--folder", type=Path, default=Path("build/bench-models"), help="keeps the exported files"
    )
    arguments = parser.parse_args()
    paths = files_of(arguments.models, arguments.folder, arguments.exporter)
    client = build_client(arguments.cpp, arguments.folder) if arguments.cpp else None
    print_markdown([measure(name, path, client, arguments) for name, path in paths.items()])


if __name__ == "__main__":
    main()
