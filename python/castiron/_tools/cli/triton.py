"""Writes a model's folder for Triton. The backend fills in the rest of the configuration from the engine."""

import argparse
import dataclasses
import json
from pathlib import Path

from castiron import Engine, Generator, InputError
from castiron._runtime.installed import installed
from castiron._runtime.writing import writing
from castiron._tools.batching import BatchingTrial
from castiron._tools.cli.feed import read_feed
from castiron._tools.cli.model import compile_options

_USUAL_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Batching:
    description: str
    max_batch_size: int = 0
    pad_axis: str | None = None


def add_triton_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --triton")
    group.add_argument(
        "--max-batch-size",
        type=int,
        metavar="ROWS",
        help=f"0 for no batching; by default {_USUAL_BATCH_SIZE} if the model's rows prove independent",
    )
    group.add_argument(
        "--pad-axis",
        metavar="NAME",
        help="batch unequal lengths by padding this axis with zeros",
    )


def engine_path(folder: str) -> str:
    return str(Path(folder, "1", "model.iron"))


def choose_batching(arguments: argparse.Namespace, engine: Engine) -> Batching:
    """A batch size that is given is taken as the user's word that the rows are independent. Padding always
    needs their word, since what it changes depends on the data."""
    size, axis = arguments.max_batch_size, arguments.pad_axis
    if size is not None and not 0 <= size < 2**31:
        raise InputError(f"--max-batch-size must be a count of rows, or 0, not {size}.")
    for port in (*engine.inputs, *engine.outputs):
        if port.is_sequence:
            raise InputError(f"{port.name!r} is a sequence, and Triton has only tensors.")
        if size and port.shape is not None and not (port.shape and isinstance(port.shape[0], str)):
            raise InputError(f"--max-batch-size must be 0, since {port.name!r} has no free first axis.")
    for port in engine.inputs:
        if port.shape is None:
            raise InputError(f"input {port.name!r} has no declared shape. Give it one with --shape.")
    trial = BatchingTrial(engine, read_feed(arguments, engine, fill_randomly=False))
    obstacle = (
        "each sequence has its own state"
        if len(engine.state)
        else "--max-batch-size is 0"
        if size == 0
        else None
    )
    if not obstacle and (found := trial.obstacle_to_rows()) and size is None:
        obstacle = found
    if axis and (obstacle or not trial.allows_padding(axis)):
        raise InputError(
            f"cannot pad along {axis!r}: {obstacle or 'it is no input axis, or zeros change the results'}."
        )
    if obstacle:
        return Batching(f"none, since {obstacle}")
    size = size or _USUAL_BATCH_SIZE
    if axis:
        return Batching(f"up to {size} rows, padded along {axis!r}", size, axis)
    masked = trial.masked_axis()
    hint = f"; --pad-axis={masked} would join unequal lengths" if masked else ""
    return Batching(f"up to {size} rows, of equal shapes{hint}", size)


def _config(arguments: argparse.Namespace, batching: Batching) -> str:
    lines = ['backend: "castiron"', f"max_batch_size: {batching.max_batch_size}"]
    kind, _, ordinal = arguments.device.partition(":")
    if kind in ("cpu", "cuda"):
        gpus = f" gpus: [{ordinal}]" if ordinal else ""
        lines.append(
            f"instance_group {{ count: 1 kind: {'KIND_CPU' if kind == 'cpu' else 'KIND_GPU'}{gpus} }}"
        )
    parameters = {
        "pad_axis": batching.pad_axis,
        "threads": arguments.threads,
        "tune": 1 if arguments.tune else None,
        "cache_dir": arguments.cache_dir and str(Path(arguments.cache_dir).absolute()),
    }
    for key, value in parameters.items():
        if value is not None:
            quoted = json.dumps(str(value), ensure_ascii=False)
            lines.append(f'parameters {{ key: "{key}" value {{ string_value: {quoted} }} }}')
    return "".join(f"{line}\n" for line in lines)


def write_folder(arguments: argparse.Namespace, engine: Engine | Generator, batching: Batching) -> None:
    """Each file is replaced whole, since a running server may have it open."""
    folder, backend = Path(arguments.triton), installed("libtriton_castiron.so")
    for library in (backend, installed("libcastiron.so.0"), *backend.parent.glob("castiron/*.so*")):
        copy = folder / library.relative_to(backend.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with writing(str(copy)) as file:
            file.write(library.read_bytes())
    Path(engine_path(arguments.triton)).parent.mkdir(exist_ok=True)
    engine.save(engine_path(arguments.triton))
    with writing(str(folder / "config.pbtxt")) as file:
        file.write(_config(arguments, batching).encode())
        if isinstance(engine, Generator):
            file.write(b"model_transaction_policy { decoupled: true }\n")


def write_generator(arguments: argparse.Namespace) -> None:
    if arguments.max_batch_size or arguments.pad_axis or arguments.refit or arguments.arch:
        raise InputError("--max-batch-size, --pad-axis, --refit and --arch do not apply to a generator.")
    generator = Generator(
        arguments.model, **{name: value for name, value in compile_options(arguments).items() if value}
    )
    if generator._compiled.encoder():
        raise InputError("Triton serves only decoder-only generators.")
    write_folder(arguments, generator, Batching("none"))
    path = engine_path(arguments.triton)
    print(json.dumps({"file": path}) if arguments.json else f"wrote {path!r}, which streams tokens")
