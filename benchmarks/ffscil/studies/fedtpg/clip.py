"""A frozen CLIP from `transformers`, whose text encoder takes a learned prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones import hub
from ffscil.backbones.cache import FeatureMemo, FeatureStore
from ffscil.backbones.configs import PREPROCESSOR, Config, checked, read_json_object
from ffscil.backbones.loading import feature_signature
from ffscil.backbones.pixels import resized, unit_range
from ffscil.backbones.text import load_encoder
from ffscil.devices import Compute
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.method import image_tensor
from ffscil.tensors import digest, row_digests

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # OpenAI's
PLACEHOLDER = "X"


class FrozenClip:
    def __init__(
        self, model: Any, tokenizer: Any, compute: Compute, normalisation: Sequence[Any] = (MEAN, DEVIATION)
    ) -> None:
        self.side: int = model.config.vision_config.image_size
        self.width: int = model.config.text_config.hidden_size
        if model.config.projection_dim != self.width:
            raise UserError("This CLIP's text features and token embeddings differ in width. Set clip to another.")
        self.model, self.tokenizer, self.device = model.to(compute.device), tokenizer, compute.device
        self._mean, self._deviation = (torch.tensor(v, device=self.device).view(3, 1, 1) for v in normalisation)
        self._memo = FeatureMemo(self.device)
        self._compute, self._normalisation = compute, normalisation
        self._texts: dict[tuple[str, ...], Tensor] = {}

    def freeze(self) -> "FrozenClip":
        self.model.eval().requires_grad_(False)
        signature = f"{self.model.config.vision_config}{digest(self.model.state_dict())}{self._normalisation}"
        self._memo.store = FeatureStore("frozen", feature_signature(signature, self._compute))
        return self

    def encode_images(self, images: Tensor) -> Tensor:
        pixels = (resized(unit_range(images), self.side, "bicubic").clamp(0, 1) - self._mean) / self._deviation
        return functional.normalize(self.model.visual_projection(self.model.vision_model(pixels).pooler_output))

    def image_features(self, pixels: np.ndarray) -> Tensor:
        """Remembered, which is exact, since nothing is augmented."""
        images = image_tensor(pixels, self.device)
        return self._memo.lookup(row_digests(images), lambda chosen: self.encode_images(images[chosen]))

    def encode_texts(self, texts: Sequence[str], prompt: Tensor | None = None) -> Tensor:
        """Unit features. `prompt` replaces the embeddings of the first tokens after the start."""
        # Attention is causal, so padding to the longest text gives what padding to 77 does.
        most = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=most, return_tensors="pt")

        def with_prompt(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            if prompt is None:
                return embedded
            return torch.cat([embedded[:, :1], prompt.expand(len(embedded), -1, -1), embedded[:, 1 + len(prompt) :]], 1)

        with self.model.text_model.embeddings.token_embedding.register_forward_hook(with_prompt):
            pooled = self.model.text_model(input_ids=tokens["input_ids"].to(self.device)).pooler_output
        return functional.normalize(self.model.text_projection(pooled))

    def text_features(self, template: str, names: Sequence[str]) -> Tensor:
        texts = tuple(template.replace("{}", name) for name in names)
        if texts not in self._texts:
            self._texts[texts] = self.encode_texts(texts)
        return self._texts[texts]

    def prompted(self, prompt: Tensor, names: Sequence[str]) -> Tensor:
        """[SOS, P, name, ".", EOS] for each name."""
        return self.encode_texts([f"{f'{PLACEHOLDER} ' * len(prompt)}{name}." for name in names], prompt)

    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        return self.model.logit_scale.exp() * images @ texts.T


def load_clip(name: str, compute: Compute) -> FrozenClip:
    """From the hub or a folder."""
    model, tokenizer = load_encoder(name, "clip", with_images=True)
    preprocessor = _preprocessor_file(name)
    stated = checked(Config, read_json_object(preprocessor) if preprocessor else {}, name)
    normalisation = stated.image_mean or MEAN, stated.image_std or DEVIATION
    return FrozenClip(model.float(), tokenizer, compute, normalisation).freeze()


def _preprocessor_file(source: str) -> Path | None:
    if (folder := Path(source).expanduser()).is_dir():
        path = folder / PREPROCESSOR
        return path if path.exists() else None
    try:
        return hub.optional_file(source, PREPROCESSOR)
    except Exception:  # the hub's client has many errors for a network that is not there
        say(f"Warning: cannot get the {PREPROCESSOR} of '{source}', so images are normalised as for OpenAI's CLIP.")
        return None
