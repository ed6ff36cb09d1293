"""What follows from the survey of a data set's images: their scale, and warnings that a result may mislead."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffscil.errors import listing
from ffscil.images.cache import FileImages, printable
from ffscil.images.dataset import UNUSED, Dataset
from ffscil.images.decoding import PROVENANCE_KEY, PixelRange, common_range, parse_range
from ffscil.images.survey import Summary

FLAT_SHARE = 0.1  # a few blank photos are ordinary
ENOUGH_OF_DEFAULT = 0.5  # images that fill this much of their type's default range lose at most one bit under it


class Finding(NamedTuple):
    """Something about the images that may make a result mislead."""

    note: str  # for the tables, so it holds no path
    advice: str = ""
    examples: Sequence[str] = ()


def measured_range(summaries: Sequence[Summary], train_labels: np.ndarray) -> PixelRange | None:
    """Measure the range of the deep training images, or give None if there are none."""
    by_class, tops = defaultdict(list), set()
    for one, label in zip(summaries, train_labels.tolist(), strict=True):
        if label != UNUSED and one.is_deep and one.low <= one.high:  # not so where all its values are NaN
            by_class[label].append(PixelRange(one.low, one.high))
            tops.add(one.default_high)
    if not by_class:
        return None
    found, top = common_range(by_class.values()), max(tops)
    if found.low >= 0 and found.high <= top and found.width >= ENOUGH_OF_DEFAULT * top:
        return PixelRange(0.0, float(top))
    return found


def departs_from_defaults(pixel_range: PixelRange | None, summaries: Sequence[Summary]) -> bool:
    return any(one.is_beyond_pillow or pixel_range != (0, one.default_high) for one in summaries if one.is_deep)


def pixel_findings(
    summaries: Sequence[Summary], paths: Sequence[str], used: np.ndarray, pixel_range: PixelRange | None
) -> list[Finding]:
    read = [(summaries[row], paths[row]) for row in np.flatnonzero(used).tolist() if summaries[row].key]
    deep = [(one, path) for one, path in read if one.is_deep]
    findings = []
    if deep and pixel_range:
        margin = pixel_range.width / 2
        low, high = pixel_range.low - margin, pixel_range.high + margin
        if clipped := [path for one, path in deep if one.low < low or one.high > high]:
            note = f"{len(clipped)} images have values far outside {pixel_range}, which are clipped."
            findings.append(Finding(note, "To keep them, set data.pixel_range", clipped))
    if deep and len(deep) < len(read):
        note = f"{len(deep)} of {len(read)} images are deep or float, and the others have 8 bits and are not scaled."
        findings.append(Finding(note, "If they should look alike, set data.pixel_range", [path for _, path in deep]))
    flat = [(one, path) for one, path in read if not one.low <= one.high or one.is_flat(pixel_range)]
    if len(flat) > FLAT_SHARE * len(read) or sum(one.is_deep for one, _ in flat) > FLAT_SHARE * len(deep):
        note = f"{len(flat)} of {len(read)} images come out nearly flat."
        advice = "Save all with one depth and range, or set data.pixel_range" if deep else "Check how they were saved"
        findings.append(Finding(note, advice, [path for _, path in flat]))
    if stacks := [path for one, path in read if one.has_more_frames]:
        note = f"{len(stacks)} files hold several frames, and only the first of each is used."
        findings.append(Finding(note, "Save the frame that you mean as a file of its own", stacks))
    return findings


def copy_findings(
    originals: np.ndarray, paths: Sequence[str], labels: np.ndarray, is_test: np.ndarray
) -> list[Finding]:
    copies = defaultdict(list)
    for row in np.flatnonzero((labels != UNUSED) & (np.bincount(originals)[originals] > 1)).tolist():
        copies[originals[row]].append(row)
    leaks, contradictions = [], []
    for rows in copies.values():
        if trained := [row for row in rows if not is_test[row]]:
            leaks += [f"{paths[trained[0]]} = {paths[row]}" for row in rows if is_test[row]]
        if others := [row for row in rows if labels[row] != labels[rows[0]]]:
            contradictions.append(f"{paths[rows[0]]} = {paths[others[0]]}")
    findings = []
    if leaks:
        tested = int((is_test & (labels != UNUSED)).sum())
        note = f"{len(leaks)} of {tested} test images are copies of training images, so accuracy may be overstated."
        findings.append(Finding(note, "Remove one of each pair; `ffscil data check` lists them all", leaks))
    if contradictions:
        note = f"{len(contradictions)} images have copies under another class."
        findings.append(Finding(note, "Remove the wrong one of each pair", contradictions))
    return findings


def with_scale_and_warnings(dataset: Dataset, images: FileImages, summaries: list[Summary], setting: str) -> Dataset:
    """Add the survey's findings to a data set, and give `images` their range where it is not the default one."""
    is_test = dataset.test.labels != UNUSED
    labels = np.where(is_test, dataset.test.labels, dataset.train.labels)
    pixel_range = parse_range(setting) or measured_range(summaries, dataset.train.labels)
    notes, remarks = list(dataset.notes), list(dataset.remarks)
    if pixel_range and departs_from_defaults(pixel_range, summaries):
        images.pixel_range = pixel_range
        notes.append(f"Pixel values from {pixel_range} are scaled from black to white.")
        remarks.append(f"{notes[-1]} To change that, set data.pixel_range=LOW,HIGH.")
    elif pixel_range and not any(one.is_deep for one in summaries):
        remarks.append("data.pixel_range changes none of these images, since all have 8 bits.")
    findings = pixel_findings(summaries, images.paths, labels != UNUSED, pixel_range)
    if dataset.originals is not None:
        findings += copy_findings(dataset.originals, images.paths, labels, is_test)
    notes += [finding.note for finding in findings]
    remarks += [printable(f"Warning: {one.note} {one.advice}:{listing(one.examples, 3)}") for one in findings]
    provenance = {PROVENANCE_KEY: list(pixel_range)} if pixel_range else {}
    return replace(dataset, notes=tuple(notes), remarks=tuple(remarks), provenance=provenance)
