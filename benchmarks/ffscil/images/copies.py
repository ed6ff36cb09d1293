"""Which images are copies of one another: those with the same pixels, and those that were resized or saved again.

benchmarks/scripts/near_copies.py measures how many copies these rules find, and how many other photos they take.
"""

from collections.abc import Sequence

import numpy as np

from ffscil.images.survey import FLAT_LEVELS, Summary

HASH_DISTANCE = 4  # of the 64 bits of two copies' perceptual hashes, at most this many differ
MOST_LEVELS = 12  # of 255, by which their thumbnails may differ in any pixel and channel
CONTRAST_SHARE = 0.1  # and by no more than this share of the contrast, since faint images are all alike
MOST_CANDIDATES = 100  # with which one image is compared
MANY_COPIES = 10


def first_copies(keys: Sequence[str]) -> np.ndarray:
    """Give each row the first row with its key. An empty key matches no other."""
    first: dict[str, int] = {}
    return np.array([first.setdefault(key, row) if key else row for row, key in enumerate(keys)], int)


def near_pairs(summaries: Sequence[Summary]) -> list[tuple[int, int]]:
    """Find the pairs that show one picture. The hash proposes them, and thumbnails in colour decide."""
    hashes = np.array([one.perceptual_hash for one in summaries], np.uint64)
    thumbnails = np.stack([one.thumbnail_pixels() for one in summaries]).astype(np.int16)
    contrasts = np.ptp(thumbnails, axis=1).max(axis=1)
    tolerances = np.minimum(MOST_LEVELS, CONTRAST_SHARE * contrasts)
    pairs = []
    for row in np.flatnonzero(contrasts >= FLAT_LEVELS).tolist():
        distances = np.bitwise_count(hashes[:row] ^ hashes[row])
        close = np.flatnonzero(distances <= HASH_DISTANCE)
        close = close[np.argsort(distances[close], kind="stable")[:MOST_CANDIDATES]]
        differences = np.abs(thumbnails[close] - thumbnails[row]).max(axis=(1, 2))
        pairs += [(other, row) for other in close[differences <= tolerances[row]].tolist()]
    return pairs


def _groups(count: int, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """Give each row the first row to which a chain of pairs links it."""
    if not pairs:
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, group = connected_components(coo_array((np.ones(len(pairs)), np.transpose(pairs)), (count, count)), False)
    return np.unique(group, return_index=True)[1][group]


def with_near_copies(
    originals: np.ndarray, summaries: Sequence[Summary], labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add the near copies within each class to `originals`, which is what `first_copies` gave.

    The photos of a fixed camera can all be as alike as copies are. A group that is its whole class, or large and most
    of it, is therefore not taken for copies. The second result marks the rows of such groups.
    """
    pairs = [(original, row) for row, original in enumerate(originals.tolist()) if original != row]
    too_alike = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        distinct = np.unique(originals[labels == label])
        near = near_pairs([summaries[row] for row in distinct])
        groups = _groups(len(distinct), near)
        sizes = np.bincount(groups)[groups]
        is_scene = (sizes > 1) & ((sizes == len(distinct)) | (sizes > max(MANY_COPIES, len(distinct) / 2)))
        too_alike[distinct[is_scene]] = True
        pairs += [(distinct[one], distinct[other]) for one, other in near if not is_scene[one]]
    return _groups(len(labels), pairs), too_alike
