"""Times Castiron and torch.compile on the zoo and three other models, with inputs and outputs on the GPU.

The peer has static shapes, frozen weights and channels-last, and is replayed as a CUDA graph. Castiron's
engine is the symbolic one, called through Engine.run. Each row has a process of its own, so that the peers
compile side by side; then they take turns on the GPU. In float16 it also measures bfloat16, and the time from
the ONNX file to the first result in a new process.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config

import castiron
from measuring import (
    Row,
    checked_error,
    medians_in_turns,
    prepare_together_then_measure,
    print_markdown,
    print_table,
)
from models import zoo

# Against eager float32, with TF32 off. bfloat16 has three bits fewer than float16.
ERROR_LIMITS = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 1e-4}


@dataclass
class Job:
    model: str
    batch: int
    dtypes: list[str]  # the peer's, then any that only Castiron runs
    exports: list[str]  # a model's rows share out its exports
    times_start_up: bool
    folder: Path
    exporter: str
    tune: bool
    precision: str

    def error_limit(self, dtype: str) -> float:
        """TF32 has as many bits as float16."""
        return ERROR_LIMITS["float16" if (dtype, self.precision) == ("float32", "tf32") else dtype]

    def path(self, dtype: str) -> Path:
        return self.folder / f"{self.model}.{dtype}.onnx"

    def cache(self, dtype: str) -> Path:
        return self.folder / f"{self.model}.{dtype}.cache"


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(repeats):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / repeats


def retyped(inputs: list[torch.Tensor], dtype: str) -> list[torch.Tensor]:
    return [x.to("cuda", getattr(torch, dtype) if x.is_floating_point() else x.dtype) for x in inputs]


def free_bytes() -> int:
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def freeze_inductor() -> None:
    """The peer at its best. As an option of torch.compile alone, freezing leaves it about a fifth slower."""
    torch._inductor.config.freezing = True
    torch.backends.cudnn.benchmark = True


class Peer:
    def __init__(self, model: torch.nn.Module, inputs: list[torch.Tensor], dtype: str) -> None:
        self.inputs = [
            x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in retyped(inputs, dtype)
        ]
        freeze_inductor()
        self.compiled = torch.compile(
            model.to(getattr(torch, dtype), memory_format=torch.channels_last), dynamic=False
        )
        for _ in range(2):
            self.compiled(*self.inputs)
        # Only its tensors count: not what its allocator holds in reserve, its code, or its graph.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.compiled(*self.inputs)
        self.peak_bytes = torch.cuda.max_memory_allocated()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.result = self.compiled(*self.inputs)


class Ours:
    def __init__(self, job: Job, dtype: str, inputs: list[torch.Tensor], expected: torch.Tensor):
        self.feed = dict(zip(zoo.input_names(job.model), retyped(inputs, dtype), strict=True))
        output = torch.empty(expected.shape, dtype=getattr(torch, dtype), device="cuda")
        self.out = {"output": output}
        before = free_bytes()
        self.engine = castiron.compile(
            job.path(dtype), device="cuda", precision=job.precision, tune=job.tune, cache_dir=job.cache(dtype)
        )
        for _ in range(3):
            self.run()
        # All that the driver has given up counts. An engine frees nothing here, so this is its peak.
        self.peak_bytes = before - free_bytes() + sum(x.nbytes for x in (*self.feed.values(), output))
        output.fill_(float("nan"))
        self.run()
        self.error = checked_error(output, expected.cuda(), job.error_limit(dtype), f"{job.model} in {dtype}")

    def run(self) -> None:
        self.engine.run(self.feed, out=self.out)


def seconds_to_first_result(job: Job, inputs: list[torch.Tensor]) -> float:
    """In a new process, so that it includes starting CUDA and loading NVRTC."""
    arrays = [x.cpu().numpy() for x in retyped(inputs, "float16")]
    np.savez(job.folder / "inputs.npz", **dict(zip(zoo.input_names(job.model), arrays, strict=True)))
    command = [sys.executable, "-m", "castiron", "bench", job.path("float16"), "--device=cuda", "--json"]
    command += ["--duration=0", "--cache-dir", job.cache("float16"), "--input", job.folder / "inputs.npz"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["first_result_s"]


@torch.no_grad()
def prepare(job: Job) -> tuple[list[torch.Tensor], torch.Tensor, Peer]:
    """The inputs, the float32 result and the peer, once this job's exports are written."""
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    model = zoo.build(job.model).cuda()
    inputs = list(zoo.inputs(job.model, job.batch))
    expected = model(*retyped(inputs, "float32")).cpu()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    peer = Peer(model, inputs, job.dtypes[0])
    for dtype in job.exports:
        source = zoo.build(job.model).to("cuda", getattr(torch, dtype))
        zoo.export(job.model, source, job.path(dtype), job.exporter)
        if dtype != "float16":  # whose start-up is timed
            castiron.compile(
                job.path(dtype), device="cuda", precision=job.precision, cache_dir=job.cache(dtype)
            )
    return inputs, expected, peer


@torch.no_grad()
def compare(job: Job, inputs: list[torch.Tensor], expected: torch.Tensor, peer: Peer) -> Row:
    peer.graph.replay()
    checked_error(peer.result, expected.cuda(), job.error_limit(job.dtypes[0]), f"the peer's {job.model}")
    starts = [seconds_to_first_result(job, inputs) for _ in range(2 * job.times_start_up)]
    ours = [Ours(job, dtype, inputs, expected) for dtype in job.dtypes]
    repeats = 20 if milliseconds(peer.graph.replay, 1) < 5 else 2

    # Two at a time: the clock follows the power drawn, so a third would run in the heat of the second.
    def times_of(*calls: Callable[[], object]) -> list[float]:
        return medians_in_turns([lambda call=call: milliseconds(call, repeats) for call in calls], rounds=9)

    ours_ms, peer_ms = times_of(ours[0].run, peer.graph.replay)
    notes = {
        "Memory, MB": f"{ours[0].peak_bytes / 1e6:.0f}",
        "The peer's, MB": f"{peer.peak_bytes / 1e6:.0f}",
    }
    if len(ours) > 1:
        float16_ms, bfloat16_ms = times_of(ours[0].run, ours[1].run)
        notes["bfloat16 time / float16"] = f"{bfloat16_ms / float16_ms:.2f}"
        notes["bfloat16 error"] = f"{ours[1].error:.1e}"
        notes["First result, s: empty cache"] = f"{starts[0]:.1f}" if starts else ""
        notes["warm cache"] = f"{starts[1]:.1f}" if starts else ""
    return Row(job.model, job.batch, ours_ms, peer_ms, ours[0].error, notes=notes)


def plan_jobs(arguments: argparse.Namespace, folder: Path) -> list[Job]:
    is_half = arguments.dtype == "float16"
    dtypes = ["float16", "bfloat16"] if is_half else [arguments.dtype]
    jobs = []
    for name in arguments.models:
        batches = arguments.batches or ([1, 32] if name in zoo.MODELS else [1])
        for i, batch in enumerate(batches):
            jobs.append(
                Job(
                    name,
                    batch,
                    dtypes,
                    dtypes[i :: len(batches)],
                    is_half and i == 0,
                    folder,
                    arguments.exporter,
                    arguments.tune,
                    arguments.precision,
                )
            )
    return jobs


def main() -> None:
    names = [*zoo.MODELS, *zoo.OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=names, choices=names)
    parser.add_argument("--batches", nargs="+", type=int, help="by default 1, and for the zoo 32 too")
    parser.add_argument("--exporter", default="dynamo", choices=["torchscript", "dynamo"])
    parser.add_argument("--dtype", default="float16", choices=["float16", "float32"])
    parser.add_argument(
        "--precision", default="exact", choices=["exact", "tf32"], help="of float32, on both sides"
    )
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows, failures = prepare_together_then_measure(plan_jobs(arguments, Path(folder)), prepare, compare)
    print(f"{arguments.dtype}, {torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    for group in (zoo.MODELS, zoo.OTHERS):
        if chosen := [row for row in rows if row.model in group]:
            print_table(chosen, "torch.compile")
    print_markdown([{"Model": row.model, "Batch": str(row.batch), **row.notes} for row in rows])
    if failures:
        raise failures[0]


if __name__ == "__main__":
    main()
