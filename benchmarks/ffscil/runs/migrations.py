"""What earlier releases stored, brought to today's shape. The stored files themselves never change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ffscil.plan import SHOT_RULE, shot_rule
from ffscil.registry import DatasetInfo, datasets, profiles

if TYPE_CHECKING:
    from ffscil.runs.record import Record

# LANDER used to go on with a second text encoder if its first could not be had.
ENCODER, FALLBACK = "method.text_encoder", "method.text_fallback"
USUAL_FALLBACK = "sentence-transformers/all-MiniLM-L6-v2"
CLIP = "openai/clip-vit-base-patch32"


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


def migrated_settings(record: Record) -> dict[str, Any]:
    """Give the record's `settings` and `variant` as a run of today would state them."""
    settings, variant = record.settings, _variant_with_shot_rule(record)
    if record.method == "lander" and FALLBACK in settings:
        fell_back = any(f"anchors come from {settings[FALLBACK]}," in note for note in record.notes)
        if fell_back and settings[ENCODER] != settings[FALLBACK]:
            used = {ENCODER: settings[FALLBACK]}
            settings, variant = settings | used, variant | used
    return {"settings": settings, "variant": variant}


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
