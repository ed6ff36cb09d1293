"""Compare three ways to make a photo square, by the accuracy of class means on held-out training photos of CUB-200.

Usage: python benchmarks/scripts/compare_fits.py DATA/CUB_200_2011
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from ffscil.backbones.loading import load_backbone
from ffscil.backbones.vit import PromptedViT
from ffscil.devices import choose_compute
from ffscil.images.dataset import load_dataset
from ffscil.method import image_tensor
from ffscil.plan import plan_run
from ffscil.protocol.scenario import shuffled_rows

PHOTOS, SHOTS, DRAWS = 16, 5, 200  # the first two are for each class
SIZE, BICUBIC = (128, 128), Image.Resampling.BICUBIC
FITS = {
    "crop": lambda photo: ImageOps.fit(photo, SIZE, BICUBIC),
    "pad": lambda photo: ImageOps.pad(photo, SIZE, BICUBIC, color="grey"),
    "squash": lambda photo: photo.resize(SIZE, BICUBIC),
}


def accuracy_by_photo(features: torch.Tensor) -> np.ndarray:
    """Give each photo's accuracy in percent, over the draws that hold it out. `features` is (class, photo, feature)."""
    random, classes = np.random.default_rng(0), torch.arange(len(features))
    right, asked = np.zeros(features.shape[:2]), np.zeros(PHOTOS)
    for _ in range(DRAWS):
        shots, held_out = np.split(random.permutation(PHOTOS), [SHOTS])
        means = functional.normalize(features[:, shots].mean(1))
        right[:, held_out] += ((features[:, held_out] @ means.T).argmax(2) == classes[:, None]).numpy()
        asked[held_out] += 1
    return (100 * right / asked).ravel()


def main(folder: str) -> None:
    settings = plan_run("fed-ncm", "laptop", "cub200", {"data.allow_partial": True}).settings
    dataset, compute = load_dataset("cub200", folder, settings.data), choose_compute("cpu", "fp32", False)
    backbone = load_backbone("vit", settings.backbone, SIZE[0], compute)
    assert isinstance(backbone, PromptedViT)
    by_class = [shuffled_rows(dataset.train, label, "train")[:PHOTOS] for label in range(len(dataset.class_names))]
    photos = [[Image.open(dataset.train.images.name(row)).convert("RGB") for row in rows] for rows in by_class]
    ratios = [max(photo.size) / min(photo.size) for own in photos for photo in own]
    print(f"{len(photos)} classes, {len(ratios)} photos, median ratio of the sides {np.median(ratios):.2f}")
    accuracies = {}
    for name, fit in FITS.items():
        batches = [image_tensor(np.stack([fit(photo) for photo in own]), compute.device) for own in photos]
        with compute.step(0), torch.no_grad():
            features = torch.stack([functional.normalize(backbone.features(batch)) for batch in batches])
        accuracies[name] = accuracy_by_photo(features)
        print(f"{name}: {accuracies[name].mean():.1f}%", flush=True)
    for first, second in (("squash", "pad"), ("squash", "crop")):
        gaps = accuracies[first] - accuracies[second]
        print(f"{first} - {second}: {gaps.mean():+.1f}, standard error {gaps.std(ddof=1) / len(gaps) ** 0.5:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
