"""Which classes and images each task has. It depends on the data, the split settings and the seed, never on the method."""

from dataclasses import dataclass

import numpy as np

from ffscil.data import Dataset, ImageSource, LabelledImages
from ffscil.errors import UserError
from ffscil.files import hash_json
from ffscil.protocol.shape import Shape, Task
from ffscil.protocol.stream import class_stream
from ffscil.randomness import stream
from ffscil.settings import RunSettings

SUBSET_SEED = 0  # a profile's subset is one fixed draw, whatever the run's seed
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Scenario:
    shape: Shape
    train_images: ImageSource
    test_images: ImageSource
    train_rows: list[np.ndarray]  # by class, in order of arrival
    test_rows: list[np.ndarray]

    def split_hash(self) -> str:
        rows = [[part.tolist() for part in split] for split in (self.train_rows, self.test_rows)]
        return hash_json([self.shape.class_names, [task.stop for task in self.shape.tasks], rows])

    def check_images(self) -> None:
        self.train_images.check(np.concatenate(self.train_rows))
        self.test_images.check(np.concatenate(self.test_rows))


def task_sizes(
    classes: int, base_classes: int, ways: int, few_shot_tasks: int = 0, section: str = "split"
) -> list[int]:
    """A remainder forms a smaller last task."""
    if base_classes >= classes:
        raise UserError(
            f"{section}.base_classes is {base_classes}, which leaves none of the {classes} classes for a few-shot task. "
            f"Set it below {classes}."
        )
    sizes = [min(ways, classes - start) for start in range(base_classes, classes, ways)]
    return [base_classes, *sizes[: few_shot_tasks or None]]


def build_scenario(dataset: Dataset, settings: RunSettings) -> Scenario:
    split, tuning = settings.split, settings.tuning
    order = list(range(len(dataset.class_names)))
    if split.shuffle_classes:
        order = stream(settings.seed, "class order").permutation(len(order)).tolist()
    sizes = task_sizes(len(order), split.base_classes, split.ways, split.few_shot_tasks)
    if tuning.enabled:
        sizes = task_sizes(split.base_classes, tuning.base_classes, tuning.ways, tuning.few_shot_tasks, "tuning")

    tasks, names, train_rows, test_rows = [], list[str](), [], []
    for index, classes in enumerate(class_stream(order, sizes)):
        rounds = settings.federation.rounds if index else settings.federation.base_rounds
        tasks.append(Task(index, len(names), len(names) + len(classes), rounds))
        for label in classes:
            name = dataset.class_names[label]
            train, test = _class_rows(dataset, label, settings)
            if index:
                train = _shots(train, label, name, settings)
            names.append(name)
            train_rows.append(train if index else train[: split.base_images or None])
            test_rows.append(test)
    shape = Shape(names, tasks, dataset.image_side, dataset.mirror, settings.augment)
    scored_on = dataset.train if tuning.enabled else dataset.test
    return Scenario(shape, dataset.train.images, scored_on.images, train_rows, test_rows)


def _shuffled_rows(part: LabelledImages, label: int, purpose: str) -> np.ndarray:
    # Shuffled, since a folder's first files are often all of one subtype.
    return stream(SUBSET_SEED, f"{purpose} subset {label}").permutation(np.flatnonzero(part.labels == label))


def _class_rows(dataset: Dataset, label: int, settings: RunSettings) -> tuple[np.ndarray, np.ndarray]:
    train = _shuffled_rows(dataset.train, label, "train")
    if settings.tuning.enabled:
        kept = len(train) - max(1, int(len(train) * HELD_OUT_SHARE))
        train, test = train[:kept], train[kept:]
    else:
        test = _shuffled_rows(dataset.test, label, "test")
    if not (len(train) and len(test)):
        raise UserError(
            f"The class '{dataset.class_names[label]}' has {len(train)} training and {len(test)} test images. "
            "Give it at least one of each."
        )
    return train, test[: settings.split.test_images or None]


def _shots(rows: np.ndarray, label: int, name: str, settings: RunSettings) -> np.ndarray:
    """The first of one order per seed, so that the 1-shot image is the first of the 5."""
    if settings.shots > len(rows):
        raise UserError(
            f"{settings.shots} shots were asked for, but the class '{name}' has only {len(rows)} training images. "
            "Lower --shots."
        )
    return stream(settings.seed, f"shots {label}").permutation(rows)[: settings.shots]
