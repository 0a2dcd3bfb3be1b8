"""Ranks sentences against a query with one engine, then compares that engine with ONNX Runtime."""

import os
import statistics
import sys
import time
import zlib
from collections.abc import Callable

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import castiron

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I keep a cast iron pan from rusting?"
SENTENCES = [
    "The train leaves at nine.",
    "Dry the skillet well after washing, and rub it with a thin coat of oil.",
    "A compiler turns a trained network into kernels that run on the hardware at hand.",
    "Iron corrodes when it is left wet.",
    "For a crisp crust, bake the bread in a very hot oven, and leave it to cool on a rack before you cut it.",
]

Tokenize = Callable[[str], list[int]]
Feed = dict[str, NDArray[np.int64]]


def pretrained() -> tuple[str, Tokenize] | None:
    try:
        path, vocabulary = (hf_hub_download(MODEL, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    except Exception as error:  # the hub's client has many ways to say that it is offline
        print(f"Offline: cannot fetch {MODEL} ({type(error).__name__}). Using a small model made here.")
        return None
    print(f"Model: {MODEL}, pretrained")
    tokenizer = Tokenizer.from_file(vocabulary)

    def tokenize(text: str) -> list[int]:
        padded = tokenizer.encode(text)
        return list(padded.ids[: sum(padded.attention_mask)])

    return path, tokenize


def home_made() -> tuple[bytes, Tokenize]:
    """Random word vectors through one layer, which is enough to rank by shared words."""
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 18]>
    words (int64[batch, length] input_ids) => (float[batch, length, 256] hidden) {
        vectors = Gather(table, input_ids)
        mixed = MatMul(vectors, weights)
        hidden = LayerNormalization(mixed, gain)
    }""")
    random = np.random.default_rng(0)
    for name, shape in {"table": (4096, 256), "weights": (256, 256), "gain": (256,)}.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
        )
    return model.SerializeToString(), lambda text: [
        zlib.crc32(word.encode()) % 4096 for word in text.lower().split()
    ]


def feed_of(engine: castiron.Engine, ids: list[int]) -> Feed:
    row = np.array([ids], np.int64)
    known = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
    return {port.name: known[port.name] for port in engine.inputs}


def embed(engine: castiron.Engine, ids: list[int]) -> NDArray[np.float32]:
    vector = engine(**feed_of(engine, ids))[0].mean(axis=0)
    return vector / np.linalg.norm(vector)


def milliseconds(call: Callable[..., object], *arguments: object) -> float:
    time.sleep(0.2)  # lets the other side's threads fall asleep
    times = []
    for _ in range(15):
        start = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> int:
    model, tokenize = pretrained() or home_made()
    start = time.perf_counter()
    engine = castiron.compile(model)
    print(f"Compiled for {engine.report.device} in {time.perf_counter() - start:.2f} s\n\nQuery: {QUERY}")

    query = embed(engine, tokenize(QUERY))
    for score, sentence in sorted(((embed(engine, tokenize(s)) @ query, s) for s in SENTENCES), reverse=True):
        print(f"  {score:6.3f}  {len(tokenize(sentence)):3} tokens  {sentence}")

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    print("\ntokens  relative error  Castiron  ONNX Runtime (CPU)  speed-up")
    worst = 0.0
    for length in (8, 32, 128):
        feed = feed_of(engine, np.resize(tokenize(" ".join(SENTENCES)), length).tolist())
        expected = session.run(None, feed)[0]
        error = float(np.linalg.norm(engine(**feed) - expected) / np.linalg.norm(expected))
        worst = float(np.maximum(worst, error))
        ours, theirs = milliseconds(engine.run, feed), milliseconds(session.run, None, feed)
        print(f"{length:6}  {error:14.1e}  {ours:5.2f} ms  {theirs:15.2f} ms  {theirs / ours:7.2f}x")
    print(f"\n{engine.report}")
    return 0 if worst <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
