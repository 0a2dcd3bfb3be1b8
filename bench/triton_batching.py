"""What batching gains in Triton: MiniLM over gRPC, for clients whose sentences have mixed lengths."""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from castiron._tools.cli import main as castiron_command
from measuring import checked_error, medians_in_turns, print_markdown
from models.triton_server import minilm, sentence, serving

WAYS = {
    "none": ["--max-batch-size=0"],
    "equal_lengths": [],
    "padded": ["--pad-axis=sequence_length"],
}
SENTENCES = [
    sentence(length, seed) for seed, length in enumerate(np.random.default_rng(0).integers(8, 65, 64))
]


def client(address: str, name: str, first: int, start: float, seconds: float) -> tuple[list[float], dict]:
    """Sends a request as soon as it has the last one's answer. Gives the latencies, and its last answers.

    Messages are made before and read after, since Python takes longer over them than the server does."""
    import grpc
    from tritonclient.grpc import InferResult, service_pb2

    def message(feed: dict[str, np.ndarray]) -> bytes:
        return service_pb2.ModelInferRequest(
            model_name=name,
            inputs=[{"name": key, "datatype": "INT64", "shape": x.shape} for key, x in feed.items()],
            raw_input_contents=[x.tobytes() for x in feed.values()],
        ).SerializeToString()

    requests = list(map(message, SENTENCES))
    latencies, answers = [], {}
    with grpc.insecure_channel(address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        time.sleep(max(start - time.monotonic(), 0))
        while (sent := time.monotonic()) < start + seconds or not latencies:
            position = (first + len(latencies)) % len(SENTENCES)
            answers[position] = infer(requests[position], timeout=300)
            latencies.append(time.monotonic() - sent)
    return latencies, {
        key: InferResult(service_pb2.ModelInferResponse.FromString(answer)).as_numpy("last_hidden_state")
        for key, answer in answers.items()
    }


def stages_of(address: str, name: str) -> dict[str, str]:
    """From Triton's own statistics, over all rounds."""
    import tritonclient.grpc

    with tritonclient.grpc.InferenceServerClient(address) as connection:
        [totals] = connection.get_inference_statistics(name).model_stats
    stages = {"Queued": "queue", "Joined": "compute_input", "Run": "compute_infer", "Split": "compute_output"}
    return {"Requests in a run": f"{totals.inference_count / totals.execution_count:.1f}"} | {
        f"{label}, ms": f"{getattr(totals.inference_stats, stage).ns / totals.inference_count * 1e-6:.2f}"
        for label, stage in stages.items()
    }


def expected_answers(path: str) -> list[np.ndarray]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [session.run(None, feed)[0] for feed in SENTENCES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", help="MiniLM's ONNX file; by default it is downloaded")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each way's turn")
    arguments = parser.parse_args()
    path = arguments.model or minilm()
    precision, limit = ("fp16", 1e-2) if arguments.device == "cuda" else ("exact", 1e-4)
    expected = expected_answers(path)
    latencies: dict[str, list[float]] = {}

    def requests_per_second(pool: ProcessPoolExecutor, address: str, name: str) -> float:
        start = time.monotonic() + 0.5
        jobs = [
            pool.submit(client, address, name, 7 * i, start, arguments.seconds)
            for i in range(arguments.clients)
        ]
        results = [job.result() for job in jobs]
        for position, answer in (item for _, answers in results for item in answers.items()):
            checked_error(answer, expected[position], limit, name)
        latencies[name] = [latency for own, _ in results for latency in own]
        return len(latencies[name]) / max(arguments.seconds, *(sum(own) for own, _ in results))

    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder, "models")
        for name, flags in WAYS.items():
            common = [
                f"--triton={repository / name}",
                f"--device={arguments.device}",
                f"--precision={precision}",
            ]
            with contextlib.redirect_stdout(io.StringIO()):
                if castiron_command(["build", path, *common, *flags]) != 0:
                    raise SystemExit(1)
        with (
            serving(repository) as server,
            ProcessPoolExecutor(arguments.clients, multiprocessing.get_context("spawn")) as pool,
        ):
            timers = [partial(requests_per_second, pool, server.grpc, name) for name in WAYS]
            medians_in_turns(timers, 1)  # starts the clients, and plans for the shapes
            rates = medians_in_turns(timers, arguments.rounds)
            stages = {name: stages_of(server.grpc, name) for name in WAYS}
    print(f"MiniLM on {arguments.device}, {precision}, {arguments.clients} clients, 8 to 64 tokens\n")
    print_markdown(
        [
            {
                "Batching": name.replace("_", " "),
                "Requests a second": f"{rate:.0f}",
                "Median latency, ms": f"{statistics.median(latencies[name]) * 1e3:.1f}",
                "Gain": f"{rate / rates[0]:.2f}x",
                **stages[name],
            }
            for name, rate in zip(WAYS, rates, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
