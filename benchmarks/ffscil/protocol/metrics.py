"""Every metric, in percent, from per-class correct and total counts."""

from collections.abc import Sequence
from statistics import fmean

STRICT, RELEASED, TASK_GIVEN = PROTOCOLS = ("strict", "released", "task-given")
SESSION_METRICS = ("accuracy", "base", "novel", "harmonic")


def accuracy(correct: Sequence[int], total: Sequence[int]) -> float:
    return 100 * sum(correct) / sum(total)


def harmonic(base: float, novel: float) -> float:
    return 2 * base * novel / (base + novel) if base + novel else 0.0


def session_metrics(correct: Sequence[int], total: Sequence[int], base_classes: int) -> dict[str, float | None]:
    """Give one session's accuracies. The novel accuracy and the harmonic mean are None in session 0."""
    base = accuracy(correct[:base_classes], total[:base_classes])
    novel = accuracy(correct[base_classes:], total[base_classes:]) if len(total) > base_classes else None
    mean = None if novel is None else harmonic(base, novel)
    return {"accuracy": accuracy(correct, total), "base": base, "novel": novel, "harmonic": mean}


def task_accuracies(correct: Sequence[int], total: Sequence[int], stops: Sequence[int]) -> list[float]:
    """Give the accuracy on each task seen, where task t ends before class stops[t]."""
    bounds = zip([0, *stops], stops, strict=False)
    return [accuracy(correct[start:stop], total[start:stop]) for start, stop in bounds if stop <= len(total)]


def average(row: Sequence[float]) -> float:
    return fmean(row)


def performance_drop(row: Sequence[float]) -> float:
    return row[0] - row[-1]


def gap(reference: Sequence[float], row: Sequence[float]) -> float:
    return average(reference) - average(row)


def forgetting(matrix: Sequence[Sequence[float]]) -> float:
    """Average best minus final accuracy over the earlier tasks, where matrix[session][task] is an accuracy."""
    final = matrix[-1]
    return fmean(max(row[task] for row in matrix[task:]) - final[task] for task in range(len(matrix) - 1))
