"""The work that a run's settings imply, counted without its data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.protocol.sizes import AUTO_BASE_SHARE, AUTO_TASKS, equal_task_sizes, task_sizes
from ffscil.registry import MethodInfo
from ffscil.settings import Section, Weight, validated

Products = list[list[int | float | str]]  # a sum of products, of numbers and of the method's settings by name
TRAINING_PASSES = {"vit": 2.1, "cnn": 3.0}  # forwards and backwards; a frozen ViT's weights need no gradient
SMALL_STEM = 15  # it keeps 16 times the positions, in all but the first layer


class Habits(Section):
    """A method's [work] table: how it differs from plain training and testing. A pass is one image, forwards."""

    training_factor: Weight = 1.0
    few_shot_factor: Weight = 1.0  # of a few-shot task's training, on top of that
    test_factor: Weight = 1.0
    round_passes: Weight = 0.0  # for each image that a client trains on, once in the round
    server_steps: Products = []  # noqa: RUF012  # in each task, counted in training steps
    few_shot_operations: Products = []  # noqa: RUF012  # in each few-shot step, beside the backbone's
    pooled: bool = False  # an epoch is one pass over all images so far, and no client trains


@dataclass
class Work:
    frozen_passes: float = 0.0  # the same for all methods and seeds, so that the feature cache saves them
    passes: float = 0.0
    steps: float = 0.0
    client_rounds: float = 0.0
    operations: float = 0.0


@cache
def assumptions() -> dict[str, Any]:
    return read_toml(package_dir("ffscil.sweeps") / "costs.toml")


def _data(dataset: str) -> dict[str, int]:
    return assumptions()["data"].get(dataset, assumptions()["data"]["other"])


def pass_gflop(kind: str, dataset: str, settings: Mapping[str, Any]) -> float:
    name = settings["backbone.name" if kind == "vit" else "backbone.cnn"]
    at_224 = next(gflop for part, gflop in assumptions()["networks"][kind].items() if part in name)
    if kind == "vit":
        return at_224 * (settings["backbone.size"] / 224) ** 2
    stem = SMALL_STEM if settings["backbone.cnn_stem"] == "small" else 1
    return at_224 * stem * ((settings["backbone.cnn_size"] or _data(dataset)["side"]) / 224) ** 2


def _task_sizes(classes: int, settings: Mapping[str, Any]) -> list[int]:
    if tasks := settings.get("split.tasks"):  # older records lack it
        return equal_task_sizes(max(classes, tasks), tasks, settings["split.few_shot_tasks"])
    base, ways = settings["split.base_classes"], settings["split.ways"]
    base = round(AUTO_BASE_SHARE * classes) if base == "auto" else base
    classes = classes if classes > base else math.ceil(base / AUTO_BASE_SHARE)
    ways = max(2, math.ceil((classes - base) / AUTO_TASKS)) if ways == "auto" else ways
    return task_sizes(classes, base, ways, settings["split.few_shot_tasks"])


def _task_images(task: int, ways: int, available: int, settings: Mapping[str, Any]) -> tuple[float, float]:
    """How many training images a task has, and how many of them a drawn client holds."""
    rule = settings["federation.base_images" if task == 0 else "federation.few_shot_images"]
    is_few_shot = task > 0 and settings["shots"] != "all"
    images = ways * (settings["shots"] if is_few_shot else min(available, settings["split.base_images"] or math.inf))
    share, clients = settings["federation.class_share"], settings["federation.clients"]
    if rule == "shared" or (rule == "own" and is_few_shot):
        return images, images * share
    if rule == "quantity":
        return images, images / clients
    return images, images / clients * share


def _total(products: Products, settings: Mapping[str, Any]) -> float:
    return sum(math.prod(settings[f"method.{f}"] if isinstance(f, str) else f for f in factors) for factors in products)


def count_work(method: MethodInfo, dataset: str, settings: Mapping[str, Any]) -> Work:
    """A method trains in a task if it has that task's `epochs` setting."""
    habits, data, work = validated(Habits, method.work, "work."), _data(dataset), Work()
    test_images = min(data["test"], settings["split.test_images"] or math.inf)
    batch_size = settings.get("method.batch_size", 1)
    training_passes = TRAINING_PASSES[method.backbone] * habits.training_factor
    has_query = method.trainable == "Prompt"
    query_recurs = settings["augment"] != "crop" or settings["query"] == "uncropped"
    if has_query and not query_recurs:
        training_passes += 1

    seen, images_so_far = 0, 0.0
    for task, ways in enumerate(_task_sizes(data["classes"], settings)):
        seen += ways
        images, held = _task_images(task, ways, data["train"], settings)
        if task == 0:
            rounds, epochs = settings["federation.base_rounds"], settings.get("method.base_epochs", 0)
        else:
            rounds, epochs = settings["federation.rounds"], settings.get("method.few_shot_epochs", 0)
        client_rounds = rounds * settings["federation.clients_per_round"]
        sample = min(held, settings["federation.client_images"] or math.inf)
        once = images + ways * test_images
        images_so_far += images
        if habits.pooled:
            client_rounds, sample = 1, images_so_far

        if "method.base_epochs" not in settings:
            work.frozen_passes += once
            continue
        if not epochs:
            work.passes += once
            continue
        if has_query:
            work.frozen_passes += once if query_recurs else ways * test_images
        steps, server_steps = (
            client_rounds * epochs * math.ceil(sample / batch_size),
            _total(habits.server_steps, settings),
        )
        share = habits.few_shot_factor if task > 0 else 1
        work.client_rounds += share * client_rounds
        work.steps += share * steps + server_steps
        work.passes += (share * client_rounds * epochs * sample + server_steps * batch_size) * training_passes
        work.passes += client_rounds * sample * habits.round_passes + seen * test_images * habits.test_factor
        if task > 0:
            work.operations += steps * _total(habits.few_shot_operations, settings)
    return work
