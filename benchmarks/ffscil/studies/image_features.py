"""Frozen features of the harness's image data sets, through the profile's ViT and the feature cache."""

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ffscil.backbones.loading import load_backbone
from ffscil.backbones.vit import PromptedViT
from ffscil.devices import choose_compute
from ffscil.errors import UserError
from ffscil.images.dataset import Dataset, LabelledImages, load_dataset
from ffscil.io.console import say
from ffscil.method import CHUNK, image_tensor
from ffscil.protocol.scenario import shuffled_rows
from ffscil.registry import find_dataset, find_profile
from ffscil.settings import BackboneSettings
from ffscil.studies.study import Setup


class ImageFeatures:
    def __init__(self, setup: Setup) -> None:
        self.dataset: Dataset = load_dataset(setup.dataset, setup.data, setup.reading)
        for remark in self.dataset.remarks:
            say(remark)
        self._backbone = BackboneSettings(**find_profile(setup.profile).settings["backbone"])
        self._compute = choose_compute(setup.device, "auto")
        self.label = f"{find_dataset(setup.dataset).label} features ({self._backbone.name} at {self._backbone.size} px)"
        self.fingerprint = self.dataset.fingerprint()

    def by_class(self, split: str, most: int, least: int = 1, classes: int = 0) -> list[Tensor]:
        """The same subset as the profiles take."""
        part: LabelledImages = getattr(self.dataset, split)
        names = self.dataset.class_names[: classes or None]
        rows = [shuffled_rows(part, label, split)[: most or None] for label in range(len(names))]
        for name, own in zip(names, rows, strict=True):
            if len(own) < least:
                raise UserError(f"The class '{name}' has {len(own)} {split} images, but the study needs {least}.")
        vit = load_backbone("vit", self._backbone, self.dataset.image_side, self._compute)
        assert isinstance(vit, PromptedViT)
        joined = np.concatenate(rows)
        chunks = np.array_split(joined, range(CHUNK, len(joined), CHUNK))
        features = [
            vit.features(image_tensor(part.images.read(chunk), self._compute.device)).cpu()
            for chunk in tqdm(chunks, "Features", delay=5, leave=False, mininterval=10)
        ]
        return list(torch.cat(features).split([len(own) for own in rows]))
