"""Three sites with toy images, and a server that calls them directly, though with every message encoded."""

import shutil
import threading
from pathlib import Path

import numpy as np

import toy
from ffscil.plan import plan_run
from ffscil.runs.runner import prepare
from ffscil.sites.client import SiteClient, _answer_or_failure
from ffscil.sites.messages import Declined, Message, decoded
from ffscil.sites.policy import Refusal
from ffscil.sites.server import SiteServer

# Task 0 has the classes 0 to 3, task 1 has 4 and 5, and task 2 has 6 and 7. Only c has 7, and b has none of task 2.
HELD = {"a": [0, 1, 2, 4, 6], "b": [0, 2, 3, 4, 5], "c": [1, 3, 5, 6, 7]}
TRAIN_IMAGES, TEST_IMAGES = 4, 2
SETTINGS = {"shots": 3, "federation.clients_per_round": 3, "federation.base_rounds": 2}
ONE_AT_A_TIME = threading.Lock()  # sites in one process share torch's random numbers


def write_sites(root, held=HELD):
    random = np.random.default_rng(0)
    for site, labels in held.items():
        for label in labels:
            for split, count in (("train", TRAIN_IMAGES), ("test", TEST_IMAGES)):
                (folder := root / site / split / f"class{label}").mkdir(parents=True)
                for index in range(count):
                    toy.picture(toy.COLOURS[label], random).save(folder / f"{index}.png")
    return root


def plan_for(method, **changes):
    return plan_run(method, "demo", "sites", toy.settings_for(method, **SETTINGS | changes))


class TakingTurns(SiteClient):
    def answer(self, message):
        with ONE_AT_A_TIME:
            return super().answer(message)


class DirectFleet:
    """`tamper(site, request, answer)` gives what arrives in place of an answer; None is nothing at all."""

    def __init__(self, clients, tamper=None):
        self.clients, self.names = clients, list(clients)
        self.tamper = tamper or (lambda site, request, answer: answer)
        self.away, self.sent, self.received, self.refusals = set(), [], [], []
        self._answers = {}

    def is_online(self, name):
        return name not in self.away

    def joins(self, name):
        return 1

    def send(self, name, message):
        self.sent.append((name, message))
        try:
            answer = _answer_or_failure(self.clients[name], decoded(message.encoded()))
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            answer = Message(Declined(reason=refusal.reason))
        self.received.append((name, answer))
        self._answers[name] = self.tamper(name, message.header, answer)
        return True

    def answer(self, name):
        answer = self._answers.get(name)
        return answer and decoded(answer.encoded())

    def withdraw(self, name):
        self._answers.pop(name, None)


class SiteLab:
    def __init__(self, data, folder):
        self.data, self.folder = data, Path(folder)
        self.results = self.folder / "real"

    def client(self, name, **given):
        own = {"device": "cpu"} | given.pop("own_settings", {})
        return TakingTurns(name, self.data / name, self.folder / "state" / name, own, **given)

    def fleet(self, tamper=None):
        return DirectFleet({name: self.client(name) for name in sorted(HELD)}, tamper)

    def serve(self, method, fleet=None, deadline=600, classes=(), **changes):
        return SiteServer(plan_for(method, **changes), self.results, fleet or self.fleet(), deadline, classes).serve()

    def simulate(self, method, data=None, **changes):
        return prepare(plan_for(method, **changes), data or self.data, self.folder / "simulated").execute()

    def own_data(self):
        """A copy that the test may change."""
        self.data = shutil.copytree(self.data, self.folder / "data")
        return self.data
