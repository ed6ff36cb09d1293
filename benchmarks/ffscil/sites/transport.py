"""The server's transport to real sites. A site that gives no usable answer is skipped and named."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ffscil.errors import RunFailed, UserError
from ffscil.federation.transport import Holdings, Reply
from ffscil.io.console import say, some_of
from ffscil.method import Phase
from ffscil.protocol.evaluation import LOSS_CAP
from ffscil.protocol.history import Exchange, Session
from ffscil.protocol.metrics import PROTOCOLS, STRICT, TASK_GIVEN
from ffscil.protocol.partition import Partition
from ffscil.protocol.site_counts import added
from ffscil.protocol.site_data import left_out_notes
from ffscil.settings import EvaluationSettings
from ffscil.sites import messages
from ffscil.sites.flower.fleet import Fleet
from ffscil.sites.messages import REASONS, Declined, Malformed, Message, SendAll, Terms, TooLarge
from ffscil.sites.roster import Roster
from ffscil.sites.screening import MALFORMED, ScreeningServer
from ffscil.tasks import Shape, Task
from ffscil.tensors import Tensors, by_group, byte_count, detached_on_device, digest

PAUSE_SECONDS = 0.02
NOTICE_SECONDS = 30.0
AWAY = "it is not connected"

# A site's request, from its name and from whether it can be taken to have its earlier downloads.
Requests = Callable[[str, bool], Message]


class ImagesChanged(Exception):
    """The site that it names no longer has the images with which it began the run."""


@dataclass
class Answers:
    given: dict[str, Message] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # with the reason


@dataclass
class Requester:
    """Asks several sites at once, and waits for each until its deadline."""

    fleet: Fleet
    deadline: float  # seconds for an answer, counted anew whenever a large message has moved on
    given_up: set[str] = field(default_factory=set)  # they missed an answer, so they are waited for only if connected

    def ask(self, names: Sequence[str], requests: Requests, patient: bool = False) -> Answers:
        """Collect the answers. A site that returns in time is asked again; if `patient`, even after it has declined."""
        answers, began = Answers(), time.monotonic()
        waiting: dict[str, int | None] = dict.fromkeys(names)  # with the site's process that was asked, by its join
        pieces, moved_at = dict.fromkeys(names, 0), dict.fromkeys(names, began)
        notice_at = began + NOTICE_SECONDS
        while waiting:
            for name in list(waiting):
                if (moved := self.fleet.pieces_moved(name)) > pieces[name]:
                    pieces[name], moved_at[name] = moved, time.monotonic()
                if time.monotonic() >= moved_at[name] + self.deadline:
                    late = f"it missed the deadline of {self.deadline:g} seconds"
                    answers.missing.setdefault(name, late if self.fleet.is_online(name) else AWAY)
                    del waiting[name]
                    continue
                try:
                    if answer := self._look(name, waiting, requests):
                        answers.given[name] = answer
                        answers.missing.pop(name, None)
                        del waiting[name]
                except Malformed as error:
                    answers.missing[name] = str(error)
                    self.fleet.withdraw(name)
                    if patient:
                        say(f"Site {name} cannot take part yet: {error}. Its own messages say more.")
                    else:
                        del waiting[name]
            if waiting and time.monotonic() > notice_at:
                left = max(moved_at[name] for name in waiting) + self.deadline - time.monotonic()
                say(f"Waiting for {some_of(list(waiting))}, for {left:.0f} more seconds unless data keeps moving.")
                notice_at += notice_at - began
            time.sleep(PAUSE_SECONDS)
        for name in names:
            self.fleet.withdraw(name)
        self.given_up = (self.given_up - set(answers.given)) | set(answers.missing)
        return answers

    def _look(self, name: str, waiting: dict[str, int | None], requests: Requests) -> Message | None:
        """Return the site's answer if it is there, and send the request if that is still to do."""
        answer = self.fleet.answer(name)
        if answer is None:
            if not self.fleet.is_online(name):
                if name in self.given_up and waiting[name] is None:  # a busy link delays heartbeats too
                    raise Malformed(AWAY)
            elif waiting[name] != (join := self.fleet.joins(name)) and self._send(name, requests(name, True)):
                waiting[name] = join
        elif isinstance(answer.header, SendAll):
            self._send(name, requests(name, False))
        elif isinstance(answer.header, Declined):
            if answer.header.reason == "changed":
                raise ImagesChanged(name)
            raise Malformed(REASONS.get(answer.header.reason, "it declined"))
        else:
            return answer
        return None

    def _send(self, name: str, message: Message) -> bool:
        try:
            return self.fleet.send(name, message)
        except TooLarge as error:
            raise UserError(
                "This run's downloads are larger than --max-message. Raise it on the server and the sites, and repeat "
                "the command."
            ) from error


@dataclass
class RemoteSites:
    """The sites as the round loop sees them."""

    server: ScreeningServer
    requester: Requester
    roster: Roster
    run_dir: Path
    terms: Callable[[int], Terms]  # from a client's number
    partition: Partition  # of placeholders: it only draws the sites
    evaluation: EvaluationSettings
    _delivered: dict[str, dict[str, str]] = field(default_factory=dict)  # the groups that each site should have

    @property
    def names(self) -> list[str]:
        return self.requester.fleet.names

    @property
    def shape(self) -> Shape:
        return self.partition.scenario.shape

    @property
    def _exchanges(self) -> list[Exchange]:
        return self.server.checkpoint.manifest.history.exchanges

    def prepare(self, names: Sequence[str], patient: bool = False) -> dict[str, str]:
        """Have these sites load the run and count their images. Return those that did not, with the reason."""
        answers = self.requester.ask(names, lambda name, _: Message(messages.Prepare(terms=self._terms(name))), patient)
        for name, answer in answers.given.items():
            ready = answer.header
            if isinstance(ready, messages.Ready) and self._counts_every_class(ready):
                self.roster.ready[name] = ready
                self.roster.site_fingerprints.setdefault(name, ready.fingerprint)
                say(f"Site {name} has these classes: {some_of(ready.classes)}.")
                for note in left_out_notes({name: ready.classes}, self.roster.classes):
                    say(note)
            else:
                answers.missing[name] = MALFORMED
        self.roster.save(self.run_dir)
        return answers.missing

    def _counts_every_class(self, ready: messages.Ready) -> bool:
        counts = (ready.test_images, ready.test_images if ready.train_images is None else ready.train_images)
        return all(len(by_class) == self.shape.class_count for by_class in counts)

    def _terms(self, name: str) -> Terms:
        return self.terms(self.names.index(name))

    def _ask(self, names: Sequence[str], requests: Callable[[str, bool], Message]) -> Answers:
        newcomers = [name for name in names if name not in self.roster.ready and self.requester.fleet.is_online(name)]
        unready = self.prepare(newcomers) if newcomers else {}
        answers = self.requester.ask([name for name in names if name in self.roster.ready], requests)
        answers.missing |= {name: unready.get(name, AWAY) for name in names if name not in self.roster.ready}
        return answers

    def carry(self, download: Tensors, phase: Phase) -> list[Reply]:
        exchange, drawn = len(self._exchanges), self.partition.audience(phase.task, phase.round, phase.audience)
        audience = [self.names[client] for client in drawn if self._may_hold(self.names[client], phase.task)]
        groups = by_group(download)
        digests = {group: digest(tensors) for group, tensors in groups.items() if group}

        def request(name: str, has_groups: bool) -> Message:
            has = self._delivered.get(name, {}) if has_groups else {}
            lacking = [tensors for group, tensors in groups.items() if not group or has.get(group) != digests[group]]
            last_used = self._last_used(self.names.index(name))
            header = messages.Train(terms=self._terms(name), exchange=exchange, last_used=last_used, groups=digests)
            return Message(header, {key: tensor for tensors in lacking for key, tensor in tensors.items()})

        answers, replies = self._ask(audience, request), []
        for name, answer in sorted(answers.given.items()):
            self._delivered.setdefault(name, {}).update(digests)
            upload = answer.header
            if isinstance(upload, messages.Upload) and upload.bytes_down <= byte_count(download):
                message = detached_on_device(answer.tensors, self.server.compute.device)
                client = self.names.index(name)
                replies.append(Reply(client, message, upload.bytes_down, upload.losses, upload.trained_values))
            elif not isinstance(upload, messages.Nothing):
                answers.missing[name] = MALFORMED
        faulty = self.server.faults(replies, phase)
        skipped = answers.missing | {self.names[client]: fault for client, fault in faulty.items()}
        self._name_skipped(skipped, audience, f"task {phase.task.index}, round {phase.round + 1}")
        self.roster.skipped_exchanges[exchange] = skipped
        self.roster.save(self.run_dir)
        return [reply for reply in replies if reply.client not in faulty]

    def _may_hold(self, name: str, task: Task) -> bool:
        ready = self.roster.ready.get(name)
        return ready is None or ready.train_images is None or any(ready.train_images[task.classes])

    def _last_used(self, client: int) -> int | None:
        return max(
            (index for index, exchange in enumerate(self._exchanges) if client in exchange.clients), default=None
        )

    def _name_skipped(self, skipped: dict[str, str], asked: Sequence[str], step: str) -> None:
        for name, reason in sorted(skipped.items()):
            say(f"Skipped site {name} in {step}: {reason}.")
        others = [name for name in self.names if name not in asked and self.requester.fleet.is_online(name)]
        if skipped and len(skipped) == len(asked) and not others:
            raise _nobody_answered(step)

    def holdings(self, task: Task) -> Holdings:
        own = {index: exchange for index, exchange in enumerate(self._exchanges) if exchange.task == task.index}
        used = {client for exchange in own.values() for client in exchange.clients}
        skipped = {name for index in own for name in self.roster.skipped_exchanges.get(index, {})}
        holdings = {}
        for client in self.partition.task_holdings(task):
            ready = self.roster.ready.get(self.names[client])
            if ready is None or (self.names[client] in skipped and client not in used):
                continue
            labels = range(task.start, task.stop)
            if ready.train_images is None:  # under privacy the counts stay at the site, which may hold any class
                holdings[client] = dict.fromkeys(labels, 0)
            elif held := {label: ready.train_images[label] for label in labels if ready.train_images[label]}:
                holdings[client] = held
        return holdings

    def test(self, state: Tensors, task: Task, never_held: Sequence[int]) -> Session:
        with self.server.step("release", task.index):  # the rest may give one site's images away to the others
            state = self.server.steps.for_release(state)
        ready = self.roster.ready
        testers = [name for name in self.names if name not in ready or any(ready[name].test_images[: task.stop])]

        def request(name: str, _: bool) -> Message:
            return Message(messages.Score(terms=self._terms(name), task=task.index, never_held=list(never_held)), state)

        answers, sessions = self._ask(testers, request), {}
        for name, answer in answers.given.items():
            if isinstance(answer.header, messages.Scored) and self._fits(answer.header.session, name, task):
                sessions[name] = answer.header.session
            elif any(ready[name].test_images[: task.stop]):
                answers.missing[name] = MALFORMED
        self._name_skipped(answers.missing, testers, f"the test of task {task.index}")
        if not sessions:
            raise _nobody_answered(f"the test of task {task.index}")
        session = added(sessions, self.names, self.shape.tasks[0].stop)
        untested = [label for label, images in enumerate(session.total) if not images]
        for label in untested:  # a session must cover every class, and leaving one out would flatter the model
            session.total[label] = max(1, sum(site.test_images[label] for site in ready.values()))
        self.roster.skipped_tests[task.index] = answers.missing
        self.roster.untested[task.index] = [self.shape.class_names[label] for label in untested]
        self.roster.save(self.run_dir)
        return session

    def _fits(self, session: Session, name: str, task: Task) -> bool:
        protocols = PROTOCOLS if self.evaluation.released else (STRICT, TASK_GIVEN)
        images, scores = sum(session.total), [*session.protocols.values(), *session.by_batch_size.values()]
        confused = sum(count for _, _, count in session.breakdown.confusions) if session.breakdown else 0
        return (
            session.total == self.roster.ready[name].test_images[: task.stop]
            and tuple(session.protocols) == protocols
            and set(session.by_batch_size) <= set(self.evaluation.curve_batch_sizes)
            and all((score.routed or 0) <= images and 0 <= (score.novel_loss or 0) <= 2 * LOSS_CAP for score in scores)
            and (session.breakdown is not None) == (task == self.shape.tasks[-1])
            and confused <= images
        )


def _nobody_answered(step: str) -> RunFailed:
    return RunFailed(
        f"No site gave a usable answer in {step}. Look at the sites' own messages, or raise --deadline, and repeat the "
        "command to go on from there."
    )
