"""What the benchmarks share: checking outputs, timing in turns, and the table."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Row:
    model: str
    batch: int
    ours_ms: float
    peer_ms: float
    error: float
    compile_s: float


def checked_error(result: Any, expected: Any, limit: float, label: str) -> float:
    """The relative L2 error. A benchmark of wrong answers stops here."""
    expected = np.asarray(expected, np.float64)
    error = float(np.linalg.norm(np.asarray(result, np.float64) - expected) / np.linalg.norm(expected))
    if not error <= limit:
        raise RuntimeError(f"{label} is wrong: its error is {error:.2e}, and the limit is {limit:.0e}")
    return error


def medians_in_turns(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Takes turns, so that a machine's changing load falls on every side alike."""
    samples = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def print_table(rows: Sequence[Row], peer: str) -> None:
    print(f"| Model | Batch | Castiron, ms | {peer}, ms | Speed-up | Error | To first result, s |")
    print("|---|---|---|---|---|---|---|")
    for batch in sorted({row.batch for row in rows}):
        chosen = [row for row in rows if row.batch == batch]
        for row in chosen:
            print(
                f"| {row.model} | {batch} | {row.ours_ms:.3f} | {row.peer_ms:.3f} "
                f"| {row.peer_ms / row.ours_ms:.2f}x | {row.error:.1e} | {row.compile_s:.1f} |"
            )
        mean = statistics.geometric_mean(row.peer_ms / row.ours_ms for row in chosen)
        print(f"| **geometric mean** | {batch} | | | **{mean:.2f}x** | | |")
