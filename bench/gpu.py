"""Times Castiron and torch.compile on the zoo, with inputs and outputs on the GPU.

The peer has static shapes, frozen weights and channels-last, and is replayed as a CUDA graph. Castiron's
engine is the symbolic one, called through Engine.run. Each row has a process of its own, so that the peers
compile side by side; then they take turns on the GPU.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import castiron
import zoo
from measuring import Row, checked_error, medians_in_turns, print_table

ERROR_LIMITS = {"float16": 1e-2, "float32": 1e-4}  # against eager float32, with TF32 off


def milliseconds(call: Callable[[], object], repeats: int = 20) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(repeats):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / repeats


def capture_peer(
    model: torch.nn.Module, inputs: list[torch.Tensor]
) -> tuple[Callable[[], object], torch.Tensor]:
    """A function that replays the compiled model, and the tensor that it writes."""
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    compiled = torch.compile(
        model.to(memory_format=torch.channels_last), dynamic=False, options={"freezing": True}
    )
    for _ in range(3):
        compiled(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(*inputs)

    def replay(keep_alive: object = (compiled, inputs)) -> None:
        graph.replay()

    replay()
    return replay, result


@torch.no_grad()
def measure(name: str, batch: int, arguments: argparse.Namespace, ready: Any, turn: Any) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.set_num_threads(2)
            torch.backends.cudnn.allow_tf32 = False
            model = zoo.build(name).cuda()
            inputs = [x.cuda() for x in zoo.inputs(name, batch)]
            expected = model(*inputs).cpu()
            dtype, limit = getattr(torch, arguments.dtype), ERROR_LIMITS[arguments.dtype]
            inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
            path = zoo.export(name, model.to(dtype), Path(folder, "model.onnx"), arguments.exporter)
            replay, peer_result = capture_peer(model, inputs)
            checked_error(peer_result.cpu(), expected, limit, f"the peer's {name}")
        finally:
            ready.wait()
        with turn:
            feed = dict(zip(zoo.input_names(name), inputs, strict=True))
            start = time.perf_counter()
            engine = castiron.compile(
                path, device="cuda", tune=arguments.tune, cache_dir=Path(folder, "cache")
            )
            out = engine.run(feed)
            engine.synchronize()
            compile_s = time.perf_counter() - start
            for _ in range(3):
                out["output"].fill_(float("nan"))
                engine.run(feed, out=out)
                error = checked_error(out["output"].cpu(), expected, limit, name)
            timers = [lambda: milliseconds(lambda: engine.run(feed, out=out)), lambda: milliseconds(replay)]
            ours, peer = medians_in_turns(timers, rounds=9)
    return Row(name, batch, ours, peer, error, compile_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(zoo.MODELS), choices=[*zoo.MODELS, *zoo.OTHERS])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--exporter", default="dynamo", choices=["torchscript", "dynamo"])
    parser.add_argument("--dtype", default="float16", choices=list(ERROR_LIMITS))
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    jobs = [(name, batch) for name in arguments.models for batch in arguments.batches]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        ready, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(measure, *job, arguments, ready, turn) for job in jobs]
        rows = [future.result() for future in futures]
    print(f"{arguments.dtype}, {torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print_table(rows, "torch.compile")


if __name__ == "__main__":
    main()
