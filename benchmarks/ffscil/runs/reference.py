"""The reference runs, whose records come with ffscil, and why one of them does not stand for a user's run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ffscil.errors import UserError
from ffscil.io.paths import package_dir, with_paths_hashed
from ffscil.plan import RunPlan, describe
from ffscil.registry import find_dataset
from ffscil.runs.record import Record, ReferenceRecord
from ffscil.runs.results import differences, read_records, records_of_method


class Weights(NamedTuple):
    """A ViT's positions are resampled to the image size, and processors round that differently.

    So one checkpoint may have another `weights_hash` on another machine. `checkpoint_hash` leaves the positions out.
    """

    weights_hash: str
    checkpoint_hash: str  # empty if it is unknown

    @classmethod
    def of(cls, record: Record) -> "Weights":
        return cls(record.weights_hash, record.checkpoint_hash)

    def are_those_of(self, record: Record) -> bool:
        other = Weights.of(record)
        if self.checkpoint_hash and self.checkpoint_hash == other.checkpoint_hash:
            return True
        return self.weights_hash == other.weights_hash


def main_weights(records: Sequence[Record]) -> list[str]:
    """List the hashes of these runs' weights: first that with the most runs, and of equals the one used last.

    Reference runs have no say in the order of the user's own weights.
    """
    latest_first = sorted(records, key=lambda record: record.finished, reverse=True)
    own = Counter(record.weights_hash for record in latest_first if not record.is_reference)
    reference = Counter(record.weights_hash for record in latest_first if record.weights_hash not in own)
    return [weights for weights, _ in (*own.most_common(), *reference.most_common())]


def own_weights(records: Iterable[Record]) -> dict[str, Weights]:
    """Give, for each backbone, the weights that most of the user's own runs used."""
    runs: dict[str, list[Record]] = {}
    for record in records:
        if not record.is_reference:
            runs.setdefault(record.backbone, []).append(record)
    weights = {}
    for backbone, own in runs.items():
        usual = main_weights(own)[0]
        weights[backbone] = max(Weights.of(record) for record in own if record.weights_hash == usual)
    return weights


def reference_folder() -> Path:
    """Find the reference runs. A wheel holds a copy of the checkout's results/reference."""
    package = package_dir("ffscil")
    for folder in (package / "reference", package.parents[1] / "results" / "reference"):
        if folder.is_dir():
            return folder
    raise UserError("This installation of ffscil lacks its reference runs. Reinstall it, or leave --reference out.")


def reference_records(plans: Iterable[RunPlan] = ()) -> list[Record]:
    """Read the reference runs. Plans that share a data set and a profile need only those runs, if there are some."""
    scales = {f"*_{plan.dataset}_{plan.profile}_*" for plan in plans}
    records = read_records(reference_folder(), named=scales.pop() if len(scales) == 1 else "*")
    return [ReferenceRecord.model_construct(**dict(record)) for record in records or read_records(reference_folder())]


def refuse_for_study(name: str) -> NoReturn:
    raise UserError(f"{name} is a study, and only the experiments have reference runs. Leave --reference out.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def other_data_message(left_out: Sequence[Record], yours: Iterable[str]) -> str:
    theirs = _listed(record.data_fingerprint for record in left_out)
    message = (
        f"The reference runs on {left_out[0].dataset} do not join, since they were made on other data: the "
        f"data_fingerprint is {theirs} there and {_listed(yours)} here."
    )
    if copy := find_dataset(left_out[0].dataset).known_copies.get(theirs):
        message += (
            f" Their copy has {copy}. Another copy of the same photos has other pixels, so run the baselines on yours, "
            "or use the copy that datasets/README.md names."
        )
    return message


def other_weights_message(record: Record, yours: str) -> str:
    return (
        f"The reference runs on {record.backbone} do not join, since they were made on other weights: the "
        f"weights_hash is {record.weights_hash[:8]} there and {yours[:8]} here."
    )


def other_scale_message(profile: str, dataset: str, reference: Sequence[Record]) -> str:
    scales = _listed(sorted(f"{record.dataset} in {record.profile}" for record in reference))
    return f"There is no reference run on {dataset} in the profile {profile}. There are some on {scales}."


def contrast(theirs: Mapping[str, Any], yours: Mapping[str, Any]) -> str:
    """Name each setting in `theirs`, with its value in the reference and in the user's runs."""

    def shown(key: str, settings: Mapping[str, Any]) -> str:
        return describe({key: settings.get(key, "")}).removeprefix(f"{key}=") or "unset"

    return ", ".join(f"{key} is {shown(key, theirs)} there and {shown(key, yours)} here" for key in sorted(theirs))


def _what_differs(plan: RunPlan, reference: Sequence[Record]) -> str:
    """Say how the plan differs from its method's nearest reference run, if it has one and it differs."""
    if same_version := records_of_method(plan, reference):
        nearest = min((differences(plan, record) for record in same_version), key=len)
        return contrast(nearest, with_paths_hashed(plan.flat))
    if versions := [record.method_version for record in reference if record.method == plan.method.name]:
        return contrast({"the method's version": max(versions)}, {"the method's version": plan.method.version})
    return ""


def other_settings_messages(plans: Iterable[RunPlan], reference: Sequence[Record]) -> list[str]:
    """Say why no reference run stands for these plans. Each method is named once, with its first difference."""
    messages, causes = [], dict[str, str]()
    for plan in plans:
        same_scale = [
            record for record in reference if (record.profile, record.dataset) == (plan.profile, plan.dataset)
        ]
        if not same_scale:
            messages.append(other_scale_message(plan.profile, plan.dataset, reference))
        elif cause := _what_differs(plan, same_scale):
            causes.setdefault(plan.method.name, cause)
    for cause in dict.fromkeys(causes.values()):
        methods = _listed(method for method in causes if causes[method] == cause)
        messages.append(f"Reference runs of {methods} do not join, since {cause}.")
    return list(dict.fromkeys(messages))
