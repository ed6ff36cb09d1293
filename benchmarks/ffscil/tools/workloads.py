"""The pinned workloads. Figures from different releases compare only while nothing here changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ffscil.errors import UserError
from ffscil.images.dataset import ArrayImages, Dataset, LabelledImages, load_dataset
from ffscil.plan import RunPlan, plan_run, with_dotted_keys
from ffscil.registry import find_method

TURNS = 4
METHODS = ("uopp", "fed-dualp")
# The laptop profile with a sixth of its training passes and a fifth of its test passes.
SETTINGS = {
    "split.base_classes": 20,
    "split.ways": 5,
    "split.base_images": 8,
    "split.test_images": 20,
    "federation.clients": 20,
    "federation.clients_per_round": 6,
    "federation.base_rounds": 3,
    "federation.rounds": 1,
    "federation.client_images": 48,
    "evaluation.released": False,
}
CROP_METHODS = ("fed-dualp",)
# The paper's base task with 40 images, so that each is seen 36 times, as there. Two short few-shot tasks follow.
CROP_SETTINGS = SETTINGS | {
    "augment": "crop",
    "query": "uncropped",
    "precision": "fp32",
    "split.base_classes": 10,
    "split.few_shot_tasks": 2,
    "split.base_images": 4,
    "federation.base_rounds": 10,
}
# One batch takes all that a client holds, and the few-shot rate suits a single round.
CROP_TRAINING = {"batch_size": 24, "few_shot_rate": 0.02}
RATES = {
    "uopp": {"method.base_rate": 0.015, "method.few_shot_rate": 0.03},
    "fed-dualp": {"method.base_rate": 0.015, "method.few_shot_rate": 0.004},
}


def workload_plan(method: str, overrides: Mapping[str, Any]) -> RunPlan:
    info = find_method(method).info
    if info.backbone != "vit":
        raise UserError(f"{info.name} trains a CNN, which has no plain path. Name methods on the ViT with --methods.")
    return plan_run(info, "laptop", "digits", SETTINGS | RATES.get(info.name, {}) | with_dotted_keys(overrides))


def crop_plan(method: str, overrides: Mapping[str, Any]) -> RunPlan:
    if (info := find_method(method).info).trainable != "Prompt":
        raise UserError(f"{info.name} has no prompts, and so no query. Name prompt methods with --methods.")
    own = {f"method.{key}": value for key, value in CROP_TRAINING.items() if key in info.defaults}
    return workload_plan(method, CROP_SETTINGS | own | with_dotted_keys(overrides))


def rotated_digits() -> Dataset:
    """Make 40 classes: the ten digits upright, and then after each quarter turn."""
    digits = load_dataset("digits", None)

    def rotated(part: LabelledImages) -> LabelledImages:
        pixels = part.images.read(np.arange(len(part.labels)))
        return LabelledImages(
            ArrayImages(np.concatenate([np.rot90(pixels, turn, (1, 2)) for turn in range(TURNS)])),
            np.concatenate([part.labels + turn * len(digits.class_names) for turn in range(TURNS)]),
        )

    names = [f"{name} at {90 * turn}" for turn in range(TURNS) for name in digits.class_names]
    return Dataset(names, rotated(digits.train), rotated(digits.test), digits.image_side, mirror=False)
