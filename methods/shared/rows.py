"""How the rows of a classifier that were trained in different tasks, or not at all, compete."""

import math

from torch import Tensor

from ffscil.method import Task, Tensors

from .prototypes import with_rows

CENTRED_NOTE = "each task's rows of its linear head are centred when the task ends (method.centre_rows)"


def with_centred_rows(state: Tensors, task: Task, names: tuple[str, ...] = ("head.weight", "head.bias")) -> Tensors:
    """Shift the task's rows of a linear head, so that their logits sum to zero for every image.

    A softmax over one task's classes ignores a shift that they share, so training leaves that shift free. With small
    batches Adam drives it far below zero, and then any later task's rows win. Removing it changes no loss, gradient or
    answer within the task.
    """
    centred = {}
    for name in names:
        rows = state[name][task.classes]
        centred[name] = with_rows(state[name], task.classes, rows - rows.mean(0))
    return state | centred


def seen_scores(scores: Tensor, latest: Task, untrained_rows_compete: bool) -> Tensor:
    """Cut the scores of all classes down to those of the classes seen.

    Where untrained rows compete, an image that one of them wins gets -inf throughout, which counts as wrong.
    """
    seen = scores[:, : latest.stop]
    if not untrained_rows_compete:
        return seen
    return seen.masked_fill(scores.argmax(1, keepdim=True) >= latest.stop, -math.inf)
