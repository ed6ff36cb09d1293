"""A small CLIP for the demo and the tests, aligned on digits that the study then never uses. It is no real CLIP."""

from itertools import product

import numpy as np
import torch
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.nn import functional
from transformers import CLIPConfig, CLIPModel, PreTrainedTokenizerFast

from ffscil.devices import Compute
from ffscil.io.console import say
from ffscil.method import image_tensor

from .clip import FrozenClip
from .collection import Collection, Images

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "white": (1, 1, 1)}
TURNS = {"upright": 0, "fallen": 1, "inverted": 2}
TEMPLATE = "a photo of a {}."
CAPTIONS = (TEMPLATE, "{}", "a drawing of the {}.", "the number {}.", "a small scan of a {}.")
STEPS, BATCH = 400, 48


def _collection(
    name: str, styles: dict[str, np.ndarray], digits: np.ndarray, train: np.ndarray, test: np.ndarray
) -> Collection:
    pixels = np.concatenate(list(styles.values()))
    # Digit by digit, so that the new half holds digits that no client has.
    labels = np.concatenate([digits * len(styles) + at for at in range(len(styles))])

    def images(mask: np.ndarray) -> Images:
        rows = np.flatnonzero(np.tile(mask, len(styles)))
        return Images(labels[rows], lambda chosen, side: pixels[rows[chosen]])

    names = [f"{style} {digit}" for digit, style in product(DIGITS, styles)]
    return Collection(name, names, TEMPLATE, images(train), images(test))


def digit_collections(for_alignment: bool = False) -> list[Collection]:
    digits = load_digits()
    grey, third = digits.images[..., None] * 255 / 16, np.arange(len(digits.target)) % 3
    coloured = {name: (grey * colour).astype(np.uint8) for name, colour in COLOURS.items()}
    turned = {name: np.rot90(grey * (1, 1, 0), turns, (1, 2)).astype(np.uint8) for name, turns in TURNS.items()}
    train, test = third == (0 if for_alignment else 1), third == 2
    styles = {"Coloured digits": coloured, "Turned digits": turned}
    return [_collection(name, style, digits.target, train, test) for name, style in styles.items()]


def _tokenizer() -> PreTrainedTokenizerFast:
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
