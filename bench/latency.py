"""The latency of one thread at a shape that it has seen, alone and while another meets new shapes."""

import argparse
import threading
import time

import numpy as np

import castiron

WIDTH, HEADS = 256, 4


def encoder(x, m, weights):
    """`m` is a builder. Each matrix is [WIDTH, WIDTH]."""
    for query, key, value, out in weights:
        heads = [
            (x @ w).reshape(x.shape[0], x.shape[1], HEADS, WIDTH // HEADS).transpose([0, 2, 1, 3])
            for w in (query, key, value)
        ]
        x = m.layer_norm(x + m.attention(*heads).transpose([0, 2, 1, 3]).reshape(x.shape) @ out)
    return x


def percentiles(engine, x, expected, calls):
    seconds = []
    for _ in range(calls):
        start = time.perf_counter()
        result = engine(x)
        seconds.append(time.perf_counter() - start)
        assert np.allclose(result, expected, atol=1e-3)
    return " | ".join(f"{1e3 * value:.3f}" for value in np.percentile(seconds, [50, 99, 99.9]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=10_000)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    builder = castiron.Builder()
    weights = rng.standard_normal((2, 4, WIDTH, WIDTH), np.float32) / WIDTH**0.5
    builder.output("y", encoder(builder.input("x", "float32", ["batch", "length", WIDTH]), builder, weights))
    engine = castiron.compile(builder, device=arguments.device, threads=1)
    x = rng.standard_normal((1, 16, WIDTH), np.float32)
    expected = castiron.compile(builder, device="reference")(x)
    percentiles(engine, x, expected, 10)
    print("| Other thread | p50 ms | p99 ms | p99.9 ms |\n|---|---|---|---|")
    print(f"| none | {percentiles(engine, x, expected, arguments.calls)} |")

    done, shapes = threading.Event(), set()

    def meet_shapes():
        while not done.is_set():
            shapes.add(shape := (int(rng.integers(0, 9)), int(rng.integers(1, 257)), WIDTH))
            engine(np.zeros(shape, np.float32))

    other = threading.Thread(target=meet_shapes)
    other.start()
    try:
        busy = percentiles(engine, x, expected, arguments.calls)
    finally:
        done.set()
        other.join()
    print(f"| meets {len(shapes)} shapes | {busy} |")


if __name__ == "__main__":
    main()
