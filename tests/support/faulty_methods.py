"""Methods with one subtle fault each, and honest ones that look as if they had one."""

import functools
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from ffscil.backbones.variants import with_branches
from ffscil.method import Method, MethodInfo, Section, Update

SEEN = []


class Pixels(Method):
    """Class means of raw pixels, compared by their cosine."""

    info = MethodInfo("pixels")

    def embed(self, images):
        return images.flatten(1) / 255

    def initial_state(self):
        width = self.embed(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)).shape[1]
        return {"sums": torch.zeros(self.shape.class_count, width)}

    def client_update(self, message, private, data, phase):
        return Update({"sums": torch.zeros_like(message["sums"]).index_add(0, data.labels, data.map(self.embed))})

    def aggregate(self, state, messages, phase):
        return {"sums": state["sums"] + sum(message["sums"] for message in messages)}

    def predict(self, state, images, latest):
        return functional.normalize(self.embed(images)) @ functional.normalize(state["sums"][: latest.stop]).T


class Uncached(Pixels):
    """Its backbone passes have the batch's own size, and an image's route decides in which of two it goes."""

    info = MethodInfo("uncached")

    def embed(self, images):
        features, is_red = torch.zeros(len(images), self.backbone.width), images[:, 0, 0, 0] > 60
        for group in (is_red, ~is_red):
            if group.any():
                features[group] = self.backbone(images[group])
        return features


class Rounding(Pixels):
    """As on a GPU, its bf16 sums are split by the size of the batch."""

    info = MethodInfo("rounding")

    def predict(self, state, images, latest):
        products = functional.normalize(self.embed(images))[:, None] * functional.normalize(state["sums"])
        parts = products[:, : latest.stop].bfloat16().tensor_split(2 + len(images) % 7, -1)
        return sum(part.sum(-1) for part in parts).float()


class IllConditioned(Pixels):
    """Its fp32 sums are split likewise, and large terms in them cancel."""

    info = MethodInfo("ill-conditioned")

    def end_task(self, state, task):
        large = torch.rand(3072) * 30
        return state | {"large": large, "equal": large.clone()}

    def predict(self, state, images, latest):
        pixels = self.embed(images)
        terms = pixels * state["large"]
        zero = sum(part.sum(1) for part in terms.tensor_split(2 + len(images) % 7, 1)) - pixels @ state["equal"]
        return super().predict(state, images, latest) + zero[:, None]

    def start_task(self, state, task):
        return {"sums": state["sums"]}


class SeedsNumpy(Pixels):
    info = MethodInfo("seeds-numpy")

    def end_task(self, state, task):
        np.random.seed(int(torch.randint(2**31, ())))
        return {"sums": state["sums"] * (1 + np.random.rand()) * constant()}


@functools.cache
def constant():
    return torch.ones(1)


def scoring(name, change, parent=Pixels):
    """A method whose logits are `change(logits, latest)`."""

    class Changed(parent):
        info = MethodInfo(name)

        def predict(self, state, images, latest):
            return change(super().predict(state, images, latest), latest)

    return Changed


Small = scoring("small-term", lambda s, _: s + 1e-3 * s.mean(0))
SmallInBf16 = scoring("small-term-in-bf16", lambda s, _: s + 1e-2 * s.mean(0), Rounding)
Position = scoring("position", lambda s, _: s + 1e-3 * torch.arange(len(s))[:, None])
Size = scoring("size", lambda s, _: s * (1 + 1e-3 * len(s)))
Later = scoring("later-sessions", lambda s, latest: s - s.mean(0) if latest.index == 1 else s)
Vote = scoring("vote", lambda s, _: s + 0.1 * functional.one_hot(s.argmax(1).mode().values, s.shape[1]))
Dropout = scoring("dropout", lambda s, _: functional.dropout(s, 0.3))
Unseeded = scoring("unseeded-scores", lambda s, _: s + torch.tensor(np.random.default_rng().random(s.shape[1])))
Backwards = scoring("backwards", lambda s, _: -s)


class Hooked(Pixels):
    """The leak is inside the backbone's passes, where cached features would hide it."""

    info = MethodInfo("hooked")

    def embed(self, images):
        hook = self.backbone.model.norm.register_forward_hook(lambda layer, given, out: out - 0.5 * out.mean(0))
        features = self.backbone.features(images)
        hook.remove()
        return features


class Adapting(Pixels):
    info = MethodInfo("adapting")

    def predict(self, state, images, latest):
        scores = super().predict(state, images, latest)
        state["sums"].data.index_add_(0, scores.argmax(1), 5 * self.embed(images) ** 4)
        return scores


class Routing(Pixels):
    info = MethodInfo("voted-routes")

    def route(self, state, images, latest, batch_size=1):
        return (images[:, 0].float().mean() > 110).long().expand(len(images))


def doing(name, step, act):
    """A method that calls `act(self, *arguments)` before one of its steps."""

    class Acting(Pixels):
        info = MethodInfo(name)
        tally = torch.zeros(1)

        def __init__(self, *given):
            super().__init__(*given)
            self.parts = {"bank": SimpleNamespace(counts=np.zeros(1))}
            self.random = np.random.default_rng(0)

    def acting(self, *given):
        act(self, *given)
        return getattr(Pixels, step)(self, *given)

    acting.__name__ = step
    setattr(Acting, step, acting)
    return Acting


def counting_in_a_closure():
    calls = 0

    class Closure(Pixels):
        info = MethodInfo("closure")

        def end_task(self, state, task):
            nonlocal calls
            calls += 1
            return {"sums": state["sums"] * calls}

    return Closure


class CountsPasses(Pixels):
    """It uploads how many passes the backbone made, which the feature cache decides."""

    info = MethodInfo("counts-passes")

    def client_update(self, message, private, data, phase):
        passes = []
        data.map(with_branches(self.backbone, lambda block, x: passes.append(block) or 0).features)
        return replace(super().client_update(message, private, data, phase), losses={"passes": len(passes)})


Nested = doing("nested", "client_update", lambda self, *_: self.parts["bank"].counts.__iadd__(1))
OnClass = doing("on-class", "aggregate", lambda self, *_: type(self).tally.add_(1))
Global = doing("global", "predict", lambda *_: SEEN.append(1))
Closure = counting_in_a_closure()
OwnGenerator = doing("own-generator", "broadcast", lambda self, *_: self.random.random())
OnBackbone = doing("on-backbone", "start_task", lambda self, _, task: setattr(self.backbone, "task", task.index))
Weights = doing("weights", "client_update", lambda self, *_: self.backbone.model.norm.bias.data.add_(1))
Python = doing("python-random", "client_update", lambda *_: random.shuffle([1, 2]))
Numpy = doing("numpy-random", "aggregate", lambda *_: np.random.rand())
Download = doing("download", "client_update", lambda self, message, *_: message["sums"].numpy().__imul__(0.5))
State = doing("state", "end_task", lambda self, state, _: state["sums"].mul_(2))
Images = doing("images", "predict", lambda self, state, images, _: images.clamp_(max=200))


class Entropy(Pixels):
    info = MethodInfo("entropy")

    def end_task(self, state, task):
        return {"sums": state["sums"] * (1 + np.random.default_rng().random())}


@functools.cache
def bank():
    return []


class InACache(Pixels):
    info = MethodInfo("in-a-cache")

    def aggregate(self, state, messages, phase):
        bank().append(phase)
        return {"sums": super().aggregate(state, messages, phase)["sums"] * len(bank())}


class Scale(Section):
    scale: float = 2.0


class FalselyFewShot(Pixels):
    info = MethodInfo("falsely-few-shot", few_shot_settings=["scale"])
    Settings = Scale

    def end_task(self, state, task):
        return {"sums": state["sums"] * self.settings.scale}


class NeedsTwo(Pixels):
    info = MethodInfo("needs-two")

    def client_update(self, message, private, data, phase):
        return replace(super().client_update(message, private, data, phase), losses={"x": 1 / (len(data) - 1)})
