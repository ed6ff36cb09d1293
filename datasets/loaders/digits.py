"""The handwritten digits that scikit-learn bundles (Alpaydin and Kaynak, 1998)."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from ffscil.images.dataset import ArrayImages, DataRequest, Dataset, LabelledImages

from .shared.index_lists import refuse_index_lists

SIDE = 32  # enlarged from 8, so that crops and generators work as on CIFAR
TEST_EVERY = 4
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def load(request: DataRequest) -> Dataset:
    refuse_index_lists(request)
    digits = load_digits()
    grey = (digits.images * 255 / 16).round().astype(np.uint8)
    pixels = np.stack(
        [np.asarray(Image.fromarray(one).resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("RGB")) for one in grey]
    )
    is_test = np.zeros(len(pixels), bool)
    for digit in range(10):
        is_test[np.flatnonzero(digits.target == digit)[::TEST_EVERY]] = True
    train, test = (LabelledImages(ArrayImages(pixels[rows]), digits.target[rows]) for rows in (~is_test, is_test))
    names = [f"digit {word}" if request.settings.digits_in_words else str(digit) for digit, word in enumerate(WORDS)]
    return Dataset(names, train, test, SIDE, mirror=False)
