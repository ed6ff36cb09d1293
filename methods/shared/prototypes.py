"""Class means, and scoring against them."""

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.method import LocalData, Task, Tensors

LOGIT_SCALE = 10  # UOPP's factor on cosines, which other methods share so that their test losses are comparable


def cosines(rows: Tensor, others: Tensor) -> Tensor:
    """Compute the cosine of each row with each of the others."""
    return functional.normalize(rows, dim=-1) @ functional.normalize(others, dim=-1).mT


def class_means(values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes present, in order, with the mean of each one's values and their count."""
    classes = labels.unique()
    members = (labels == classes[:, None]).to(values.dtype)
    counts = members.sum(1)
    means = (members / counts[:, None]) @ values.flatten(1)
    return classes, means.view(len(classes), *values.shape[1:]), counts


def with_rows(table: Tensor, rows: Tensor | slice | int, values: Tensor | bool) -> Tensor:
    """Return a copy of `table` with these rows replaced."""
    changed = table.clone()
    changed[rows] = values
    return changed


def unreported(data: LocalData, private: Tensors, counts: Tensor, task: Task) -> tuple[LocalData, Tensors]:
    """Return the images whose statistics the server lacks, and the private state that notes them as sent.

    A (client, class) pair reports once per task. Where all holders have the same images, one report is enough.
    """
    reported = private.get("reported", torch.zeros(0, dtype=torch.int64))
    fresh = ~torch.isin(data.labels, reported)
    if task.shared_images:
        fresh &= counts[data.labels] == 0
    return data.subset(fresh).distinct(), private | {"reported": torch.cat([reported, data.labels]).unique()}


def means_message(values: Tensor, labels: Tensor) -> Tensors:
    """Make an upload of the classes present, with the mean of each one's values and their count."""
    classes, means, counts = class_means(values, labels)
    return {"classes": classes.int(), "means": means, "counts": counts.int()}


def pooled_means(means: Tensor, counts: Tensor, messages: list[Tensors], task: Task) -> tuple[Tensor, Tensor]:
    """Add the uploads to the means and counts, by mu_c = sum_k n_kc mu_kc / N_c. Shared images count once."""
    means, counts = means.clone(), counts.clone()
    for message in filter(None, messages):
        classes = message["classes"].long()
        added = message["counts"]
        if task.shared_images:
            added = torch.where(counts[classes] == 0, added, 0)
        counts[classes] += added
        share = (added / counts[classes]).view(-1, *[1] * (means.dim() - 1))
        means[classes] += share * (message["means"] - means[classes])
    return means, counts
