"""HGP (Salami et al., TMLR 2025): one prefix prompt for all tasks, and a head that the server rebalances.

Clients train the prompt and their task's rows of the head. Each then sends the count n_kc, mean mu_kc and variances
v_kc of its classes' features. After every round, the server trains the head alone on draws over all classes seen:

    (1)  c uniform,  k with probability n_kc / sum_j n_jc,  f ~ Normal(mu_kc, 3 diag(v_kc))
    (2)  L = CE(z / (0.1 |z|), c),  where z holds the logits of f

CCVR shares these steps, so they are in shared/rebalancing.py, and the two equations in shared/gaussians.py.
"""

from torch import Tensor

from ffscil.backbones.vit import Slots
from ffscil.method import Tensors
from ffscil.settings import Parts, Weight

from .shared.prompts import uniform
from .shared.rebalancing import Rebalancing, RebalancingSettings


class HGPSettings(RebalancingSettings):
    prompt_blocks: Parts
    """The number of the ViT's first blocks that get the prefix."""
    prompt_rows: Parts
    """The number of keys, and of values, in each block's prefix."""
    prompt_scale: Weight
    """The prompt starts uniform between minus and plus this value. From 0, as released, its rows stay equal."""


def prompt_slots(network: Tensors) -> Slots:
    return Slots(prefixes={block: prefix[None] for block, prefix in enumerate(network["prompt"])})


class HGP(Rebalancing):
    Settings = HGPSettings
    settings: HGPSettings

    def check(self) -> None:
        self.backbone.require_blocks(self.settings.prompt_blocks)

    def initial_network(self) -> Tensors:
        """Draw the prompt, as (block, keys and values, row, width)."""
        settings = self.settings
        prompt = uniform(settings.prompt_blocks, 2, settings.prompt_rows, self.backbone.width)
        return {"prompt": settings.prompt_scale * prompt}

    def training_features(self, network: Tensors, images: Tensor) -> Tensor:
        return self.backbone(images, prompt_slots(network))

    def features(self, network: Tensors, images: Tensor) -> Tensor:
        return self.backbone.features(images, prompt_slots(network))
