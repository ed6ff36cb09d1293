"""The runs of the study: every method under every shift, and sweeps of the meta-gradient method."""

from collections.abc import Mapping
from typing import Any

from ffscil.studies.study import Changes

METHODS = {
    "prompt-only": "Prompt only",
    "random-basis": "Random basis",
    "pca-basis": "PCA basis",
    "reptile": "Reptile",
    "fedavg": "Multi-round FedAvg",
    "coefficients": "One-round, coefficients",
    "meta-gradient": "One-round, meta-gradient",
    "oracle": "Centralised oracle",
}
SHIFTS = {"label": "Label shift", "domain": "Domain shift", "unequal": "Unequal K"}
OURS = {"method": "meta-gradient"}
LAW_SHOTS, LAW_RANKS = (64, 128, 256, 512), (2, 4, 8)
CLIP = 0.3


def comparisons() -> list[Changes]:
    return [{"method": method, "shift": shift} for shift in SHIFTS for method in METHODS]


def sweeps(settings: Mapping[str, Any]) -> dict[str, list[Changes]]:
    """By heading. The first case of each is its reference."""

    def scaled(key: str, factors: tuple[float, ...]) -> list[Changes]:
        return [{key: value} for value in dict.fromkeys(max(1, round(settings[key] * f)) for f in (1, *factors))]

    weightings = [{"weighting": name, "shift": "unequal"} for name in ("uniform", "trace", "determinant")]
    cases: dict[str, list[Changes]] = {
        "Shots K": scaled("shots", (0.25, 0.5, 2)),
        "Rank r": scaled("rank", (0.25, 0.5, 2)),
        "Rounds": scaled("rounds", (0.25, 0.5, 2)),
        "Weighting, under unequal K": [*weightings],
        "Quantisation": [{"bits": bits} for bits in (32, 8, 4, 2)],
        "Shift-aware weights, under domain shift": [{"shift_weight": g, "shift": "domain"} for g in (0.0, 1.0, 10.0)],
        "Clipping and noise": [{"clip": 0.0, "noise": 0.0}, *({"clip": CLIP, "noise": n} for n in (0.0, 1.0, 4.0))],
    }
    return {heading: [OURS | case for case in group] for heading, group in cases.items()}


def law() -> list[Changes]:
    """With the true w_g and B, and K well above r."""
    return [{"method": "known", "shift": "label", "true_rank": r, "shots": k} for r in LAW_RANKS for k in LAW_SHOTS]
