"""Images that stay at their sites. Each site picks its shots and subsets alone, knowing nothing of the others.

A real site, the server and the simulation all build their scenario here, which is why their figures agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from ffscil.errors import UserError, listing
from ffscil.images.dataset import (
    UNUSED,
    ArrayImages,
    Dataset,
    ImageSource,
    LabelledImages,
    NamedSites,
    unreadable_images,
)
from ffscil.images.decoding import PROVENANCE_KEY, parse_range
from ffscil.io.console import some_of
from ffscil.io.files import hash_file, hash_json
from ffscil.io.spellings import without_spelling
from ffscil.protocol.scenario import SUBSET_SEED, Scenario, build_scenario
from ffscil.randomness import stream
from ffscil.settings import DataSettings, RunSettings
from ffscil.tasks import Shape, Task

DATASET = "sites"


def loader() -> ModuleType:
    return import_module(f"ffscil.datasets.{DATASET}")


@dataclass(frozen=True)
class SitesDataset(Dataset):
    """Training and test images share one source, and `sites` gives the site of each of its rows."""

    @property
    def site_names(self) -> list[str]:
        assert self.named_sites is not None
        return self.named_sites.names


@dataclass(frozen=True)
class SitesScenario(Scenario):
    """A scenario in which each site has picked its own images, up to `image_cap` of a class."""


@dataclass(frozen=True)
class ChainedImages:
    """The images of several sites, one site after another."""

    sources: Sequence[ImageSource]
    starts: np.ndarray  # the first row of each

    def _located(self, row: int) -> tuple[ImageSource, int]:
        index = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.sources[index], int(row - self.starts[index])

    def read(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return self.sources[0].read(rows)
        return np.concatenate([source.read(np.array([own])) for source, own in map(self._located, rows)])

    def unreadable(self, rows: np.ndarray) -> dict[int, str]:
        problems = {}
        for row in rows.tolist():
            source, own = self._located(row)
            if found := source.unreadable(np.array([own])):
                problems[row] = found[own]
        return problems

    def name(self, row: int) -> str:
        source, own = self._located(row)
        return source.name(own)

    def fingerprint(self) -> str:
        return hash_json([source.fingerprint() for source in self.sources])


def joined(parts: Mapping[str, Dataset], sites: Sequence[str], classes: list[str], data: DataSettings) -> SitesDataset:
    """Join the data sets of some or all of the `sites`, under the run's class numbers. Other classes are left out."""
    classes_of = {name: part.class_names for name, part in parts.items()}
    require_same_spellings(classes_of, classes)
    label_of = {name: label for label, name in enumerate(classes)}

    def labels(part: Dataset, split: LabelledImages) -> np.ndarray:
        # The last entry is where UNUSED, which is -1, points.
        return np.array([*(label_of.get(name, UNUSED) for name in part.class_names), UNUSED])[split.labels]

    sizes = [len(part.train.labels) for part in parts.values()]
    images = ChainedImages([part.train.images for part in parts.values()], np.cumsum([0, *sizes[:-1]]))
    train = LabelledImages(images, np.concatenate([labels(part, part.train) for part in parts.values()]))
    test = LabelledImages(images, np.concatenate([labels(part, part.test) for part in parts.values()]))
    site_of_row = np.repeat([sites.index(name) for name in parts], sizes)
    pixel_range = parse_range(data.pixel_range)
    return SitesDataset(
        classes,
        train,
        test,
        data.image_side,
        sites=site_of_row,
        named_sites=NamedSites(list(sites), site_of_row),
        notes=(
            f"The clients are {len(sites)} sites, and each picks its shots and tests on its own images.",
            *left_out_notes(classes_of, classes),
        ),
        provenance={PROVENANCE_KEY: list(pixel_range)} if pixel_range else {},
    )


def require_same_spellings(classes_of: Mapping[str, Sequence[str]], classes: Sequence[str]) -> None:
    """Refuse a site's class that differs from one of the run's only in letter case, spacing or the like."""
    spelling_of = {without_spelling(name): name for name in classes}
    for site, names in classes_of.items():
        for name in filter(None, names):
            if (other := spelling_of.get(without_spelling(name), name)) != name:
                holders = [f"at site {holder}" for holder, held in classes_of.items() if other in held]
                raise UserError(
                    f"The class '{name}' of site {site} is spelt '{other}' {next(iter(holders), 'in the run')}. Use "
                    "one spelling if they are the same, or else names that differ in more than case and spacing."
                )


def left_out_notes(classes_of: Mapping[str, Sequence[str]], classes: Sequence[str]) -> list[str]:
    """Write a note for each site that has classes which the run lacks."""
    notes, known = [], set(classes)
    for site, names in classes_of.items():
        if left_out := [name for name in names if name and name not in known]:
            which = "these" if known.intersection(names) else "all"
            notes.append(f"The run lacks {which} classes of site {site}, so they are left out: {some_of(left_out)}.")
    return notes


def require_separate_test_images(site: Dataset) -> None:
    """Refuse a private site whose test images include training images, since its test counts have no noise."""
    if copies := site.copied_tests:
        raise UserError(
            f"These test images are also training images:{listing(copies, 5)}\nTest results are sent without noise, "
            "which would break the privacy of those images. Remove them from one of the two splits."
        )


def without_images(sites: Sequence[str], classes: list[str], data: DataSettings) -> SitesDataset:
    """Make the server's data set: the classes, each with a training and a test placeholder at every site."""
    labels, unused = np.arange(len(classes)), np.full(len(classes), UNUSED)
    blanks = ArrayImages(np.zeros((2 * len(classes), 1, 1, 3), np.uint8))
    train, test = np.concatenate([labels, unused]), np.concatenate([unused, labels])
    part = Dataset(classes, LabelledImages(blanks, train), LabelledImages(blanks, test), data.image_side)
    return joined(dict.fromkeys(sites, part), sites, classes, data)


def shape_of(dataset: SitesDataset, settings: RunSettings) -> Shape:
    """Work out the tasks, which follow from the classes and the settings, whatever images there are."""
    if settings.tuning.enabled:
        raise UserError("Tuning needs all images in one place. Tune with --dataset folder, on images that you hold.")
    placeholders = without_images(dataset.site_names[:1], dataset.class_names, settings.data)
    return build_scenario(placeholders, settings.model_copy(update={"shots": 1})).shape


def image_cap(settings: RunSettings, task: Task) -> int:
    """Return the most training images that a site uses of one of the task's classes, or 0 if it uses all."""
    return settings.split.base_images if task.is_base or settings.shots == "all" else settings.shots


def _lowest_hashes(images: ImageSource, rows: np.ndarray, seed: int, most: int) -> np.ndarray:
    """Pick the distinct files with the lowest seeded hashes, so that one file more or less changes at most one pick."""
    if len(rows) == 1:  # such as the server's placeholder, which is no file
        return rows
    try:
        hashes = [hash_json([seed, hash_file(Path(images.name(row)))]) for row in rows.tolist()]
    except OSError as error:
        raise unreadable_images([str(error)]) from error
    return rows[np.unique(hashes, return_index=True)[1][: most or None]]


def scenario_of_sites(dataset: SitesDataset, settings: RunSettings) -> SitesScenario:
    """Let each site pick its images. `shots` and the caps under `split` count the images of a class at one site."""
    assert dataset.sites is not None
    shape, sites = shape_of(dataset, settings), dataset.sites

    def chosen(part: LabelledImages, name: str, seed: int, purpose: str, most: int) -> np.ndarray:
        rows = np.flatnonzero(part.labels == dataset.class_names.index(name))
        picks = [rows[:0]]
        for site in np.unique(sites[rows]).tolist():
            own = rows[sites[rows] == site]
            if part is dataset.train and settings.privacy.epsilon:  # a shuffle would change with the number of files
                picks.append(_lowest_hashes(part.images, own, seed, most))
            else:
                picks.append(stream(seed, f"{purpose} {name}", client=site).permutation(own)[: most or None])
        return np.concatenate(picks)

    train_rows = []
    for task in shape.tasks:
        is_subset = task.is_base or settings.shots == "all"
        seed, purpose = (SUBSET_SEED, "train subset") if is_subset else (settings.seed, "shots")
        for name in shape.class_names[task.classes]:
            train_rows.append(chosen(dataset.train, name, seed, purpose, image_cap(settings, task)))
    test_rows = [
        chosen(dataset.test, name, SUBSET_SEED, "test subset", settings.split.test_images) for name in shape.class_names
    ]
    # A partition counts the sites by the highest number here, and a real site holds the rows of just one.
    all_sites = np.append(sites, len(dataset.site_names) - 1)
    images = dataset.train.images
    return SitesScenario(shape, images, images, train_rows, test_rows, all_sites, dataset.named_sites)


def checked_scenario(dataset: SitesDataset, settings: RunSettings) -> Scenario:
    """Build the scenario of a data set that has every site, and check that each class has images."""
    scenario = scenario_of_sites(dataset, settings)
    require_images(scenario.shape.class_names, counts_of(scenario.train_rows), counts_of(scenario.test_rows))
    return scenario


def counts_of(rows_by_class: Sequence[np.ndarray]) -> list[int]:
    return [len(rows) for rows in rows_by_class]


def tested_at(scenario: Scenario, site: int) -> Scenario:
    """Return the scenario with the test images of one site alone."""
    assert scenario.sites is not None
    return replace(scenario, test_rows=[rows[scenario.sites[rows] == site] for rows in scenario.test_rows])


def require_images(class_names: Sequence[str], train: Sequence[int], test: Sequence[int]) -> None:
    """Refuse a class that lacks training or test images. The counts are by class, over all sites."""
    for name, trained, tested in zip(class_names, train, test, strict=True):
        if not (trained and tested):
            raise UserError(
                f"No site has a {'test' if trained else 'training'} image of the class '{name}'. Give a site some, "
                "check its spelling at each site, or leave it out of the list of classes."
            )
