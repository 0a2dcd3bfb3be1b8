"""Times every tiling of the wgmma GEMM on random shapes, for fit_gemm_rates.cpp. It needs an H100.

Each line of its output is a product, then `; tiling microseconds` for each way to run it.
"""

import argparse
import logging
import os
import random
import tempfile
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

import castiron

NOISE = np.random.default_rng(0).standard_normal(65521).astype(np.float16)


@dataclass
class Layer:
    """A matmul, or with a `side` a 3x3 convolution of square images."""

    channels: int
    columns: int
    side: int
    has_residual: bool
    has_activation: bool
    quantize: str | None
    stores_bytes: bool  # for a narrow layer after it

    def weights(self) -> np.ndarray:
        shape = (self.columns, self.channels, *([3, 3] if self.side else []))
        return np.resize(NOISE / np.float16(np.prod(shape[1:]) ** 0.5), shape)

    def last_weights(self) -> np.ndarray:
        return np.resize(NOISE / np.float16(self.columns**0.5), (self.columns, 32))

    def inputs(self, count: int) -> tuple[torch.Tensor, ...]:
        shape = [count, *[self.side] * (2 if self.side else 0)]
        widths = [self.channels, self.columns][: 1 + self.has_residual]
        return tuple(torch.randn(*shape, width, device="cuda", dtype=torch.float16) for width in widths)

    def compile(self, cache: str) -> castiron.Engine:
        builder = castiron.Builder()
        image = [self.side] * 2 if self.side else []
        x = builder.input("x", "float16", ["n", *image, self.channels])
        if self.quantize:
            x = builder.relu(x)  # whose kernel rounds it
        if self.side:
            y = builder.conv(builder.transpose(x, [0, 3, 1, 2]), self.weights(), padding=1)
            y = builder.transpose(y, [0, 2, 3, 1])
        else:
            y = x @ builder.transpose(self.weights(), [1, 0])
        y = y + NOISE[: self.columns]
        if self.has_residual:
            y = y + builder.input("residual", "float16", ["n", *image, self.columns])
        if self.has_activation:
            y = builder.gelu(y)
        builder.output("y", y @ self.last_weights() if self.stores_bytes else y)
        calibration = [self.inputs(1 if self.side else 64)] if self.quantize else None
        return castiron.compile(
            builder,
            device="cuda",
            tune=True,
            cache_dir=cache,
            quantize=self.quantize,
            calibration=calibration,
        )

    def check(self, found: torch.Tensor, x: torch.Tensor, residual: torch.Tensor | int = 0) -> None:
        w, bias, last = (
            torch.from_numpy(array).cuda()
            for array in (self.weights(), NOISE[: self.columns], self.last_weights())
        )
        x = x.relu() if self.quantize else x
        y = F.conv2d(x.movedim(3, 1), w, padding=1).movedim(1, 3) if self.side else x @ w.T
        y = F.gelu(y + bias + residual) if self.has_activation else y + bias + residual
        y = y @ last if self.stores_bytes else y
        assert (found - y).float().norm() < (0.1 if self.quantize else 0.003) * y.float().norm(), self
        if not self.quantize:  # a norm would hide one wrong tile
            torch.testing.assert_close(found, y, rtol=0.02, atol=0.03)


def draw_layers(draw: random.Random) -> list[Layer]:
    """They differ only in depth, and so share their compiled kernels."""
    quantize = draw.choice([None, None, None, "int8", "fp8"])
    side = draw.choice([8, 16, 28, 64]) if draw.random() < 0.25 else 0

    def size(most: int) -> int:
        least = 64 if side and not quantize else 256
        number = least * (most / least) ** draw.random()
        unit = 64 if number < 512 and not quantize else 128 if number < 2048 else 256
        return max(round(number / unit), 1) * unit

    kind, most = draw.randrange(3), 1280 if side else 8192
    layer = Layer(0, size(most), side, kind == 1, kind == 2, quantize, bool(quantize) and draw.random() < 0.5)
    return [replace(layer, channels=depth) for depth in sorted({size(most) for _ in range(3)})]


class Timings(logging.Handler):
    first = ""

    def emit(self, record: logging.LogRecord) -> None:
        if "microseconds for" in (message := record.getMessage()):
            self.first = self.first or message.partition(";")[2]


def time_layer(layer: Layer, engine: castiron.Engine, draw: random.Random, timings: Timings) -> None:
    pixels, taps = (layer.side**2, 9) if layer.side else (1, 1)
    most_rows = min(1e11 / (2 * taps * layer.channels * layer.columns), 50000)
    for count in sorted({max(round(100 * (most_rows / 100) ** draw.random() / pixels), 1) for _ in range(5)}):
        inputs, timings.first = layer.inputs(count), ""
        layer.check(engine(*inputs), *inputs)
        sizes = f"{count * pixels} {layer.columns} {layer.channels} {layer.side}"
        flags = f"{layer.has_residual:d} {layer.has_activation:d} {layer.stores_bytes:d}"
        if timings.first:
            print(f"{sizes} {flags} {layer.quantize or 'fp16'};{timings.first}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=60)
    os.environ["CASTIRON_LOG"] = "debug"
    logger, timings, draw = logging.getLogger("castiron"), Timings(), random.Random(0)
    logger.setLevel(logging.DEBUG)
    logger.addHandler(timings)
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(parser.parse_args().draws):
            for layer in draw_layers(draw):
                time_layer(layer, layer.compile(cache), draw, timings)


if __name__ == "__main__":
    main()
