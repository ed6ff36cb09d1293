"""Methods that break the rules, or whose names are awkward."""

from dataclasses import replace

from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm import FedNCM


class Leaky(FedNCM):
    info = MethodInfo("leaky")

    def predict(self, state, images, latest):
        scores = super().predict(state, images, latest)
        return scores + scores.mean(0)


class Meddling(FedNCM):
    info = MethodInfo("meddling")

    def client_update(self, message, private, data, phase):
        message["counts"].add_(1)
        return super().client_update(message, private, data, phase)


class Diverging(FedNCM):
    info = MethodInfo("diverging")

    def client_update(self, message, private, data, phase):
        return replace(super().client_update(message, private, data, phase), losses={"total": float("nan")})


class NanScores(FedNCM):
    info = MethodInfo("nan-scores")

    def predict(self, state, images, latest):
        return super().predict(state, images, latest) * float("nan")


class Crashing(FedNCM):
    info = MethodInfo("crashing", order=1)

    def end_task(self, state, task):
        raise ZeroDivisionError("a bug")


class Markup(FedNCM):
    info = MethodInfo("a_b & 50% <b>")


class Formula(FedNCM):
    info = MethodInfo("=1+1")
