"""What earlier releases stored, brought to today's shape. The stored files themselves never change."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from ffscil.plan import SHOT_RULE, shot_rule
from ffscil.registry import DatasetInfo, MethodInfo, datasets, profiles
from ffscil.settings import FULL_BITS, RunSettings, SplitSettings, flatten

if TYPE_CHECKING:
    from ffscil.runs.record import Record

# Every record holds these settings. One that came later is absent from older records, which ran with its default.
FIRST_SETTINGS = """
shots seed device precision augment data.allow_partial data.skip_unreadable data.index_lists data.image_side
data.test_share split.base_classes split.ways split.few_shot_tasks split.base_images split.test_images
split.shuffle_classes federation.clients federation.clients_per_round federation.rounds federation.base_rounds
federation.class_share federation.client_images federation.class_share_max federation.classes
federation.few_shot_images federation.base_images federation.alpha federation.dropout backbone.name backbone.weights
backbone.size backbone.cnn backbone.cnn_weights backbone.cnn_size backbone.cnn_stem backbone.cnn_statistics
backbone.cnn_rate_ratio evaluation.batch_size evaluation.released evaluation.curve_batch_sizes tuning.enabled
tuning.base_classes tuning.ways tuning.few_shot_tasks
""".split()  # noqa: SIM905

# The checkpoint_hash for each weights_hash of the records that were made before records held both.
CHECKPOINT_HASHES = {"a7414322b68c3b3ad184b5f81053397a": "81ad3f21c5bbff0fed2c4692012d3e7b"}  # DINOv2-S at 112 px

SITES_NOTE_START = "The clients are the data's own"  # the only sign of real sites in the first records

# LANDER used to go on with a second text encoder if its first could not be had.
ENCODER, FALLBACK = "method.text_encoder", "method.text_fallback"
USUAL_FALLBACK = "sentence-transformers/all-MiniLM-L6-v2"
CLIP = "openai/clip-vit-base-patch32"

OUTDATED = "outdated"  # in the variant of a run that still opens, but that fills no row of a table
ROOTS, SITE_NOISE = "Gram matrices as roots", "noise for picked images"
FAULTS = {
    ROOTS: "upload.bits rounded its Gram or covariance matrices entry by entry, which ruins them",
    SITE_NOISE: "its noise did not cover which images a site picks, so it is too small for the stated epsilon",
}
ROUNDED_LOSS = "precision=auto gave it bf16, in which its contrastive loss is rounding noise"


def mends(method: str, dataset: str, settings: Mapping[str, Any]) -> list[str]:
    """Name the mends of the harness that changed such a run's figures. Its identity and its record both hold them."""
    has_matrices = method == "lorm" or (method == "ccvr" and settings.get("method.form") in ("pooled", "frozen"))
    has_matrices |= method in ("ccvr", "hgp") and bool(settings.get("method.full_covariance"))
    applies = {
        ROOTS: has_matrices and settings.get("upload.bits", FULL_BITS) != FULL_BITS,
        SITE_NOISE: dataset == "sites" and bool(settings.get("privacy.epsilon")),
    }
    return [mend for mend in applies if applies[mend]]


def has_rounded_loss(record: Record) -> bool:
    """Tell whether Fed-CPrompt ran in bf16 unasked. Its runs in fp32 stay valid, so its identity is unchanged."""
    asked, used = record.settings["precision"], record.provenance["precision"]
    return (record.method, asked, used) == ("fed-cprompt", "auto", "bf16")


def known_faults(record: Record) -> list[str]:
    """Say what is wrong with a run from before a mend."""
    needed = mends(record.method, record.dataset, record.settings)
    faults = [FAULTS[mend] for mend in needed if mend not in record.provenance.get("mends", [])]
    return [*faults, ROUNDED_LOSS] if has_rounded_loss(record) else faults


@cache
def code_defaults() -> dict[str, Any]:
    """Give each harness setting's default in the code. The split's sizes have none, but every record holds its own."""
    return flatten(RunSettings(split=SplitSettings(base_classes="auto", ways="auto")).model_dump())


def with_later_settings(settings: Mapping[str, Any], method: MethodInfo | None = None) -> dict[str, Any]:
    """Add the settings that came after a run. It ran with the code's defaults, whatever the presets say now."""
    return code_defaults() | flatten({"method": method.defaults} if method else {}) | dict(settings)


def migrated_record(record: Record) -> Record:
    """Give the record as a run of today would have written it."""
    settings, variant = record.settings, _variant_with_shot_rule(record)
    if _used_text_fallback(record):
        used = {ENCODER: settings[FALLBACK]}
        settings, variant = settings | used, variant | used
    faults = [f"this run is outdated, since {fault}" for fault in known_faults(record)]
    known = CHECKPOINT_HASHES.get(record.weights_hash)
    return record.model_copy(
        update={
            "settings": settings,
            "variant": variant | ({OUTDATED: True} if faults else {}),
            "notes": [*record.notes, *faults],
            "provenance": ({"checkpoint_hash": known} if known else {}) | record.provenance,
            "has_real_sites": _has_real_sites(record),
        }
    )


def _has_real_sites(record: Record) -> bool:
    if "has_real_sites" in record.model_fields_set:
        return record.has_real_sites
    breakdown = record.sessions[-1].breakdown
    return bool(breakdown and breakdown.sites) or any(note.startswith(SITES_NOTE_START) for note in record.data_notes)


def _used_text_fallback(record: Record) -> bool:
    fallback = record.settings.get(FALLBACK)
    if record.method != "lander" or fallback in (None, record.settings.get(ENCODER)):
        return False
    return any(f"anchors come from {fallback}," in note for note in record.notes)


def _variant_with_shot_rule(record: Record) -> dict[str, Any]:
    """A variant lists what departs from the profile, and all profiles once had shared shots."""
    if record.profile not in profiles() or record.dataset not in datasets():
        return record.variant
    usual = shot_rule(profiles()[record.profile], record.dataset, record.settings)
    if not usual:
        return record.variant
    others = {key: value for key, value in record.variant.items() if key != SHOT_RULE}
    rule = record.settings[SHOT_RULE]
    return others if rule == usual[SHOT_RULE] else others | {SHOT_RULE: rule}


def retired_settings_in_identity(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give the removed settings that stay in a run's identity, so that its stored folder is still found.

    A stored LANDER run that asked for CLIP may hold the fallback's anchors, so a new run must not continue it.
    """
    return {FALLBACK: USUAL_FALLBACK} if method == "lander" and settings[ENCODER] != CLIP else {}


def without_retired_settings(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out of a stored run's settings those that its method no longer has."""
    return {key: value for key, value in settings.items() if (method, key) != ("lander", FALLBACK)}


def tuned_harness_settings(stored: Mapping[str, Any], dataset: DatasetInfo) -> dict[str, Any]:
    """A tuned file that does not say whose shots its trials had is from when the benchmarks had shared ones."""
    return ({SHOT_RULE: "shared"} if dataset.is_benchmark else {}) | dict(stored)
