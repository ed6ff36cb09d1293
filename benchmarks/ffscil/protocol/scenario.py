"""Which classes and images each task has. It depends on the data, the settings and the seed, never on the method."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ffscil.errors import UserError, listing, suggestion
from ffscil.images.dataset import Dataset, ImageSource, LabelledImages, NamedSites, hold_out, unreadable_images
from ffscil.io.files import hash_json
from ffscil.io.spellings import without_spelling
from ffscil.protocol.sizes import split_sizes, task_sizes
from ffscil.randomness import stream
from ffscil.settings import RunSettings
from ffscil.tasks import Shape, Task


def class_stream(order: Sequence[int], task_sizes: Sequence[int]) -> list[list[int]]:
    """Give the classes of each task. Classes beyond the last task are left out."""
    return [list(order[start:stop]) for start, stop in pairwise([0, *accumulate(task_sizes)])]


SUBSET_SEED = 0  # a profile's subset is one fixed draw, whatever the run's seed
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Scenario:
    shape: Shape
    train_images: ImageSource
    test_images: ImageSource
    train_rows: list[np.ndarray]  # by class, in order of arrival; a row recurs where clients' own shots overlap
    test_rows: list[np.ndarray]
    sites: np.ndarray | None = None  # by row of the training images, where the data names its clients
    named_sites: NamedSites | None = None

    def split_hash(self) -> str:
        rows = [[part.tolist() for part in split] for split in (self.train_rows, self.test_rows)]
        return hash_json([self.shape.class_names, [task.stop for task in self.shape.tasks], rows])

    def check_images(self) -> None:
        problems = [*self.train_images.unreadable(np.concatenate(self.train_rows)).values()]
        problems += self.test_images.unreadable(np.concatenate(self.test_rows)).values()
        if problems:
            raise unreadable_images(problems)


def _given_order(dataset: Dataset, names: Sequence[str]) -> list[int]:
    """Find the classes that the user lists. A name may differ in case and spacing, unless that could be two classes."""
    if dataset.task_sizes or dataset.listed is not None:
        source = "task column already gives" if dataset.task_sizes else "index lists already give"
        raise UserError(f"The data's {source} each class its task, so split.class_order cannot. Leave out one of them.")
    labels = {name: label for label, name in enumerate(dataset.class_names)}
    spellings = Counter(map(without_spelling, labels))
    loosely = {
        without_spelling(name): label for name, label in labels.items() if spellings[without_spelling(name)] == 1
    }
    order = []
    for name in names:
        if (label := labels.get(name, loosely.get(without_spelling(name)))) is None:
            hint = f" Did you mean '{nearest}'?" if (nearest := suggestion(name, labels)) else ""
            raise UserError(
                f"split.class_order has {name[:100]!r}, which is no class of this data.{hint} List only the names of "
                f"its {len(labels)} classes, such as '{dataset.class_names[0]}', with no heading."
            )
        order.append(label)
    counts = Counter(order)
    if repeated := [name for name, label in labels.items() if counts[label] > 1]:
        raise UserError(f"split.class_order has these classes more than once. Keep one of each:{listing(repeated)}")
    if missing := [name for name, label in labels.items() if not counts[label]]:
        raise UserError(
            "split.class_order must list every class. Add these, at the end if split.few_shot_tasks is to leave them "
            f"out:{listing(missing)}"
        )
    return order


def build_scenario(dataset: Dataset, settings: RunSettings) -> Scenario:
    split, tuning, federation = settings.split, settings.tuning, settings.federation
    order = _given_order(dataset, split.class_order) if split.class_order else list(range(len(dataset.class_names)))
    if split.shuffle_classes:
        order = stream(settings.seed, "class order").permutation(len(order)).tolist()
    sizes = split_sizes(dataset, split)
    if tuning.enabled:
        sizes = task_sizes(sizes[0], tuning.base_classes, tuning.ways, tuning.few_shot_tasks, "tuning")

    held_out = _tuning_rows(dataset) if tuning.enabled else None
    tasks, names, train_rows, test_rows = [], list[str](), [], []
    for index, classes in enumerate(class_stream(order, sizes)):
        rounds = federation.rounds if index else federation.base_rounds
        shared = (federation.few_shot_images if index else federation.base_images) == "shared" and dataset.sites is None
        tasks.append(Task(index, len(names), len(names) + len(classes), rounds, shared))
        for label in classes:
            train, test = _class_rows(dataset, label, held_out, settings)
            names.append(dataset.class_names[label])
            if index == 0 or settings.shots == "all":
                train_rows.append(train[: split.base_images or None])
            else:
                train_rows.append(_shots(dataset, train, label, settings.shots, settings))
            test_rows.append(test)
    shape = Shape(names, tasks, dataset.image_side, dataset.mirror, settings.augment, settings.crops, settings.query)
    scored_on = dataset.train if tuning.enabled else dataset.test
    return Scenario(
        shape, dataset.train.images, scored_on.images, train_rows, test_rows, dataset.sites, dataset.named_sites
    )


def shuffled_rows(part: LabelledImages, label: int, purpose: str) -> np.ndarray:
    # Shuffled, since a folder's first files are often all of one subtype.
    return stream(SUBSET_SEED, f"{purpose} subset {label}").permutation(np.flatnonzero(part.labels == label))


def _training_rows(dataset: Dataset, label: int) -> np.ndarray:
    rows = shuffled_rows(dataset.train, label, "train")
    return rows if dataset.listed is None else rows[np.isin(rows, dataset.listed)]


def _tuning_rows(dataset: Dataset) -> np.ndarray:
    """Give the training rows on which tuning is scored, which are the last of each class."""
    queues = [_training_rows(dataset, label)[::-1] for label in range(len(dataset.class_names))]
    return hold_out(queues, [max(1, int(len(queue) * HELD_OUT_SHARE)) for queue in queues], dataset.originals)


def _class_rows(
    dataset: Dataset, label: int, held_out: np.ndarray | None, settings: RunSettings
) -> tuple[np.ndarray, np.ndarray]:
    train = _training_rows(dataset, label)
    if held_out is not None:
        is_held = np.isin(train, held_out)
        train, test = train[~is_held], train[is_held]
    else:
        test = shuffled_rows(dataset.test, label, "test")
    if not (len(train) and len(test)):
        raise UserError(
            f"The class '{dataset.class_names[label]}' has {len(train)} training and {len(test)} test images. "
            "Give it at least one of each, and not copies of one image."
        )
    return train, test[: settings.split.test_images or None]


def _shots(dataset: Dataset, rows: np.ndarray, label: int, shots: int, settings: RunSettings) -> np.ndarray:
    """Take the first rows of one order per seed, so that the 1-shot image is the first of the 5."""
    if dataset.listed is None:
        rows = stream(settings.seed, f"shots {label}").permutation(rows)
    else:
        rows = dataset.listed[np.isin(dataset.listed, rows)]
    own = settings.federation.few_shot_images == "own"
    if own and dataset.sites is not None:
        sites = dataset.sites[rows]
        return np.concatenate([rows[sites == site][:shots] for site in np.unique(sites)])
    if shots > len(rows):
        raise UserError(
            f"{shots} shots were asked for, but the class '{dataset.class_names[label]}' has only {len(rows)} "
            "training images. Lower --shots."
        )
    return _own_shots(rows, shots, settings.federation.clients, settings.seed, label) if own else rows[:shots]


def _own_shots(rows: np.ndarray, shots: int, clients: int, seed: int, label: int) -> np.ndarray:
    """List every client's first shot, then every client's second, and so on.

    The clients' shots are disjoint for as long as the class has enough images. After that each client draws from all
    the images that it lacks, so two clients may hold the same one, as in UOPP's release.
    """
    disjoint = min(shots, len(rows) // clients)
    dealt = rows[: disjoint * clients].reshape(disjoint, clients)
    if disjoint == shots:
        return dealt.ravel()
    drawn = [
        stream(seed, f"further shots {label}", client=client).permutation(np.setdiff1d(rows, dealt[:, client]))
        for client in range(clients)
    ]
    return np.concatenate([dealt, np.stack(drawn, axis=1)])[:shots].ravel()
