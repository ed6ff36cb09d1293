"""Images that stay at their sites. Each site picks its shots and subsets alone, knowing nothing of the others.

A real site, the server and the simulation all build their scenario here, which is why their figures agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

import numpy as np

from ffscil.errors import UserError
from ffscil.images.dataset import UNUSED, ArrayImages, Dataset, ImageSource, LabelledImages, NamedSites
from ffscil.images.decoding import PROVENANCE_KEY, parse_range
from ffscil.io.files import hash_json
from ffscil.protocol.scenario import SUBSET_SEED, Scenario, build_scenario
from ffscil.randomness import stream
from ffscil.settings import DataSettings, RunSettings
from ffscil.tasks import Shape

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
    """The data sets of some or all of the `sites`, under the run's class numbers. Other classes are left out."""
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
        notes=(f"The clients are {len(sites)} sites, and each picks its shots and tests on its own images.",),
        provenance={PROVENANCE_KEY: list(pixel_range)} if pixel_range else {},
    )


def without_images(sites: Sequence[str], classes: list[str], data: DataSettings) -> SitesDataset:
    """What the server has: the classes, each with a placeholder for training and one for testing at every site."""
    labels, unused = np.arange(len(classes)), np.full(len(classes), UNUSED)
    blanks = ArrayImages(np.zeros((2 * len(classes), 1, 1, 3), np.uint8))
    train, test = np.concatenate([labels, unused]), np.concatenate([unused, labels])
    part = Dataset(classes, LabelledImages(blanks, train), LabelledImages(blanks, test), data.image_side)
    return joined(dict.fromkeys(sites, part), sites, classes, data)


def shape_of(dataset: SitesDataset, settings: RunSettings) -> Shape:
    """It follows from the classes and the settings, whatever images there are."""
    if settings.tuning.enabled:
        raise UserError("Tuning needs all images in one place. Tune with --dataset folder, on images that you hold.")
    placeholders = without_images(dataset.site_names[:1], dataset.class_names, settings.data)
    return build_scenario(placeholders, settings.model_copy(update={"shots": 1})).shape


def scenario_of_sites(dataset: SitesDataset, settings: RunSettings) -> Scenario:
    """`shots`, `split.base_images` and `split.test_images` count the images of one class at one site."""
    assert dataset.sites is not None
    shape, split, sites = shape_of(dataset, settings), settings.split, dataset.sites

    def chosen(part: LabelledImages, name: str, seed: int, purpose: str, most: int) -> np.ndarray:
        rows = np.flatnonzero(part.labels == dataset.class_names.index(name))
        picks = [
            stream(seed, f"{purpose} {name}", client=site).permutation(rows[sites[rows] == site])[: most or None]
            for site in np.unique(sites[rows]).tolist()
        ]
        return np.concatenate([rows[:0], *picks])

    base_names, novel_names = shape.class_names[: shape.tasks[0].stop], shape.class_names[shape.tasks[0].stop :]
    train_rows = [chosen(dataset.train, name, SUBSET_SEED, "train subset", split.base_images) for name in base_names]
    for name in novel_names:
        if settings.shots == "all":
            train_rows.append(chosen(dataset.train, name, SUBSET_SEED, "train subset", split.base_images))
        else:
            train_rows.append(chosen(dataset.train, name, settings.seed, "shots", settings.shots))
    test_rows = [
        chosen(dataset.test, name, SUBSET_SEED, "test subset", split.test_images) for name in shape.class_names
    ]
    # A partition counts the sites by the highest number here, and a real site holds the rows of just one.
    all_sites = np.append(sites, len(dataset.site_names) - 1)
    images = dataset.train.images
    return Scenario(shape, images, images, train_rows, test_rows, all_sites, dataset.named_sites)


def checked_scenario(dataset: SitesDataset, settings: RunSettings) -> Scenario:
    """Of a data set that has every site."""
    scenario = scenario_of_sites(dataset, settings)
    require_images(scenario.shape.class_names, counts_of(scenario.train_rows), counts_of(scenario.test_rows))
    return scenario


def counts_of(rows_by_class: Sequence[np.ndarray]) -> list[int]:
    return [len(rows) for rows in rows_by_class]


def tested_at(scenario: Scenario, site: int) -> Scenario:
    """With the test images of one site alone."""
    assert scenario.sites is not None
    return replace(scenario, test_rows=[rows[scenario.sites[rows] == site] for rows in scenario.test_rows])


def require_images(class_names: Sequence[str], train: Sequence[int], test: Sequence[int]) -> None:
    """The counts are by class, over all sites."""
    for name, trained, tested in zip(class_names, train, test, strict=True):
        if not (trained and tested):
            raise UserError(
                f"No site has a {'test' if trained else 'training'} image of the class '{name}'. Give a site some, "
                "check its spelling at each site, or leave it out of the list of classes."
            )


def is_private(settings: RunSettings) -> bool:
    return settings.privacy.epsilon > 0
