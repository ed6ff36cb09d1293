"""Turn scores into named answers, and those into the rows that `ffscil predict` prints. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffscil.errors import UserError

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Answer:
    """A model's answer for one image."""

    classes: list[str]  # the likeliest first
    confidences: list[float]  # of each of them, given that the image is of a known class
    is_unknown: bool  # the image is unlike every class; always False unless that was asked for

    @property
    def name(self) -> str:
        return UNKNOWN if self.is_unknown else self.classes[0]


def ranked(
    class_names: Sequence[str], scores: np.ndarray, confidences: np.ndarray, is_unknown: np.ndarray, top: int
) -> list[Answer]:
    """Give each image's `top` classes, from arrays of (image, class). A class with a score of -inf is never named."""
    if top < 1:
        raise UserError(f"top is {top}. Ask for at least 1 class.")
    answers = []
    for own_scores, own_confidences, rejected in zip(scores, confidences, is_unknown, strict=True):
        best, *others = np.argsort(-own_scores, kind="stable")[:top]
        labels = [best, *(label for label in others if own_scores[label] > -np.inf)]
        answers.append(
            Answer([class_names[label] for label in labels], own_confidences[labels].tolist(), bool(rejected))
        )
    return answers


def has_class_named_unknown(class_names: Sequence[str]) -> bool:
    return any(name.strip().lower() == UNKNOWN for name in class_names)


def answer_rows(
    paths: Sequence[str], answers: Sequence[Answer], class_names: Sequence[str], top: int | None, unknown: bool
) -> list[list[str]]:
    """Give a header and a row for each image. `top` and `unknown` are the flags of `ffscil predict`."""
    columns = {"path": list(paths), "class": [answer.name for answer in answers]}
    if top:
        columns["confidence"] = [f"{answer.confidences[0]:.4f}" for answer in answers]
        for place in range(1, min(len(answer.classes) for answer in answers)):
            columns[f"class_{place + 1}"] = [answer.classes[place] for answer in answers]
            columns[f"confidence_{place + 1}"] = [f"{answer.confidences[place]:.4f}" for answer in answers]
    if top and unknown:  # `confidence` is this class's, also where `class` says unknown
        columns["nearest"] = [answer.classes[0] for answer in answers]
    if unknown and has_class_named_unknown(class_names):
        columns["rejected"] = ["yes" if answer.is_unknown else "no" for answer in answers]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]
