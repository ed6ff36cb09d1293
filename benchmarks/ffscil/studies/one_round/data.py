"""The study's data: synthetic, frozen image features, and intents on a frozen sentence encoder."""

import json
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.text import embed_texts
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.files import hash_json
from ffscil.io.paths import data_dir
from ffscil.randomness import stream
from ffscil.studies.image_features import ImageFeatures
from ffscil.studies.study import Setup, Source

from .population import Pools
from .settings import OneRoundSettings

SUPPORT, VALIDATION, TEST = 10, 5, 20  # examples per class; the training pool's are a setting
DOMAINS = 10


def _stacked(by_class: Sequence[Tensor]) -> Tensor:
    least = min(map(len, by_class))
    return functional.normalize(torch.stack([features[:least] for features in by_class]), dim=2)


def _pools(train: Tensor, test: Tensor, domains: np.ndarray) -> Pools:
    rest = train.shape[1] - SUPPORT - VALIDATION
    own, support, validation = train.split([rest, SUPPORT, VALIDATION], 1)
    return Pools(own, support, validation, test, domains)


def load_source(setup: Setup, settings: OneRoundSettings) -> Source:
    if setup.dataset == "synthetic":
        return Source("synthetic regression", "synthetic", lambda: None)
    if setup.dataset == "clinc150":
        return _intents(setup, settings)
    images = ImageFeatures(setup)

    def content() -> Pools:
        train = _stacked(images.by_class("train", settings.per_class + SUPPORT + VALIDATION, 2 + SUPPORT + VALIDATION))
        means = train[:, : -SUPPORT - VALIDATION].mean(1).numpy()
        domains = KMeans(min(DOMAINS, max(1, len(means) // 3)), n_init=4, random_state=0).fit_predict(means)
        return _pools(train, _stacked(images.by_class("test", TEST)), domains)

    notes = ["A domain is a k-means cluster of the classes' means.", *images.dataset.notes]
    return Source(images.label, images.fingerprint, content, notes)


def _intents(setup: Setup, settings: OneRoundSettings) -> Source:
    root = data_dir(setup.data)
    folder = root if (root / "data_full.json").is_file() else root / "clinc150"
    try:
        splits, domains = (json.loads((folder / name).read_bytes()) for name in ("data_full.json", "domains.json"))
        intents = {intent: at for at, domain in enumerate(sorted(domains)) for intent in sorted(domains[domain])}
        texts: dict[str, dict[str, list[str]]] = {}
        for split in ("train", "test"):
            texts[split] = {intent: [] for intent in intents}
            for text, intent in splits[split]:
                texts[split][intent].append(text)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read CLINC150 in {folder} ({error!r}). Give --data a folder with data_full.json and domains.json, "
            "from github.com/clinc/oos-eval."
        ) from error
    counts = {"train": settings.per_class + SUPPORT + VALIDATION, "test": TEST}
    for split, count in counts.items():
        if (least := min(map(len, texts[split].values()))) < count:
            raise UserError(f"An intent has {least} {split} queries, but the study needs {count}. Lower per_class.")

    def embedded(split: str) -> Tensor:
        chosen = [
            own[at]
            for intent, own in texts[split].items()
            for at in stream(0, f"{split} subset {intent}").permutation(len(own))[: counts[split]]
        ]
        say(f"Encoding {len(chosen)} {split} queries")
        order = sorted(range(len(chosen)), key=lambda at: len(chosen[at]))  # so that batches need little padding
        features = embed_texts(settings.text_encoder, [chosen[at] for at in order], "text_encoder")[0]
        return functional.normalize(features[np.argsort(order)]).view(len(intents), counts[split], -1)

    def content() -> Pools:
        return _pools(embedded("train"), embedded("test"), np.array([*intents.values()]))

    label = f"CLINC150 intents ({settings.text_encoder.rpartition('/')[2]})"
    return Source(label, hash_json([texts, intents]), content)
