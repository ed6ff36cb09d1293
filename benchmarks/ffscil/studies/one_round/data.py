"""The study's data (synthetic, image features or intents), the clients' distributions over it, and their episodes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.text import embed_texts, load_encoder
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.files import hash_json
from ffscil.io.paths import data_dir
from ffscil.randomness import stream
from ffscil.studies.run import drawn_clients
from ffscil.studies.sources import ImageFeatures, Setup, Source
from ffscil.tensors import Tensors, digest

from .settings import OneRoundSettings

Purpose = Literal["train", "validation", "test"]
UNEQUAL_RANGE = 4.0  # K, and synthetic noise, lie between a quarter and four times the setting
SYNTHETIC_SHIFT = 3.0  # the largest norm of a client's mean
SUPPORT, VALIDATION, TEST = 10, 5, 20  # examples per class; the training pool's are a setting
DOMAINS = 10


@dataclass(frozen=True)
class Episode:
    """A client's labelled shots, and the queries on which its adaptation is judged."""

    support: Tensor
    support_targets: Tensor
    query: Tensor
    query_targets: Tensor


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class Population(ABC):
    """The clients' distributions. They and the episodes follow from the seed, and never from the method."""

    width: int
    outputs: int
    public: Tensor  # unlabelled features that no episode of training or testing queries
    truth: Tensors

    def __init__(self, settings: OneRoundSettings, seed: int) -> None:
        self.settings, self.seed, self.truth = settings, seed, {}
        self.shots = np.maximum(1, (settings.shots * self._factors("shots")).round()).astype(int)

    def _factors(self, purpose: str) -> np.ndarray:
        if self.settings.shift != "unequal":
            return np.ones(self.settings.clients)
        return UNEQUAL_RANGE ** stream(self.seed, purpose).uniform(-1, 1, self.settings.clients)

    def drawn(self, round_index: int) -> list[int]:
        count = min(self.settings.clients, self.settings.clients_per_round)
        return drawn_clients(self.seed, round_index, self.settings.clients, count)

    def episode(self, client: int, number: int, purpose: Purpose) -> Episode:
        return self._episode(client, stream(self.seed, f"{purpose} episode", 0, number, client), purpose)

    @abstractmethod
    def _episode(self, client: int, random: np.random.Generator, purpose: Purpose) -> Episode: ...


class Synthetic(Population):
    """y = (w_g + B a_i)' x + noise. Outside training the queries have no noise, so their error is the excess risk."""

    def __init__(self, settings: OneRoundSettings, seed: int) -> None:
        super().__init__(settings, seed)
        self.width, self.outputs = settings.width, 1
        random, clients = stream(seed, "truth"), settings.clients
        head = random.normal(size=(self.width, 1)) / self.width**0.5
        means = random.normal(size=(clients, self.width)) / self.width**0.5
        means *= random.uniform(0, SYNTHETIC_SHIFT, (clients, 1))  # always drawn, so that later draws are the same
        self._means = means if settings.shift == "domain" else np.zeros_like(means)
        self.public = _tensor(random.normal(size=(512, self.width)) + self._means[random.integers(clients, size=512)])
        basis = np.linalg.qr(random.normal(size=(self.width, settings.true_rank)))[0]
        self._weights = head + basis @ random.normal(size=(clients, settings.true_rank, 1)) / settings.true_rank**0.5
        self._deviations = settings.deviation * self._factors("noise")
        self.truth = {"head": _tensor(head), "basis": _tensor(basis)}

    def _episode(self, client: int, random: np.random.Generator, purpose: Purpose) -> Episode:
        def drawn(count: int, deviation: float) -> tuple[Tensor, Tensor]:
            features = random.normal(size=(count, self.width)) + self._means[client]
            targets = features @ self._weights[client] + deviation * random.normal(size=(count, 1))
            return _tensor(features), _tensor(targets)

        query = drawn(self.settings.queries, self._deviations[client] if purpose == "train" else 0.0)
        return Episode(*drawn(self.shots[client], self._deviations[client]), *query)


@dataclass(frozen=True)
class Pools:
    """Unit features as (class, example, width), in four disjoint sets."""

    train: Tensor
    support: Tensor  # of validation and test episodes
    validation: Tensor  # their queries
    test: Tensor
    domains: np.ndarray  # of each class


class Classes(Population):
    """A client has its own mix of classes: by a Dirichlet draw, or all those of one domain."""

    def __init__(self, settings: OneRoundSettings, seed: int, pools: Pools, device: torch.device) -> None:
        super().__init__(settings, seed)
        self._pools = {name: getattr(pools, name).to(device) for name in ("train", "support", "validation", "test")}
        self.outputs, _, self.width = pools.train.shape
        self.public = self._pools["validation"].flatten(0, 1)
        if settings.shift == "domain":
            domains = np.resize(np.unique(pools.domains), settings.clients)
            shares = (pools.domains == domains[:, None]).astype(float)
        else:
            alpha = np.full(self.outputs, settings.concentration / self.outputs)
            shares = stream(seed, "label shares").dirichlet(alpha, settings.clients)
        self._shares = shares / shares.sum(1, keepdims=True)

    def _episode(self, client: int, random: np.random.Generator, purpose: Purpose) -> Episode:
        def drawn(count: int, pool: str, examples: np.ndarray | int) -> tuple[Tensor, Tensor]:
            labels = torch.tensor(random.choice(self.outputs, count, p=self._shares[client]))
            features = self._pools[pool][labels, torch.tensor(random.choice(examples, count))]
            return features, torch.nn.functional.one_hot(labels, self.outputs).float()

        shots, queries = self.shots[client], self.settings.queries
        if purpose == "train":  # the halves keep an example out of its own episode's queries
            halves = np.array_split(random.permutation(self._pools["train"].shape[1]), 2)
            return Episode(*drawn(shots, "train", halves[0]), *drawn(queries, "train", halves[1]))
        query = drawn(queries, purpose, self._pools[purpose].shape[1])
        return Episode(*drawn(shots, "support", self._pools["support"].shape[1]), *query)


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

    return images.source(content, "A domain is a k-means cluster of the classes' means.")


def _intents(setup: Setup, settings: OneRoundSettings) -> Source:
    root = data_dir(setup.data)
    folder = root if (root / "data_full.json").is_file() else root / "clinc150"
    cure = "Give --data a folder with data_full.json and domains.json, from github.com/clinc/oos-eval."
    if not folder.exists():
        raise setup.absent(f"Cannot find CLINC150 in {root}. {cure}")
    try:
        splits, domains = (json.loads((folder / name).read_bytes()) for name in ("data_full.json", "domains.json"))
        intents = {intent: at for at, domain in enumerate(sorted(domains)) for intent in sorted(domains[domain])}
        texts: dict[str, dict[str, list[str]]] = {}
        for split in ("train", "test"):
            texts[split] = {intent: [] for intent in intents}
            for text, intent in splits[split]:
                texts[split][intent].append(text)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read CLINC150 in {folder} ({error!r}). {cure}") from error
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

    def hash_weights() -> str:
        model, tokenizer = load_encoder(settings.text_encoder, "text_encoder")
        # A pooler is never read, and is drawn at random where the file has none.
        weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("pooler.")}
        return hash_json([digest(weights), tokenizer.get_vocab()])

    label = f"CLINC150 intents ({settings.text_encoder.rpartition('/')[2]})"
    return Source(label, hash_json([texts, intents]), content, hash_weights=hash_weights)
