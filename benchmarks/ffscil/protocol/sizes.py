"""How many classes each task has."""

import math

from ffscil.data import Dataset
from ffscil.errors import UserError
from ffscil.settings import SplitSettings

AUTO_BASE_SHARE = 0.6  # and at most this many few-shot tasks, as for CIFAR-100
AUTO_TASKS = 8


def task_sizes(
    classes: int, base_classes: int, ways: int, few_shot_tasks: int = 0, section: str = "split"
) -> list[int]:
    """A remainder forms a smaller last task."""
    if base_classes >= classes:
        raise UserError(
            f"{section}.base_classes is {base_classes}, which leaves none of the {classes} classes for a few-shot "
            f"task. Set it below {classes}."
        )
    sizes = [min(ways, classes - start) for start in range(base_classes, classes, ways)]
    return [base_classes, *sizes[: few_shot_tasks or None]]


def split_sizes(dataset: Dataset, split: SplitSettings) -> list[int]:
    classes, base_classes = len(dataset.class_names), split.base_classes
    if isinstance(base_classes, str) or (dataset.partial and base_classes >= classes):
        base_classes = max(1, min(classes - 1, round(AUTO_BASE_SHARE * classes)))
    ways = max(2, math.ceil((classes - base_classes) / AUTO_TASKS)) if isinstance(split.ways, str) else split.ways
    return task_sizes(classes, base_classes, ways, split.few_shot_tasks)


def chosen_split_remark(dataset: Dataset, split: SplitSettings) -> list[str]:
    """What was chosen for the user, if anything was."""
    base, *few_shot = split_sizes(dataset, split)
    if base == split.base_classes and split.ways != "auto":
        return []
    return [
        f"Split: {base} base classes, then few-shot tasks of {', '.join(map(str, few_shot))} classes. To change it, "
        "set split.base_classes and split.ways."
    ]
