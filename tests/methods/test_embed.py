"""A method's `embed` gives the features from which its `predict` scores."""

import pytest
import torch

from ffscil.backbones.vit import PromptedViT

METHODS = "fed-l2p fed-dualp fed-codap fed-cprompt pilora fed-avg fed-lwf fed-ewc ccvr hgp lorm uopp"


@pytest.mark.parametrize("name", METHODS.split())
def test_the_features_are_the_last_that_a_prediction_computes(lab, monkeypatch, name):
    trace, features, computed = lab.trace(name), PromptedViT.features, []
    method, state, images = trace.method, trace.ended[-1], trace.test_images()

    def noted(*arguments):
        computed.append(features(*arguments))
        return computed[-1]

    with torch.no_grad():
        embedded, plain = method.embed(method.for_release(state), images), method.backbone.features(images)
        monkeypatch.setattr(PromptedViT, "features", noted)
        method.predict(state, images, trace.tasks[-1])
    assert torch.equal(embedded, computed[-1]) and not torch.equal(embedded, plain)
