"""A plug-in that hands over the objects which the docs let a user meet without an import."""

import torch

import ffscil
from ffscil.method import Method, MethodInfo, Update
from released import commands


class Probe(Method):
    info = MethodInfo(name="probe", trainable="None", sends="nothing", keeps="nothing")

    def initial_state(self):
        return {"scores": torch.zeros(self.shape.class_count)}

    def client_update(self, message, private, data, phase):
        commands.MET.update({"self": self, "self.shape": self.shape, "self.backbone": self.backbone})
        commands.MET.update({"data": data, "phase": phase, "task": phase.task})
        return Update({})

    def aggregate(self, state, messages, phase):
        return state

    def predict(self, state, images, latest):
        return state["scores"][: latest.stop].expand(len(images), -1)


def met_objects(data, results, settings):
    """Runs the probe, and gives those objects under the names that the docs use."""
    run = ffscil.run(
        "probe", "demo", dataset="folder", data=data, results=results, settings=settings, plugins=[__file__]
    )
    model = ffscil.load_model(run, device="cpu", plugins=[__file__])
    return commands.MET | {"model": model, "answer": model.answers(next(data.rglob("*.png")))[0]}
