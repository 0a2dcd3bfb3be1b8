"""Times zoo models in calibrated int8 and fp8 on the GPU, beside Castiron's own float16.

Each engine is compiled from the float16 module, untuned, and serves every batch size. Errors are against
eager float32. The weights are random, so they say only that the kernels are sound.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

import castiron
from gpu import ERROR_LIMITS, milliseconds, retyped
from measuring import Row, checked_error, medians_in_turns, prepare_together_then_measure, print_markdown
from models import zoo

# How far each may be from float32. fp8 has three bits of mantissa.
MODES = {"int8": 0.08, "fp8": 0.2}
BATCHES = (1, 32)
Job = tuple[str, str]  # a model and a mode


def halves(name: str, batch: int) -> tuple[torch.Tensor, ...]:
    return tuple(retyped(list(zoo.inputs(name, batch)), "float16"))


@torch.no_grad()
def prepare(job: Job) -> tuple[torch.nn.Module, castiron.Engine, castiron.Engine]:
    name, mode = job
    torch.set_num_threads(2)
    model = zoo.build(name).cuda().half()
    calibration = [halves(name, 4) for _ in range(2)]
    quantized = castiron.compile(model, calibration[0], quantize=mode, calibration=calibration)
    plain = castiron.compile(model, calibration[0])
    for batch in BATCHES:
        quantized(*halves(name, batch)), plain(*halves(name, batch))
    return model.float(), quantized, plain


def runner(engine: castiron.Engine, inputs: tuple[torch.Tensor, ...]) -> Callable[[], object]:
    feed = {port.name: x for port, x in zip(engine.inputs, inputs, strict=True)}
    return partial(engine.run, feed, out=engine.run(feed))


@torch.no_grad()
def compare(
    job: Job, model: torch.nn.Module, quantized: castiron.Engine, plain: castiron.Engine
) -> list[Row]:
    name, mode = job
    rows = []
    for batch in BATCHES:
        inputs = halves(name, batch)
        expected = model(*retyped(list(inputs), "float32"))
        checked_error(plain(*inputs), expected, ERROR_LIMITS["float16"], name)
        error = checked_error(quantized(*inputs), expected, MODES[mode], f"{name} in {mode}")
        timers = [partial(milliseconds, runner(engine, inputs), 20) for engine in (quantized, plain)]
        rows.append(Row(name, batch, *medians_in_turns(timers, rounds=9), error, notes={"Mode": mode}))
    return rows


def print_rows(rows: list[Row]) -> None:
    lines = []
    for mode, batch in sorted({(row.notes["Mode"], row.batch) for row in rows}):
        chosen = [row for row in rows if (row.notes["Mode"], row.batch) == (mode, batch)]
        common = {"Mode": mode, "Batch": str(batch)}
        lines += [
            {"Model": row.model, **common, "Quantized, ms": f"{row.ours_ms:.3f}"}
            | {"float16, ms": f"{row.peer_ms:.3f}", "Speed-up": f"{row.peer_ms / row.ours_ms:.2f}x"}
            | {"Error": f"{row.error:.3f}"}
            for row in chosen
        ]
        mean = statistics.geometric_mean(row.peer_ms / row.ours_ms for row in chosen)
        lines.append({"Model": "**geometric mean**", **common, "Speed-up": f"**{mean:.2f}x**"})
    print_markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["resnet50", "vit_b_16", "bert_base", "gpt2"]
    parser.add_argument("--models", nargs="+", default=models, choices=[*zoo.MODELS, *zoo.OTHERS])
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    arguments = parser.parse_args()
    jobs = [(name, mode) for name in arguments.models for mode in arguments.modes]
    measured, failures = prepare_together_then_measure(jobs, prepare, compare)
    print_rows([row for rows in measured for row in rows])
    if failures:
        raise failures[0]


if __name__ == "__main__":
    main()
