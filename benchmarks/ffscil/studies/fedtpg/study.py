"""The FedTPG study: each run trains one method on all data sets' base classes, and tests it on base and new."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from tqdm import tqdm

from ffscil.devices import choose_compute
from ffscil.errors import UserError
from ffscil.images.dataset import LabelledImages, load_dataset
from ffscil.io.console import say
from ffscil.io.files import hash_json
from ffscil.io.paths import data_dir
from ffscil.method import CHUNK, Phase
from ffscil.protocol.history import Stored, Tally
from ffscil.randomness import stream
from ffscil.registry import find_dataset
from ffscil.studies.findings import Findings
from ffscil.studies.record import StudyRecord
from ffscil.studies.run import Trial, drawn_clients, rounds
from ffscil.studies.sources import Setup, Source
from ffscil.studies.study import Changes, Study
from ffscil.tensors import value_count

from .clip import FrozenClip, aligned_stand_in, load_clip, stated_normalisation
from .data import Collection, Images, client_blocks, digit_collections, read_collection, split_files
from .report import METHODS, add_results
from .settings import TpgSettings
from .training import Problem, PromptFederation

STAND_IN = "stand-in"
STAND_IN_NOTE = (
    "A small stand-in, aligned on other images of the digits, takes CLIP's place. These are no CLIP results."
)
CLIP_SIDE = 224


class Scores(Stored):
    local: float
    base: float
    new: float


class Figures(Stored):
    accuracy: Annotated[dict[str, Scores], Field(min_length=1)]  # by data set
    clients: Tally
    parameters: Tally


def problem(clip: FrozenClip, collection: Collection, split: str, labels: range, most: int, seed: int) -> Problem:
    """Encode `most` images of each of these classes, drawn by the seed, or all for 0. The labels restart at 0."""
    images: Images = getattr(collection, split)
    parts = [
        stream(seed, f"{collection.name} {split} {label}").permutation(np.flatnonzero(images.labels == label))
        for label in labels
    ]
    rows = np.concatenate([part[: most or None] for part in parts])
    chunks = tqdm(np.array_split(rows, range(CHUNK, len(rows), CHUNK)), collection.name, delay=5, leave=False)
    features = torch.cat([clip.image_features(images.read(chunk, clip.side)) for chunk in chunks])
    targets = torch.tensor(images.labels[rows] - labels.start, device=clip.device)
    return Problem(collection.names(labels), collection.template, features, targets)


def _check(collection: Collection) -> None:
    if len(collection.classes) < 4:
        raise UserError(f"{collection.name} has {len(collection.classes)} classes. Give it 2 base and 2 new at least.")
    for split, labels in (("train", collection.base), ("test", range(len(collection.classes)))):
        for label in set(labels) - set(getattr(collection, split).labels.tolist()):
            raise UserError(
                f"The class '{collection.classes[label]}' of {collection.name} has no {split} image. Add one."
            )


class FedTpg(Study):
    Settings = TpgSettings
    own_datasets = ("coop",)

    def dataset_at(self, data: Path) -> str | None:
        return "coop" if split_files(data) else None

    def cases(self, setup: Setup) -> list[Changes]:
        return [{"method": method} for method in METHODS]

    def _collections(self, setup: Setup, settings: TpgSettings) -> tuple[list[Collection], str]:
        if setup.dataset == "digits":
            return digit_collections(), "digits"
        if setup.dataset == "coop":
            if not (files := split_files(data_dir(setup.data))):
                raise setup.absent(
                    f"{data_dir(setup.data)} has no split_zhou_*.json. Give --data the folder of CoOp's data."
                )
            known, pixel_range = self.description["coop"], setup.reading.pixel_range
            read = [read_collection(file, known, settings.template, pixel_range) for file in files]
            if len({collection.name for collection, _ in read}) < len(read):
                raise UserError("Two split files under --data have the same name. Rename or remove one.")
            return [collection for collection, _ in read], hash_json([fingerprint for _, fingerprint in read])
        dataset = load_dataset(setup.dataset, setup.data, setup.reading.model_copy(update={"image_side": CLIP_SIDE}))

        def images(part: LabelledImages) -> Images:
            return Images(part.labels, lambda rows, side: part.images.read(rows))

        label = find_dataset(setup.dataset).label
        train, test = images(dataset.train), images(dataset.test)
        collection = Collection(
            label, dataset.class_names, settings.template, train, test, dataset.notes, dataset.remarks
        )
        return [collection], dataset.fingerprint()

    def source(self, setup: Setup, settings: TpgSettings) -> Source:
        is_stand_in, compute = settings.clip == STAND_IN, choose_compute(setup.device, "fp32")
        if is_stand_in and setup.dataset != "digits":
            raise UserError("The stand-in knows only the digits. Set clip to a real one, or use --profile laptop.")
        collections, fingerprint = self._collections(setup, settings)
        notes = [STAND_IN_NOTE] if is_stand_in else []
        for collection in collections:
            _check(collection)
            whose = f"{collection.name}: " if len(collections) > 1 else ""
            notes += [whose + note for note in collection.notes]
            for remark in collection.remarks:
                say(whose + remark)

        @cache
        def content() -> tuple[FrozenClip, list[Collection]]:
            if is_stand_in:
                clip = aligned_stand_in(compute)
            else:
                clip = load_clip(settings.clip, compute, stated_normalisation(settings.clip))
            if clip.width % settings.heads:
                raise UserError(f"heads is {settings.heads}. Set it to a divisor of CLIP's width, {clip.width}.")
            return clip, collections

        def hash_weights() -> str:
            return "" if is_stand_in else content()[0].weights_hash()

        files = [collection.files_hash for collection in collections if collection.files_hash]
        data = f"{len(collections)} data sets" if len(collections) > 2 else " and ".join(c.name for c in collections)
        model = "a stand-in for CLIP" if is_stand_in else Path(settings.clip).name
        return Source(f"{data} on {model}", fingerprint, content, notes, hash_weights, files)

    def measure(
        self, trial: Trial, settings: TpgSettings, content: tuple[FrozenClip, list[Collection]]
    ) -> dict[str, Any]:
        clip, collections = content
        federation = PromptFederation(settings, clip)
        blocks = {one.name: client_blocks(len(one.base), settings.classes_per_client) for one in collections}
        phases = [] if settings.method == "zero-shot" else rounds(settings.rounds)
        problems = [
            problem(clip, one, "train", block, settings.shots, trial.seed)
            for one in collections
            for block in blocks[one.name]
            if phases  # without training, no training image is read
        ]

        def clients(phase: Phase) -> Iterator[tuple[int, Problem]]:
            count = max(1, int(settings.client_share * len(problems)))
            return ((one, problems[one]) for one in drawn_clients(trial.seed, phase.round, len(problems), count))

        state = trial.federate(federation, federation.initial_state, phases, clients)

        def scores(collection: Collection) -> dict[str, float]:
            base, new = (
                problem(clip, collection, "test", half, settings.test_images, 0)
                for half in (collection.base, collection.new)
            )
            return {
                "local": fmean(federation.accuracy(state, base.among(block)) for block in blocks[collection.name]),
                "base": federation.accuracy(state, base),
                "new": federation.accuracy(state, new),
            }

        return {
            "accuracy": {collection.name: scores(collection) for collection in collections},
            "clients": sum(map(len, blocks.values())),
            "parameters": value_count(state),
        }

    @staticmethod
    def check_figures(record: StudyRecord) -> None:
        Figures.model_validate(record.figures, strict=True)

    def describe(self, findings: Findings) -> None:
        add_results(findings, self.description["published"])
