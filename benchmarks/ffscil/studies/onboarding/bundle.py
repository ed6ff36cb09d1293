"""A bundle: all that a joining site gets from the federation, in one safetensors file.

Beside the networks, it has summaries of the known classes in the table's own columns, standardised as the classifier's
inputs are. The check for drift rests on them.
"""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from scipy.stats import chi2
from torch import Tensor

from ffscil.errors import UserError
from ffscil.io.files import hash_json, write_atomic
from ffscil.tensors import Tensors, digest, group_of, grouped

from .federation import Records
from .settings import JoiningSettings

FORMAT_VERSION = 1  # the groups classes/, unexpanded/ and groups/ are optional, and any reader may ignore them
BUNDLE_FILE = "bundle.safetensors"
GROUP = "classes"  # of a bundle's tensors
LEAST_SPREAD = 0.01  # so that a column which is constant within a class still has a unit
DIRECTIONS = 24  # of the correlations that are kept, at most
LEAST_VARIANCE = 0.05  # along any direction, so that columns which nearly repeat each other do not decide alone
REACH_QUANTILE = 0.95
WILD = 30  # times the range of a column's central nine tenths


@dataclass(frozen=True)
class Bundle:
    """The tensors of a federation, with the names of its columns and classes, and the joining site's settings."""

    state: Tensors
    columns: list[str]
    classes: list[str]
    settings: JoiningSettings

    @property
    def is_expanded(self) -> bool:
        return "model/new.bias" in self.state

    @property
    def federations_state(self) -> Tensors:
        """Give the state as it was before any expansion, since the experts know only that representation."""
        state = {name: tensor for name, tensor in self.state.items() if not name.startswith("model/new.")}
        return state | grouped("model", group_of(self.state, "unexpanded"))

    def expanded(self, model: Tensors, names: list[str], outlines: Tensors) -> "Bundle":
        before = group_of(self.state, "model")
        replaced = {name: tensor for name, tensor in before.items() if not tensor.equal(model[name])}
        state = self.state | grouped("model", model) | grouped("unexpanded", replaced) | outlines
        return replace(self, state=state, classes=[*self.classes, *names])

    def write(self, path: Path) -> None:
        # The Fisher information serves only the EWC baseline, so it is not disclosed.
        tensors = {
            name: t.cpu().clone().contiguous() for name, t in self.state.items() if not name.startswith("fisher/")
        }
        settings = self.settings.model_dump(include=set(JoiningSettings.model_fields))
        content = {"columns": self.columns, "classes": self.classes, "settings": settings}
        about = content | {"format_version": FORMAT_VERSION, "checksum": hash_json([digest(tensors), content])}
        write_atomic(path, save(tensors, {"ffscil": json.dumps(about)}))


def read_bundle(path: Path) -> Bundle:
    path = path / BUNDLE_FILE if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["ffscil"])
            state = {name: file.get_tensor(name) for name in list(file.keys())}
        if about["format_version"] > FORMAT_VERSION:
            raise UserError(f"The bundle {path} is from a newer ffscil. Upgrade to read it.")
        content = {key: about[key] for key in ("columns", "classes", "settings")}
        if about["checksum"] != hash_json([digest(state), content]):
            raise ValueError("it fails its checksum")
        return Bundle(state, about["columns"], about["classes"], JoiningSettings(**about["settings"]))
    except (OSError, SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"Cannot read {path} as a bundle ({error}). Give the {BUNDLE_FILE} of a run of `ffscil sweep onboarding`."
        ) from error


@dataclass(frozen=True)
class ClassSummaries:
    """Where each known class lies, and how far its records scatter."""

    counts: np.ndarray  # (class,)
    means: np.ndarray  # (class, column)
    spreads: np.ndarray  # (class, column): standard deviations
    directions: np.ndarray  # (direction, column): the leading eigenvectors of the correlations within the classes
    variances: np.ndarray  # (direction + 1,): along each of them, and last along all others
    reach: np.ndarray  # (): the squared distance from its class that a record rarely passes

    @property
    def log_volume(self) -> float:
        """Give half the log determinant of the correlations."""
        others = self.means.shape[1] - len(self.directions)
        return float(np.log(self.variances[:-1]).sum() + others * np.log(self.variances[-1])) / 2

    def blurred(self) -> "ClassSummaries":
        """Widen the classes to records that are off by about a standard deviation in every column."""
        columns = self.means.shape[1]
        return replace(self, variances=self.variances + 1, reach=np.maximum(self.reach, 1.5 * columns))

    def distances(self, deviations: np.ndarray, label: int) -> np.ndarray:
        """Give the squared Mahalanobis length of each deviation from the mean of this class."""
        scaled = deviations / self.spreads[label]
        along = np.square(scaled @ self.directions.T)
        across = np.maximum(np.square(scaled).sum(-1) - along.sum(-1), 0)
        return along @ (1 / self.variances[:-1]) + across / self.variances[-1]


def standardised(state: Tensors, values: Tensor) -> np.ndarray:
    return ((values.double() - state["model/mean"]) / state["model/deviation"]).cpu().numpy()


def are_wild(points: np.ndarray) -> np.ndarray:
    """Mark the records with a value far outside all others, such as a logger's 99999 for a failed reading."""
    low, middle, high = np.quantile(points, [0.05, 0.5, 0.95], axis=0, method="nearest")
    return (np.abs(points - middle) > WILD * np.maximum(high - low, 1)).any(1)


def stored_summaries(state: Tensors) -> ClassSummaries | None:
    tensors = group_of(state, GROUP)
    return ClassSummaries(**{name: tensor.double().numpy() for name, tensor in tensors.items()}) if tensors else None


def class_summaries(state: Tensors, sites: list[Records]) -> Tensors:
    """Summarise the classes as tensors for a bundle. They follow from sums over the sites, and hold no record."""
    state = {name: state[name].cpu() for name in ("model/mean", "model/deviation")}
    records = Records.joined(sites)
    points, labels = standardised(state, records.values.cpu()), records.labels.cpu().numpy()

    # Records lie closer to summaries that were made from them, so the reach is measured on others.
    held_out = torch.cat([site.calibration() for site in sites]).cpu().numpy()
    others = _summarise(points[~held_out], labels[~held_out])
    distances = [
        others.distances(points[held_out & (labels == label)] - mean, label) for label, mean in enumerate(others.means)
    ]
    reach = max(np.quantile(np.concatenate(distances), REACH_QUANTILE), others.reach)

    summaries = replace(_summarise(points, labels), reach=np.array(reach))
    arrays = {field.name: getattr(summaries, field.name) for field in fields(summaries)}
    return grouped(GROUP, {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()})


def _summarise(points: np.ndarray, labels: np.ndarray) -> ClassSummaries:
    counts = np.bincount(labels)
    means = np.stack([points[labels == label].mean(0) for label in range(len(counts))])
    own = np.stack([points[labels == label].var(0) for label in range(len(counts))])
    # A few records understate a spread, so each class borrows two records' worth from the average class.
    spreads = np.sqrt((counts[:, None] * own + 2 * own.mean(0)) / (counts[:, None] + 1) + LEAST_SPREAD**2)
    return _with_correlations(counts, means, spreads, (points - means[labels]) / spreads[labels] / len(points) ** 0.5)


def _with_correlations(counts: np.ndarray, means: np.ndarray, spreads: np.ndarray, root: np.ndarray) -> ClassSummaries:
    """Make summaries whose correlations are `root.T @ root`, cut down to their leading directions."""
    columns, records = means.shape[1], int(counts.sum())
    kept = min(DIRECTIONS, columns, len(root), records // 5)
    _, singular, directions = np.linalg.svd(root, full_matrices=False)
    rest = np.square(singular[kept:]).sum() / max(columns - kept, 1)
    trust = records / (records + columns)  # few records make correlations by chance
    variances = trust * np.append(np.square(singular[:kept]), rest) + (1 - trust)
    reach = np.array(chi2.ppf(REACH_QUANTILE, columns) / 2)
    return ClassSummaries(counts, means, spreads, directions[:kept], np.maximum(variances, LEAST_VARIANCE), reach)
