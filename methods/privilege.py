"""PriViLege (Park, Song and Park, CVPR 2024) under FedAvg: two tuned blocks, and a vision and a language token."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from ffscil.backbones.blocks import PlainBlock, attend
from ffscil.backbones.text import BATCH, load_encoder
from ffscil.backbones.vit import PromptedViT
from ffscil.errors import UserError
from ffscil.io.paths import is_local_path
from ffscil.method import TRAIN, LocalData, Method, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Count, Parts, Positive, Rounds, Weight
from ffscil.tensors import group_of, grouped

from .shared.augment import vit_view
from .shared.averaging import fed_avg
from .shared.growth import without
from .shared.head_start import MEANS
from .shared.prompts import uniform
from .shared.prototypes import means_message, pooled_means, unreported
from .shared.step_rates import cosine_rates, paced, part_of_round
from .shared.training import Losses, descend, optimised_values, trainable

BLOCKS, PREFIXES = "blocks", "prefixes"  # the groups that only the base task trains
TOKENS, HEAD = "tokens", "head"
TEXTS = "text/embeddings"
HEAD_MEANS = "head means"  # the phase that ends the base task
PAPERS_ENCODER = "google-bert/bert-base-cased"
DISTILLATION_TEMPERATURE = 2
LANGUAGE_ENTROPY_WEIGHT = 0.2
LEAST_DIVERGENCE = 1e-6  # L_ED divides by it
ABSENT = -1e9  # the logit of a class with no prototype; finite, since the divergence multiplies it by a share of 0
EVERY_TOKEN = slice(None)


class PriViLegeSettings(Section):
    base_rate: Positive
    """The peak learning rate in the base task."""
    few_shot_rate: Positive
    """The peak learning rate in each later task."""
    base_epochs: Rounds
    """A client's passes over its images in each round of the base task."""
    few_shot_epochs: Rounds
    """A client's passes over its images in each training round of a later task."""
    few_shot_rounds: Rounds
    """The number of a later task's first rounds that train. Its other rounds only gather class means."""
    batch_size: Count
    """The number of images in a training batch."""
    tuned_blocks: Parts
    """The number of the ViT's first blocks that the base task trains and gives prefixes."""
    divergence_weight: Weight
    """The weight of the entropy-based divergence loss, L_ED, in the base task."""
    distillation_weight: Weight
    """The weight of the semantic distillation loss, L_SKD."""
    prompt_scale: Positive
    """The two tokens and the prefixes start uniform between minus and plus this value."""
    text_encoder: str
    """The hub name or folder of the BERT whose pooled output embeds class names. With "random" they are random."""


def divergence(wanted: Tensor, logits: Tensor) -> Tensor:
    """Compute KL(softmax(wanted) || softmax(logits)), as a mean over the batch."""
    return functional.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="batchmean", log_target=True)


def entropy_divergence_loss(class_logits: Tensor, vision_logits: Tensor, labels: Tensor) -> Tensor:
    """Compute L_ED = log(1 + (CE_cls + CE_vis) / KL(q_cls || q_vis)), where q has the true class's logit set to 0."""
    entropy = functional.cross_entropy(class_logits, labels) + functional.cross_entropy(vision_logits, labels)
    apart = divergence(class_logits.scatter(1, labels[:, None], 0.0), vision_logits.scatter(1, labels[:, None], 0.0))
    return (entropy / apart.clamp(min=LEAST_DIVERGENCE)).log1p()


def distillation_loss(language: Tensor, texts: Tensor, language_logits: Tensor, labels: Tensor) -> Tensor:
    """Compute L_SKD = KL(softmax(b_y / 2) || softmax(f_lang / 2)) + 0.2 CE(P f_lang, y), with softmaxes over width."""
    apart = divergence(texts[labels] / DISTILLATION_TEMPERATURE, language / DISTILLATION_TEMPERATURE)
    return apart + LANGUAGE_ENTROPY_WEIGHT * functional.cross_entropy(language_logits, labels)


def modulated_prefixes(prefixes: Tensor, maps: Tensors, attended: Tensor, widened: Tensor) -> Tensor:
    """Compute p_K m_K and p_V m_V, as (image, 2, width).

    The maps sum each head's output, and the MLP's, over the tokens.
    """
    by_head = attended.unflatten(2, (len(maps["heads.weight"]), -1))
    key_factor = torch.einsum("ithc,ht->ihc", by_head, maps["heads.weight"]) + maps["heads.bias"][:, None]
    value_factor = maps["mlp.weight"] @ widened + maps["mlp.bias"]
    return prefixes * torch.stack([key_factor.flatten(1), value_factor], 1)


class ModulatedBlock(nn.Module):
    """A timm block with PriViLege's prefixes. It is a module so that a call can bring the block's weights."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, prefixes: Tensor | None, maps: Tensors) -> Tensor:
        block, prefix = self.block, None
        if prefixes is not None:
            with torch.no_grad():
                normed = block.norm1(x)
                attended = attend(block.attn, normed, block.attn.qkv(normed), EVERY_TOKEN, None, None)
                widened = block.mlp(block.norm2(x + block.ls1(block.attn.proj(attended))))
            inputs = modulated_prefixes(prefixes, maps, attended.float(), widened.float())
            _, keys, values = block.attn.qkv(inputs.to(x.dtype)).chunk(3, -1)  # they join before the projections
            prefix = torch.stack([keys[:, :1], values[:, 1:]], 1)
        return PlainBlock(block)(x, EVERY_TOKEN, prefix, None)


def pooled_outputs(encoder: str, texts: list[str]) -> Tensor:
    """Compute BERT's pooled output for each text, on the CPU."""
    model, tokenizer = load_encoder(encoder, "method.text_encoder")
    if getattr(model, "pooler", None) is None:
        raise UserError(
            f"{encoder} has no trained pooler, whose output PriViLege needs; a masked language model is saved "
            f"without one. Set method.text_encoder to a BERT that has one, such as {PAPERS_ENCODER}."
        )
    with torch.device("cpu"), torch.no_grad():
        batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        tokens = [tokenizer(batch, padding=True, truncation=True, return_tensors="pt") for batch in batches]
        return torch.cat([model(**batch).pooler_output.float() for batch in tokens])


class PriViLege(Method):
    Settings = PriViLegeSettings
    settings: PriViLegeSettings
    backbone: PromptedViT

    def check(self) -> None:
        self.backbone.require_blocks(self.settings.tuned_blocks)
        if not self.backbone.model.has_class_token:
            raise UserError(
                f"PriViLege reads the class token, which {self.backbone.description} lacks. Set another backbone.name."
            )

    def initial_state(self) -> Tensors:
        settings, classes, width = self.settings, self.shape.class_count, self.backbone.width
        blocks = self.backbone.model.blocks[: settings.tuned_blocks]
        tokens = settings.prompt_scale * uniform(2, width)
        blank = torch.zeros(1, 3, self.backbone.size, self.backbone.size)
        token_count, heads = self._embedded(blank, tokens).shape[1], blocks[0].attn.num_heads
        prefixes = {
            "vectors": settings.prompt_scale * uniform(settings.tuned_blocks, 2, width),
            "heads.weight": uniform(heads, token_count),
            "heads.bias": uniform(heads) / math.sqrt(token_count),
            "mlp.weight": uniform(token_count),
            "mlp.bias": uniform(1) / math.sqrt(token_count),
        }
        weights = {name: tensor.detach().float().clone() for name, tensor in blocks.named_parameters()}
        return (
            grouped(BLOCKS, weights)
            | grouped(PREFIXES, prefixes)
            | {TOKENS: tokens, HEAD: uniform(classes, width) / math.sqrt(width)}
            | {"prototypes": torch.zeros(classes, width), "counts": torch.zeros(classes, dtype=torch.int32)}
            | self._texts()
        )

    def _texts(self) -> Tensors:
        """Embed each class's name as b_c. A fixed random map takes an encoder of another width to the ViT's."""
        width, encoder = self.backbone.width, self.settings.text_encoder
        if encoder == "random":
            embeddings = uniform(self.shape.class_count, width)
        else:
            texts = [f"a photo of {name.replace('_', ' ')}" for name in self.shape.class_names]
            embeddings = pooled_outputs(encoder, texts).to(torch.get_default_device())
        own_width = embeddings.shape[1]
        if own_width != width:
            embeddings = embeddings @ torch.randn(own_width, width) / math.sqrt(own_width)
        return {TEXTS: embeddings, "text/own_width": torch.tensor(own_width)}

    def notes(self, state: Tensors) -> list[str]:
        encoder, own_width, notes = self.settings.text_encoder, int(state["text/own_width"]), []
        if encoder != PAPERS_ENCODER:
            shown = Path(encoder).name if is_local_path(encoder) else encoder
            notes.append(f"its label embeddings come from {shown} in place of BERT")
        if own_width != self.backbone.width:
            notes.append(f"a fixed random map takes its label embeddings from {own_width} values to the ViT's width")
        return notes

    def _embedded(self, images: Tensor, tokens: Tensor | None) -> Tensor:
        """Compute the first block's input. The two tokens follow the class token, and have its position."""
        model = self.backbone.model
        pixels = self.backbone.preprocess(images).to(model.cls_token.dtype)
        x = model.norm_pre(model._pos_embed(model.patch_embed(pixels)))
        if tokens is None:
            return x
        if model.pos_embed is not None and not model.no_embed_class:
            tokens = tokens + model.pos_embed[0, :1]
        return torch.cat([x[:, :1], tokens.to(x.dtype).expand(len(x), -1, -1), x[:, 1:]], 1)

    def outputs(self, known: Tensors, images: Tensor, prompted: bool = True) -> Tensor:
        """Compute f_cls, f_vis and f_lang as (image, 3, width), or without prompts f_cls alone."""
        model, maps = self.backbone.model, group_of(known, PREFIXES)
        x = self._embedded(images, known[TOKENS] if prompted else None)
        wanted = slice(3 if prompted else 1)
        for index, block in enumerate(model.blocks):
            if index < self.settings.tuned_blocks:
                own = f"{BLOCKS}/{index}."
                weights = {f"block.{name}": known[own + name].to(x.dtype) for name, _ in block.named_parameters()}
                prefixes = maps["vectors"][index] if prompted else None
                x = functional_call(ModulatedBlock(block), weights, (x, prefixes, maps))
            else:
                x = PlainBlock(block)(x, wanted if index == self.backbone.depth - 1 else EVERY_TOKEN, None, None)
        return model.norm(x[:, wanted].float())

    def plain_features(self, known: Tensors, images: Tensor) -> Tensor:
        """Compute the class token with no prompt, under the tuned blocks, or the pretrained ones if none were sent."""
        if not group_of(known, BLOCKS):
            return self.backbone.features(images)
        return self.outputs(known, images, prompted=False)[:, 0]

    def training_rounds(self, task: Task) -> int:
        return task.rounds if task.is_base else min(task.rounds, self.settings.few_shot_rounds)

    def phases(self, task: Task) -> list[Phase]:
        phases = []
        for index in range(task.rounds):
            phases.append(Phase(task, index, MEANS))
            if index < self.training_rounds(task):
                phases.append(Phase(task, index))
        if task.is_base:
            phases.append(Phase(task, task.rounds - 1, HEAD_MEANS, "participants"))
        return phases

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        seen, blocks = slice(phase.task.stop), grouped(BLOCKS, group_of(state, BLOCKS))
        counts = {"counts": state["counts"][seen]}
        if phase.name == HEAD_MEANS:
            return blocks
        if phase.name == MEANS:
            return counts if phase.task.is_base else counts | blocks
        fixed = counts | {"prototypes/means": state["prototypes"][seen], TEXTS: state[TEXTS][seen]}
        prompts = grouped(PREFIXES, group_of(state, PREFIXES)) | {TOKENS: state[TOKENS]}
        return fixed | blocks | prompts | {HEAD: state[HEAD]}

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name != TRAIN:
            return Upload(features=self.plain_features)
        base_only = [f"{BLOCKS}/*", f"{PREFIXES}/*"] if phase.task.is_base else []
        return Upload(trained=[TOKENS, HEAD, *base_only], weight="samples")

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == TRAIN:
            return self._train(message, data.sample(), phase)
        if phase.name == MEANS:
            data, private = unreported(data, private, message["counts"], phase.task)
        if not len(data):
            return Update({})
        return Update(
            means_message(data.map(lambda images: self.plain_features(message, images)), data.labels), private
        )

    def losses(self, known: Tensors, outputs: Tensor, labels: Tensor, task: Task) -> Losses:
        settings = self.settings
        by_prototype = (outputs @ known["prototypes/means"].T).masked_fill(known["counts"] == 0, ABSENT)
        class_logits, vision_logits, language_logits = by_prototype.unbind(1)
        # As in the release, the rows of future classes compete in the few-shot tasks.
        rows = known[HEAD][: task.stop] if task.is_base else known[HEAD]
        distillation = distillation_loss(outputs[:, 2], known[TEXTS], language_logits, labels)
        losses = {
            "cross_entropy": functional.cross_entropy(outputs[:, :2].mean(1) @ rows.T, labels),
            "distillation": settings.distillation_weight * distillation,
        }
        if task.is_base:
            apart = entropy_divergence_loss(class_logits, vision_logits, labels)
            losses["entropy_divergence"] = settings.divergence_weight * apart
        return losses

    def _train(self, message: Tensors, sample: LocalData, phase: Phase) -> Update:
        settings, task = self.settings, phase.task
        learned = trainable(self.describe_upload(phase).starts(message))
        known, optimiser = message | learned, torch.optim.Adam(learned.values())

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            images, labels = batch
            view = vit_view(images, self.shape, self.backbone.size) if task.is_base else images
            return self.losses(known, self.outputs(known, view), labels, task)

        peak = settings.base_rate if task.is_base else settings.few_shot_rate
        epochs, rounds = settings.base_epochs if task.is_base else settings.few_shot_epochs, self.training_rounds(task)
        rates = cosine_rates(peak, rounds * epochs * math.ceil(len(sample) / settings.batch_size))
        batches = (batch for _ in range(epochs) for batch in sample.batches(settings.batch_size))
        logged = descend(optimiser, paced(optimiser, part_of_round(rates, phase.round, rounds), batches), losses)
        upload = learned | {"samples": torch.tensor(float(len(sample)))}
        return Update(upload, None, logged, optimised_values(optimiser))

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return state | fed_avg(messages, weight="samples")
        earlier, earlier_counts = state["prototypes"], state["counts"]
        if phase.name == HEAD_MEANS:  # the prototypes stay those of the pretrained ViT
            means, counts = pooled_means(
                torch.zeros_like(earlier), torch.zeros_like(earlier_counts), messages, phase.task
            )
            return state | {HEAD: torch.where(counts[:, None] > 0, means, state[HEAD])}
        means, counts = pooled_means(earlier, earlier_counts, messages, phase.task)
        state = state | {"prototypes": means, "counts": counts}
        if phase.task.is_base:
            return state
        # A new row starts at its class's mean. Later reports move it with that mean, and so keep its training.
        is_new = (earlier_counts == 0) & (counts > 0)
        return state | {HEAD: torch.where(is_new[:, None], means, state[HEAD] + (means - earlier))}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        """Score by W (f_cls + f_vis) / 2, which is a dot product and no cosine."""
        return self.outputs(state, images)[:, :2].mean(1) @ state[HEAD][: latest.stop].T

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the prototypes and the label embeddings, which only the losses use."""
        return without(state, "prototypes", "counts", "text")
