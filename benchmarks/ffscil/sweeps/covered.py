"""`sweep --reference`: the planned runs that a reference run stands for. The rule is that of the reports."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from ffscil.errors import UserError
from ffscil.images.dataset import DataAbsent
from ffscil.plan import EVERY_ROUND, RunPlan
from ffscil.registry import find_dataset
from ffscil.runs.on_disk import WeightsAbsent, cached_weights_only, fingerprint_of, present_fingerprint, read_if_present
from ffscil.runs.record import Record
from ffscil.runs.reference import (
    Weights,
    other_data_message,
    other_settings_messages,
    other_weights_message,
    own_weights,
)
from ffscil.runs.results import records_like
from ffscil.settings import BackboneSettings, DataSettings


def _of_its_seed(plan: RunPlan, records: Sequence[Record]) -> list[Record]:
    same = [record for record in records_like(plan, records) if record.seed == plan.settings.seed]
    return [record for record in same if record.full_settings[EVERY_ROUND] or not plan.settings.evaluation.every_round]


def _network(plan: RunPlan) -> tuple[str, BackboneSettings]:
    return plan.method.backbone, plan.settings.backbone


def data_sets_left_out(plans: Sequence[RunPlan], reference: Sequence[Record], data: str | None) -> dict[str, str]:
    """Give the data sets of an experiment that neither the reference nor this machine has, each with a message.

    The reference's rows on the other data sets then need not wait for a download and hours of runs.
    """
    scales = {(record.dataset, record.profile) for record in reference}
    one_of_each = {plan.dataset: plan for plan in plans}
    without_rows = [plan for plan in one_of_each.values() if (plan.dataset, plan.profile) not in scales]
    if len(without_rows) == len(one_of_each):
        return {}
    messages = {}
    for plan in without_rows:
        try:
            read_if_present(partial(fingerprint_of, plan.dataset, plan.settings.data), data)
        except UserError as error:
            messages[plan.dataset] = (
                f"{find_dataset(plan.dataset).label} is left out, since the reference has no runs on it and no usable "
                f"copy is here. To run it, give --dataset {plan.dataset}."
                + ("" if isinstance(error, DataAbsent) else f" {error}")
            )
    return messages


@dataclass
class Coverage:
    """What the reference covers. Data and weights are downloaded only for the runs left, and never in a dry run."""

    plans: Sequence[RunPlan]
    own: Sequence[Record]
    reference: Sequence[Record]
    data: str | None
    is_dry_run: bool
    messages: dict[str, None] = field(default_factory=dict)  # on what differs, in order
    _copies: dict[tuple[str, DataSettings], str | None] = field(default_factory=dict)
    _weights: dict[tuple[str, BackboneSettings], Weights | None] = field(default_factory=dict)

    def stand_ins(self) -> list[Record | None]:
        """Give, for each plan, the reference run that makes it needless, if there is one."""
        found = [_of_its_seed(plan, self.reference) for plan in self.plans]
        self.messages |= dict.fromkeys(other_settings_messages(self._left(found), self.reference))
        left = self._left(found)
        found = [self._on_this_data(plan, records, left) for plan, records in zip(self.plans, found, strict=True)]
        left = self._left(found)
        weights = own_weights(record for plan in self.plans for record in self._own_runs(plan))
        found = [self._on_these_weights(*pair, left, weights) for pair in zip(self.plans, found, strict=True)]
        return [self._unless_repeated(plan, records) for plan, records in zip(self.plans, found, strict=True)]

    def _left(self, found: Sequence[Sequence[Record]]) -> list[RunPlan]:
        return [plan for plan, records in zip(self.plans, found, strict=True) if not records]

    def _copy_here(self, plan: RunPlan) -> str | None:
        return self._copies.get((plan.dataset, plan.settings.data))

    def _look_for_data(self, plan: RunPlan, is_needed: bool) -> str | None:
        read = partial(fingerprint_of, plan.dataset, plan.settings.data)
        if not is_needed:
            return present_fingerprint(read, self.data, plan.dataset)
        if not self.is_dry_run:
            return read(self.data)
        try:
            return read_if_present(read, self.data)
        except DataAbsent:
            return None

    def _copy_used_last(self, plan: RunPlan) -> str | None:
        alike = [one for one in self.plans if (one.dataset, one.settings.data) == (plan.dataset, plan.settings.data)]
        runs = [record for one in alike for record in records_like(one, self.own)]
        return max(runs, key=lambda record: record.finished).data_fingerprint if runs else None

    def _on_this_data(self, plan: RunPlan, records: list[Record], left: Sequence[RunPlan]) -> list[Record]:
        if not records:
            return []
        key = plan.dataset, plan.settings.data
        if key not in self._copies:
            self._copies[key] = self._look_for_data(plan, any(other.dataset == plan.dataset for other in left))
        copy = self._copy_here(plan) or self._copy_used_last(plan)
        if copy is None:
            return records
        same = [record for record in records if record.data_fingerprint == copy]
        if not same:
            self.messages[other_data_message(records, [copy])] = None
        return same

    def _own_runs(self, plan: RunPlan) -> list[Record]:
        return [one for one in records_like(plan, self.own) if self._copy_here(plan) in (None, one.data_fingerprint)]

    def _load_weights(self, plan: RunPlan, image_side: int) -> Weights | None:
        from ffscil.backbones.loading import CPU, load_backbone

        try:
            with cached_weights_only() if self.is_dry_run else nullcontext():
                backbone = load_backbone(*_network(plan), image_side, CPU)
        except WeightsAbsent:  # the dry run says so
            return None
        return Weights(backbone.weights_hash, getattr(backbone, "checkpoint_hash", ""))  # only a ViT has one

    def _on_these_weights(
        self, plan: RunPlan, records: list[Record], left: Sequence[RunPlan], used: dict[str, Weights]
    ) -> list[Record]:
        """The user's weights are those of their stored runs, or else those that this sweep's other runs will load."""
        if not records:
            return []
        first, network = records[0], _network(plan)
        if first.backbone not in used and network not in self._weights and network in map(_network, left):
            self._weights[network] = self._load_weights(plan, first.shape.image_side)
        weights = used.get(first.backbone) or self._weights.get(network)
        if weights is None:
            return records
        same = [record for record in records if weights.are_those_of(record)]
        if not same:
            self.messages[other_weights_message(first, weights.weights_hash)] = None
        return same

    def _unless_repeated(self, plan: RunPlan, records: Sequence[Record]) -> Record | None:
        """A run of the user's own wins. The sweep finds it finished, but it needs the data for that."""
        if not records or (self._copy_here(plan) and _of_its_seed(plan, self._own_runs(plan))):
            return None
        return records[0]
