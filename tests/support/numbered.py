"""A data set whose pixels are its labels, and the settings of quick property tests."""

import numpy as np
from hypothesis import settings

from ffscil.images.dataset import ArrayImages, Dataset, LabelledImages

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def numbered(classes=20, train=120, test=30):
    """Each image's pixels are its class."""

    def part(count):
        labels = np.repeat(np.arange(classes), count)
        return LabelledImages(ArrayImages(np.tile(labels.astype(np.uint8)[:, None, None, None], (1, 1, 1, 3))), labels)

    return Dataset([f"c{label}" for label in range(classes)], part(train), part(test), 1)
