"""How many classes each task has."""

import math

from ffscil.errors import UserError
from ffscil.images.dataset import Dataset
from ffscil.settings import SplitSettings

AUTO_BASE_SHARE = 0.6  # and at most this many few-shot tasks, as for CIFAR-100
AUTO_TASKS = 8


def task_sizes(
    classes: int, base_classes: int, ways: int, few_shot_tasks: int = 0, section: str = "split"
) -> list[int]:
    """Give the number of classes in each task. A remainder forms a smaller last task."""
    if base_classes >= classes:
        raise UserError(
            f"{section}.base_classes is {base_classes}, which leaves none of the {classes} classes for a few-shot "
            f"task. Set it below {classes}."
        )
    sizes = [min(ways, classes - start) for start in range(base_classes, classes, ways)]
    return [base_classes, *sizes[: few_shot_tasks or None]]


def equal_task_sizes(classes: int, tasks: int, few_shot_tasks: int = 0) -> list[int]:
    """Cut the classes into equal tasks. Where they do not divide evenly, the first tasks have one more."""
    if tasks > classes:
        raise UserError(
            f"split.tasks is {tasks}, but the data has only {classes} classes. Set it to at most {classes}."
        )
    ways, remainder = divmod(classes, tasks)
    first, *later = [ways + 1] * remainder + [ways] * (tasks - remainder)
    return [first, *later[: few_shot_tasks or None]]


def _sizes_from_data(sizes: list[int], split: SplitSettings) -> list[int]:
    """Take the sizes from the data's task column. A setting may repeat what that says, but not contradict it."""
    clash = ""
    if split.shuffle_classes:
        clash = "split.shuffle_classes would mix them"
    elif split.tasks:
        if split.tasks != len(sizes) or max(sizes) - min(sizes) > 1:
            clash = f"split.tasks asks for {split.tasks} equal tasks"
    elif split.base_classes not in ("auto", sizes[0]):
        clash = f"split.base_classes is {split.base_classes}"
    elif isinstance(split.ways, int) and task_sizes(sum(sizes), sizes[0], split.ways) != sizes:
        clash = f"split.ways is {split.ways}"
    if clash:
        raise UserError(
            f"The data's task column gives {_in_words(sizes)}, but {clash}. Leave that setting out, or remove the "
            "column."
        )
    return [sizes[0], *sizes[1:][: split.few_shot_tasks or None]]


def _in_words(sizes: list[int]) -> str:
    return f"{sizes[0]} base classes, then few-shot tasks of {', '.join(map(str, sizes[1:]))} classes"


def split_sizes(dataset: Dataset, split: SplitSettings) -> list[int]:
    if dataset.task_sizes:
        return _sizes_from_data(dataset.task_sizes, split)
    classes, base_classes = len(dataset.class_names), split.base_classes
    if split.tasks:
        return equal_task_sizes(classes, split.tasks, split.few_shot_tasks)
    if isinstance(base_classes, str) or (dataset.partial and base_classes >= classes):
        base_classes = max(1, min(classes - 1, round(AUTO_BASE_SHARE * classes)))
    ways = max(2, math.ceil((classes - base_classes) / AUTO_TASKS)) if isinstance(split.ways, str) else split.ways
    return task_sizes(classes, base_classes, ways, split.few_shot_tasks)


def chosen_split_remark(dataset: Dataset, split: SplitSettings) -> list[str]:
    """Say which split was chosen for the user, if one was."""
    sizes = split_sizes(dataset, split)
    if dataset.task_sizes:
        return [f"Split: {_in_words(sizes)}, as the data's task column says."]
    if split.tasks or (sizes[0] == split.base_classes and split.ways != "auto"):
        return []
    return [f"Split: {_in_words(sizes)}. To change it, set split.base_classes and split.ways."]
