"""Three sites with toy images, and a server that calls them directly, though with every message encoded."""

import shutil
import socket
import threading
import time
from contextlib import suppress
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

    def pieces_moved(self, name):
        return 0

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

    def fleet(self, tamper=None, **given):
        return DirectFleet({name: self.client(name, **given) for name in sorted(HELD)}, tamper)

    def serve(self, method, fleet=None, deadline=600, classes=(), **changes):
        return SiteServer(plan_for(method, **changes), self.results, fleet or self.fleet(), deadline, classes).serve()

    def simulate(self, method, data=None, **changes):
        return prepare(plan_for(method, **changes), data or self.data, self.folder / "simulated").execute()

    def own_data(self):
        """A copy that the test may change."""
        self.data = shutil.copytree(self.data, self.folder / "data")
        return self.data


class Relay:
    """A poor link on loopback. All its connections share `rate` bytes a second in each direction.

    `cuts` lists, for "up" and "down", the numbers of bytes after which the connection that carries them is broken.
    """

    def __init__(self, port, rate=0, cuts=None):
        self.target, self.rate = ("127.0.0.1", port), rate
        self.cuts = {way: list((cuts or {}).get(way, ())) for way in ("up", "down")}
        self.carried = {"up": 0, "down": 0}
        self._busy = {"up": threading.Lock(), "down": threading.Lock()}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                site, server = self._listener.accept()[0], socket.create_connection(self.target)
                for ends in (("up", site, server), ("down", server, site)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, way, source, sink):
        with suppress(OSError):
            while data := source.recv(4096):
                with self._busy[way]:
                    time.sleep(len(data) / self.rate if self.rate else 0)
                    self.carried[way] += len(data)
                    if self.cuts[way] and self.carried[way] > self.cuts[way][0]:
                        self.cuts[way].pop(0)
                        break
                sink.sendall(data)
        self._hang_up(source, sink)

    @staticmethod
    def _hang_up(*sockets):
        for one in sockets:
            with suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)
