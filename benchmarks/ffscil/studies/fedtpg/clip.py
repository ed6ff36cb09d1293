"""A frozen CLIP from `transformers`, whose text encoder takes a learned prompt, and a small stand-in for it."""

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
from ffscil.io.files import hash_json
from ffscil.io.paths import is_local_path
from ffscil.method import image_tensor
from ffscil.tensors import digest, row_digests

from .data import COLOURS, DIGITS, TEMPLATE, TURNS, digit_collections

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # OpenAI's
PLACEHOLDER = "X"
CAPTIONS = (TEMPLATE, "{}", "a drawing of the {}.", "the number {}.", "a small scan of a {}.")
STEPS, BATCH = 400, 48  # of the stand-in's alignment


class FrozenClip:
    """CLIP's two encoders, with a cache of the features that no prompt changes."""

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

    def weights_hash(self) -> str:
        """Hash the weights, the vocabulary and the normalisation, since a name or a folder may change in any."""
        return hash_json([digest(self.model.state_dict()), self.tokenizer.get_vocab(), self._normalisation])

    def encode_images(self, images: Tensor) -> Tensor:
        pixels = (resized(unit_range(images), self.side, "bicubic").clamp(0, 1) - self._mean) / self._deviation
        return functional.normalize(self.model.visual_projection(self.model.vision_model(pixels).pooler_output))

    def image_features(self, pixels: np.ndarray) -> Tensor:
        """Encode images through the feature cache, which is exact, since nothing is augmented."""
        images = image_tensor(pixels, self.device)
        return self._memo.lookup(row_digests(images), lambda chosen: self.encode_images(images[chosen]))

    def encode_texts(self, texts: Sequence[str], prompt: Tensor | None = None) -> Tensor:
        """Encode texts as unit vectors. `prompt` replaces the embeddings of the first tokens after the start."""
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
        """Encode each name as the sequence [SOS, P, name, ".", EOS], where P is the prompt."""
        return self.encode_texts([f"{f'{PLACEHOLDER} ' * len(prompt)}{name}." for name in names], prompt)

    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        return self.model.logit_scale.exp() * images @ texts.T


def load_clip(name: str, compute: Compute, normalisation: Sequence[Any] = (MEAN, DEVIATION)) -> FrozenClip:
    """Load a CLIP from the hub or a folder. `stated_normalisation` gives the one that its images need."""
    model, tokenizer = load_encoder(name, "clip", with_images=True)
    return FrozenClip(model.float(), tokenizer, compute, normalisation).freeze()


def stated_normalisation(name: str) -> Sequence[Any]:
    """Read a CLIP's pixel means and standard deviations. One that states none has OpenAI's."""
    file: Path | None
    if is_local_path(name) or Path(name).is_dir():
        file = Path(name).expanduser() / PREPROCESSOR
    else:
        try:
            file = hub.optional_file(name, PREPROCESSOR)
        except Exception as error:  # the hub's client has many errors for a network that is not there
            raise UserError(
                f"Cannot get the {PREPROCESSOR} of '{name}', which says how its images are normalised. Check the "
                "name and the network, or set clip to a folder that holds the model."
            ) from error
    stated = checked(Config, read_json_object(file) if file and file.exists() else {}, name)
    return stated.image_mean or MEAN, stated.image_std or DEVIATION


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = sorted({*DIGITS, *COLOURS, *TURNS, ".", *" ".join(CAPTIONS).replace("{}", "").replace(".", "").split()})
    vocabulary = {word: number for number, word in enumerate(["<unknown>", *words, "<start>", "<end>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    ends = [(word, vocabulary[word]) for word in ("<start>", "<end>")]
    tokenizer.post_processor = processors.TemplateProcessing("<start> $A <end>", special_tokens=ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<start>", eos_token="<end>", pad_token="<end>", unk_token="<unknown>"
    )


def aligned_stand_in(compute: Compute, steps: int = STEPS) -> FrozenClip:
    """Train a small CLIP for the demo and the tests, on images of digits that the study then never uses."""
    from transformers import CLIPConfig, CLIPModel

    say("Aligning a stand-in for CLIP on the digits")
    tokenizer, collections = _tokenizer(), digit_collections(for_alignment=True)
    pixels = np.concatenate([one.train.read(np.arange(len(one.train.labels)), 8) for one in collections])
    names = [one.classes[label] for one in collections for label in one.train.labels]
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = CLIPConfig(
        text_config=small | ids | {"vocab_size": len(tokenizer), "max_position_embeddings": 32},
        vision_config=small | {"image_size": 8, "patch_size": 4},
        projection_dim=64,
    )
    with compute.step(0):
        clip, images = FrozenClip(CLIPModel(config), tokenizer, compute), image_tensor(pixels, compute.device)
        optimiser = torch.optim.AdamW(clip.model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.003, total_steps=steps)
        for _ in range(steps):
            rows = torch.randint(len(names), (BATCH,))
            present = sorted({names[row] for row in rows.tolist()})
            captions = [CAPTIONS[int(torch.randint(len(CAPTIONS), ()))].format(name) for name in present]
            targets = torch.tensor([present.index(names[row]) for row in rows.tolist()])
            loss = functional.cross_entropy(
                clip.logits(clip.encode_images(images[rows]), clip.encode_texts(captions)), targets
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    clip.model.zero_grad()
    return clip.freeze()
