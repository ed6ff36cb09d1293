"""Measure when `--unknown` rejects more than the promised 5% of known images.

    python benchmarks/scripts/measure_unknown.py CLASS_FOLDERS

It takes 12 of the classes, with 20 training and 15 test images of each, and the backbone of the `demo` profile. Each
cell is the rejected share in percent, as the mean over 20 draws of 8 known classes. The other 4 are the strange ones.
"""

import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter

from ffscil.backbones.loading import load_backbone
from ffscil.deploy import confidence
from ffscil.deploy.calibration_fitting import Labelled, calibrated, plain_features
from ffscil.devices import choose_compute
from ffscil.images.decoding import decode
from ffscil.method import image_tensor
from ffscil.plan import plan_run

CLASSES, KNOWN, DRAWS = 12, 8, 20
TRAINING, TESTS = 20, 15
SIDE = 64

Photos = Sequence[Sequence[Image.Image]]  # by class
random = np.random.default_rng(0)


def compressed(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


SHIFTS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Unchanged": lambda image: image,
    "30% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "Blur of 0.7 px": lambda image: image.filter(ImageFilter.GaussianBlur(0.7)),
    "Blur of 2 px": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "JPEG 50": lambda image: compressed(image, 50),
    "JPEG 10": lambda image: compressed(image, 10),
}


def next_frame(image: Image.Image) -> Image.Image:
    """Imitate another frame of a burst, whose edges and light move by up to 5%."""
    left, top, right, bottom = random.uniform(0, 0.05 * SIDE, 4)
    moved = image.resize((SIDE, SIDE), box=(left, top, SIDE - right, SIDE - bottom))
    return ImageEnhance.Brightness(moved).enhance(random.uniform(0.95, 1.05))


def bursts(photos: Photos, count: int) -> Photos:
    return [[next_frame(photo) for photo in own[:count] for _ in range(TRAINING // count)] for own in photos]


def patches(photo: Image.Image) -> list[Image.Image]:
    """Imitate a surface, whose images differ little: grey patches of one photo, each of half its side."""
    grey, corners = photo.convert("L").convert("RGB"), random.uniform(0, SIDE / 2, (TRAINING + TESTS, 2))
    return [grey.resize((SIDE, SIDE), box=(x, y, x + SIDE / 2, y + SIDE / 2)) for x, y in corners]


def rejected_shares(training: np.ndarray, tests: Sequence[np.ndarray]) -> np.ndarray:
    """Give the rejected share of each test set, and then that of strange images. Features are (class, image, width)."""
    shares = []
    for draw in range(DRAWS):
        known, strange = np.split(np.random.default_rng(draw).permutation(CLASSES), [KNOWN])
        features = Labelled(np.concatenate(training[known]), np.repeat(np.arange(KNOWN), training.shape[1]))
        calibration = calibrated(features, Labelled(np.empty((0, KNOWN)), np.empty(0, int)))
        assert calibration is not None
        parts = [*(test[known] for test in tests), tests[0][strange]]
        shares.append([calibration.is_unknown(np.concatenate(part)).mean() for part in parts])
    return 100 * np.mean(shares, 0)


def main(folder: str) -> None:
    compute = choose_compute("cpu", "fp32", False)
    backbone = load_backbone("vit", plan_run("fed-ncm", "demo").settings.backbone, SIDE, compute)

    def features(photos: Photos) -> np.ndarray:
        with compute.step(0), torch.no_grad():
            batches = (image_tensor(np.stack([np.asarray(one) for one in own]), compute.device) for own in photos)
            return np.stack([plain_features(backbone, batch, mirror=True).double().numpy() for batch in batches])

    def shifted_tests(photos: Photos) -> list[np.ndarray]:
        return [features([[shift(one) for one in own[TRAINING:]] for own in photos]) for shift in SHIFTS.values()]

    folders = sorted(path for path in Path(folder).iterdir() if path.is_dir())
    files = [sorted(one.iterdir())[: TRAINING + TESTS] for one in folders[:: len(folders) // CLASSES][:CLASSES]]
    photos = [[Image.fromarray(decode(path, SIDE)) for path in own] for own in files]
    surfaces = [patches(own[0]) for own in photos]
    distinct, tests = features([own[:TRAINING] for own in photos]), shifted_tests(photos)
    cases = {
        "20 photos": (distinct, tests),
        "5 photos": (distinct[:, :5], tests),
        "10 bursts of 2": (features(bursts(photos, 10)), tests),
        "4 bursts of 5": (features(bursts(photos, 4)), tests),
        "1 burst of 20": (features(bursts(photos, 1)), tests),
        "20 patches of a surface": (features([own[:TRAINING] for own in surfaces]), shifted_tests(surfaces)),
    }
    columns = ["Training images of a class", "Near copies", *SHIFTS, "Strange images"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name, case in cases.items():
        for rule, share in (("all count", 0), ("count once", confidence.NEAR_COPY)):
            with mock.patch.object(confidence, "NEAR_COPY", share):
                print(f"| {name} | {rule} | {' | '.join(f'{value:.1f}' for value in rejected_shares(*case))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
