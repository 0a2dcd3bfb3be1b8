"""What the benchmarks share: checking outputs, timing in turns, and the table."""

import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Measured = TypeVar("Measured")


@dataclass
class Row:
    model: str
    batch: int
    ours_ms: float
    peer_ms: float
    error: float
    compile_s: float | None = None
    notes: dict[str, str] = field(default_factory=dict)  # figures for another table


def megabytes(field: str) -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024e-6


def checked_error(result: Any, expected: Any, limit: float, label: str) -> float:
    """The relative L2 error of an array or a tensor. A benchmark of wrong answers stops here."""
    result, expected = (
        x.astype(np.float64) if isinstance(x, np.ndarray) else x.double() for x in (result, expected)
    )
    error = float(((result - expected) ** 2).sum() / (expected**2).sum()) ** 0.5
    if not error <= limit:
        raise RuntimeError(f"{label} is wrong: its error is {error:.2e}, and the limit is {limit:.0e}")
    return error


def medians_in_turns(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Takes turns, so that a machine's changing load falls on every side alike."""
    samples = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _take_turn(
    job: Any, prepare: Callable[..., Any], measure: Callable[..., Measured], barrier: Any, position: int
) -> Measured:
    """Each job has the machine to itself between two waits at the barrier, in order of position."""
    waits = 0
    try:
        prepared = prepare(job)
        while waits <= position:
            barrier.wait()
            waits += 1
        row = measure(job, *prepared)
        print(row, file=sys.stderr, flush=True)
        return row
    except Exception:
        traceback.print_exc()  # at once, since the others may take minutes
        raise
    finally:
        for _ in range(waits, barrier.parties + 1):
            barrier.wait()


def prepare_together_then_measure(
    jobs: Sequence[Any], prepare: Callable[..., Any], measure: Callable[..., Measured]
) -> tuple[list[Measured], list[BaseException]]:
    """Gives each job a process, so that slow compilers work side by side. Gives rows and failures."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        barrier = manager.Barrier(len(jobs))
        futures = [pool.submit(_take_turn, job, prepare, measure, barrier, i) for i, job in enumerate(jobs)]
    failures = [error for future in futures if (error := future.exception())]
    return [future.result() for future in futures if not future.exception()], failures


def print_markdown(lines: Sequence[dict[str, str]]) -> None:
    """A table with a column for each key."""
    columns = list({key: None for line in lines for key in line})
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for line in lines:
        print("|" + "".join(f" {line[key]} |" if line.get(key) else " |" for key in columns))
    print()


def print_table(rows: Sequence[Row], peer: str) -> None:
    lines = []
    for batch in sorted({row.batch for row in rows}):
        chosen = [row for row in rows if row.batch == batch]
        for row in chosen:
            line = {
                "Model": row.model,
                "Batch": str(batch),
                "Castiron, ms": f"{row.ours_ms:.3f}",
                f"{peer}, ms": f"{row.peer_ms:.3f}",
                "Speed-up": f"{row.peer_ms / row.ours_ms:.2f}x",
                "Error": f"{row.error:.1e}",
            }
            lines.append(
                line if row.compile_s is None else line | {"To first result, s": f"{row.compile_s:.1f}"}
            )
        mean = statistics.geometric_mean(row.peer_ms / row.ours_ms for row in chosen)
        lines.append({"Model": "**geometric mean**", "Batch": str(batch), "Speed-up": f"**{mean:.2f}x**"})
    print_markdown(lines)
