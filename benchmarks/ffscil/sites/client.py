"""A site's process: it joins the server and answers its requests. Whatever leaves a site is returned from here."""

import shutil
import ssl
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric import ec

from ffscil.addons.chain import add_ons_for
from ffscil.addons.hooks import AddOns
from ffscil.backbones.loading import hash_on_any_processor, load_backbone
from ffscil.deploy.calibration import is_private
from ffscil.devices import Compute, choose_compute
from ffscil.errors import RunFailed, UserError, listing
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.site import Site
from ffscil.images.dataset import UNUSED, Dataset
from ffscil.io.console import say, some_of
from ffscil.io.files import hash_file
from ffscil.method import LocalData, Method, Phase
from ffscil.plan import RunPlan
from ffscil.protocol.evaluation import Evaluator
from ffscil.protocol.history import Breakdown
from ffscil.protocol.partition import Holding, Partition
from ffscil.protocol.scenario import Scenario
from ffscil.protocol.site_counts import has_test_images
from ffscil.protocol.site_data import (
    counts_of,
    joined,
    loader,
    require_separate_test_images,
    scenario_of_sites,
)
from ffscil.protocol.spot_check import Prober, spot_check
from ffscil.randomness import derive_seed
from ffscil.registry import find_method, showing_plugin_errors
from ffscil.settings import PrivacySettings, validated
from ffscil.sites import messages
from ffscil.sites.flower.node import Connection, Delivery, PlaceTaken, Unreachable, Withdrawn, connected
from ffscil.sites.journal import LEDGER_DIR, Journal, Ledger, restrict_to_owner
from ffscil.sites.messages import Declined, Finish, Malformed, Message, Plan, Terms, TooLarge
from ffscil.sites.names import Address
from ffscil.sites.policy import Refusal, Spending, agreed_plan, demanded_privacy, refusing, require_within_budget
from ffscil.tensors import Tensors, by_group, detached_on_device, digest

SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 1.0  # seconds between looks at the server; they grow while it has nothing to say
MOST_SECONDS_FOR_PLACE = 15.0  # well past the time after which the server gives up a silent process


@dataclass
class SiteClient:
    """A site that answers the server's requests, within what its operator allows."""

    name: str
    data: Path
    state: Path  # the folder of its journals and its ledger
    own_settings: Mapping[str, Any] = field(default_factory=dict)
    allowed_methods: Sequence[str] = ()
    stays: bool = False  # for further runs
    ledger_copy: Path | None = None
    _run: "SiteRun | None" = None
    _remarks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        demanded_privacy(self.own_settings)  # a slip is named now, and not when the server first calls
        restrict_to_owner(self.state)

    def answer(self, message: Message) -> Message:
        request = message.header
        with showing_plugin_errors():
            match request:
                case messages.Introduce():
                    return Message(_introduction(*self._read(request.plan)))
                case messages.Prepare():
                    return Message(self._run_under(request.terms).ready)
                case messages.Train():
                    return self._run_under(request.terms).train(request, message.tensors)
                case messages.Score():
                    return Message(self._run_under(request.terms).score(request, message.tensors))
                case messages.Finish():
                    if request.run:
                        shutil.rmtree(self.state / request.run, ignore_errors=True)
                    self._run = None
                    return Message(messages.Nothing())
        raise Malformed("its message is no request")

    def _read(self, asked: Plan) -> tuple[RunPlan, Dataset]:
        with refusing("settings"):
            plan = agreed_plan(asked, self.own_settings, self.allowed_methods)
        with refusing("data"):
            dataset = loader().read_site(self.data, self.name, plan.settings.data, is_private(plan.flat))
            if is_private(plan.flat):
                require_separate_test_images(dataset)
                _require_one_file_for_each_image(dataset)
        for remark in dataset.remarks if dataset.remarks != self._remarks else ():
            say(remark)
        self._remarks = dataset.remarks
        return plan, dataset

    def _run_under(self, terms: Terms) -> "SiteRun":
        if self._run is None or self._run.terms != terms:
            self._run = self._new_run(terms)
        return self._run

    def _new_run(self, terms: Terms) -> "SiteRun":
        if terms.client >= terms.sites:
            raise Malformed("its terms give this site no place")
        plan, dataset = self._read(terms.plan)
        settings, sites = plan.settings, [self.name if client == terms.client else "" for client in range(terms.sites)]
        if unused := [name for name in dataset.class_names if name and name not in terms.classes]:
            say(f"Note: the run does not have these classes, so their images are not used: {some_of(unused)}.")
        with refusing("data"):
            own = joined({self.name: dataset}, sites, terms.classes, settings.data)
            scenario = scenario_of_sites(own, settings)
            scenario.check_images()
        with refusing("settings"):
            precision = plan.method.precision(settings.precision)
            compute = choose_compute(settings.device, precision, settings.tf32, settings.compile)
        with refusing("weights"):
            backbone = load_backbone(plan.method.backbone, settings.backbone, own.image_side, compute)
            if hash_on_any_processor(backbone) != terms.weights_hash:
                raise UserError(f"This site's weights of {backbone.description} differ from the server's. Copy those.")
        with refusing("settings"), compute.step(0):
            method_class = find_method(plan.method.name).load()
            method_settings = validated(method_class.Settings, plan.method_settings, "method.")
            method = method_class(method_settings, scenario.shape, backbone)
            method.check()
            partition = Partition(scenario, settings.federation, settings.seed)
            add_ons = add_ons_for(method, settings, partition, plan.method.name)
        journal = Journal(self.state / terms.run, compute.device, is_private(plan.flat))
        charge = self._charge_for(settings.privacy, dataset, journal.open(terms, dataset.fingerprint()))
        say(
            f"Taking part in {plan.title}, with {sum(counts_of(scenario.train_rows))} training and "
            f"{sum(counts_of(scenario.test_rows))} test images. The method sends: {plan.method.sends}."
        )
        for note in add_ons.notes(is_real=True):
            say(f"{note}.")
        ready = _ready(plan, dataset, scenario)
        return SiteRun(terms, plan, ready, method, add_ons, partition, compute, journal, charge)

    def _charge_for(self, privacy: PrivacySettings, dataset: Dataset, receipt: str) -> Callable[[], None]:
        """Check that the site can afford the run, and return the function that enters it in the ledger."""
        ledger = Ledger(self.state / LEDGER_DIR, self.ledger_copy)
        files = cache(lambda: {_file_hash(dataset, row) for row in _training_rows(dataset)})
        with refusing("budget"):
            require_within_budget(privacy, ledger.spent(receipt, files), self.own_settings)
        if not privacy.epsilon:
            return lambda: None
        spending = Spending(epsilon=privacy.epsilon, delta=privacy.delta, files=sorted(files()))
        return partial(ledger.charge, receipt, spending)


def _training_rows(dataset: Dataset) -> list[int]:
    return np.flatnonzero(dataset.train.labels != UNUSED).tolist()


def _file_hash(dataset: Dataset, row: int) -> str:
    return hash_file(Path(dataset.train.images.name(row)))[:16]


def _require_one_file_for_each_image(dataset: Dataset) -> None:
    """Refuse copies that the noise would not cover together. Identical files of one class are used only once."""
    if dataset.originals is None:
        return
    firsts: dict[int, int] = {}
    labels, name, copies = dataset.train.labels, dataset.train.images.name, []
    for row in _training_rows(dataset):
        first = firsts.setdefault(int(dataset.originals[row]), row)
        if first != row and (labels[first] != labels[row] or _file_hash(dataset, first) != _file_hash(dataset, row)):
            copies.append(f"{name(row)} and {name(first)}")
    if copies:
        raise UserError(
            f"These training files show the same picture:{listing(copies, 5)}\nThe noise covers one file, so such a "
            "picture would be protected less than privacy.epsilon says. Keep one file of each. `ffscil data check` "
            "lists them all."
        )


def _introduction(plan: RunPlan, dataset: Dataset) -> messages.Introduction:
    """Name the site's classes and fingerprint its images. Under privacy nothing may depend on a training image."""
    labels, fingerprint = dataset.test.labels, ""
    if not is_private(plan.flat):
        labels, fingerprint = np.concatenate([labels, dataset.train.labels]), dataset.fingerprint()
    classes = [dataset.class_names[label] for label in np.unique(labels[labels != UNUSED])]
    return messages.Introduction(classes=classes, fingerprint=fingerprint)


def _ready(plan: RunPlan, dataset: Dataset, scenario: Scenario) -> messages.Ready:
    introduction = _introduction(plan, dataset)
    return messages.Ready(
        train_images=None if is_private(plan.flat) else counts_of(scenario.train_rows),
        test_images=counts_of(scenario.test_rows),
        copied_test_images=len(dataset.copied_tests),
        classes=introduction.classes,
        fingerprint=introduction.fingerprint,
    )


@dataclass
class SiteRun:
    """A site's part in one run."""

    terms: Terms
    plan: RunPlan
    ready: messages.Ready
    method: Method
    add_ons: AddOns
    partition: Partition
    compute: Compute
    journal: Journal
    charge_privacy: Callable[[], None]
    groups: dict[str, Tensors] = field(default_factory=dict)  # the downloaded ones, which the server does not repeat

    def train(self, request: messages.Train, tensors: Tensors) -> Message:
        phases = [phase for task in self.method.shape.tasks for phase in self.method.phases(task)]
        if request.exchange >= len(phases):
            raise Malformed("it asks for an exchange that the run does not have")
        phase, download = phases[request.exchange], self._whole_download(request, tensors)
        if download is None:
            return Message(messages.SendAll())
        data = self._local_data(phase)
        if data is None:
            return Message(messages.Nothing())

        def reply(checkpoint: Checkpoint) -> Message:
            say(f"Task {phase.task.index}, round {phase.round + 1}/{phase.task.rounds}: {phase.name}")
            seed, client = self.plan.settings.seed, self.terms.client
            site = Site(self.method, checkpoint, self.compute, seed, client, is_real=True, add_ons=self.add_ons)
            given = site.reply(download, phase, data)
            header = messages.Upload(
                bytes_down=given.bytes_down, losses=given.losses, trained_values=given.trained_values
            )
            return Message(header, given.message)

        self.charge_privacy()  # before anything can leave
        return self.journal.answer(request.exchange, request.last_used, reply)

    def _whole_download(self, request: messages.Train, tensors: Tensors) -> Tensors | None:
        received = by_group(detached_on_device(tensors, self.compute.device))
        download = received.pop("", {})
        self.groups |= received
        for name, wanted in request.groups.items():
            if name not in self.groups or digest(self.groups[name]) != wanted:
                return None
            download |= self.groups[name]
        return dict(sorted(download.items()))

    def _local_data(self, phase: Phase) -> LocalData | None:
        """Return the site's images, or None if it has none of the task or is not drawn, which it works out itself."""
        client = self.terms.client
        classes = self.partition.audience(phase.task, phase.round, phase.audience).get(client)
        if classes:
            holding = self.partition.holding(phase.task, phase.round, client, classes)
        elif is_private(self.plan.flat):  # silence would give away that it has no image, so it sends pure noise
            holding = Holding(*(np.zeros(0, np.int64) for _ in fields(Holding)))
        else:
            return None
        labels = torch.from_numpy(holding.labels).to(self.compute.device, torch.int64)
        return LocalData.from_rows(client, labels, self.partition.scenario.train_images, holding.rows, holding.sample)

    def score(self, request: messages.Score, state: Tensors) -> messages.Scored | messages.Nothing:
        scenario, settings, device = self.partition.scenario, self.plan.settings, self.compute.device
        if request.task >= len(scenario.shape.tasks):
            raise Malformed("it asks for a task that the run does not have")
        task = scenario.shape.tasks[request.task]
        if not has_test_images(scenario.test_rows, task):
            return messages.Nothing()
        say(f"Task {task.index}: test")
        evaluator = Evaluator(self.method, scenario, settings.evaluation, settings.seed, device, request.never_held)
        state = detached_on_device(state, device)
        with self.compute.step(derive_seed(settings.seed, "test", task.index)):
            strict = evaluator.strict_answers(state, task)
            session = evaluator.session(state, task, strict, with_curve=True)
        if any(session.total[task.classes]):  # the check needs an image of the newest task
            prober = Prober(self.method, state, task, request.never_held, self.compute)
            spot_check(prober, strict, evaluator.strict_rows(task), scenario.test_images)
        if session.breakdown is not None:  # counts alone, and nothing about any one image
            session.breakdown = Breakdown(confusions=session.breakdown.confusions)
        return messages.Scored(session=session)


@dataclass(frozen=True)
class Link:
    """How a site reaches its server."""

    address: Address
    key: ec.EllipticCurvePrivateKey
    tls: ssl.SSLContext | None
    most_bytes: int


def take_part(site: SiteClient, link: Link) -> None:
    """Answer the server until the run is finished or, if the site stays, for ever. Join again when cut off."""
    last_cause, taken_since = "", None
    while True:
        try:
            with connected(link.address, link.key, link.tls, link.most_bytes) as connection:
                say(f"Site {site.name} has joined the server at {link.address}.")
                last_cause, taken_since = "", None
                _answer_until_finished(site, connection)
                say("The run is finished.")
                while site.stays:
                    _answer_until_finished(site, connection)
                    say("The run is finished.")
                return
        except Unreachable as error:
            taken_since = (taken_since or time.monotonic()) if isinstance(error, PlaceTaken) else None
            if taken_since and time.monotonic() - taken_since > MOST_SECONDS_FOR_PLACE:
                raise UserError(
                    f"Another process is connected to {link.address} as site {site.name}. Stop it, or give this "
                    "site a name and key of its own."
                ) from error
            if str(error) != last_cause:
                last_cause = str(error)
                say(f"Waiting for the server at {link.address} ({last_cause}).")
            time.sleep(LONGEST_PAUSE)


def _answer_until_finished(site: SiteClient, connection: Connection) -> None:
    idle_since = time.monotonic()
    while True:
        delivery = connection.next_request()
        if delivery is None:
            time.sleep(min(LONGEST_PAUSE, max(SHORTEST_PAUSE, (time.monotonic() - idle_since) / 4)))
            continue
        try:
            if _handle(site, connection, delivery):
                return
        except Withdrawn:
            say("The server went on without this site's answer. Its own messages say why.")
        idle_since = time.monotonic()


def _handle(site: SiteClient, connection: Connection, delivery: Delivery) -> bool:
    """Answer one request, and return whether it ends the run."""
    try:
        request = connection.open(delivery)
        answer = _answer_or_failure(site, request)
        if isinstance(request.header, Finish):
            _try_to_answer(connection, delivery, answer)
            return True
        connection.answer(delivery, answer)
    except Refusal as refusal:
        _try_to_answer(connection, delivery, Message(Declined(reason=refusal.reason)))
        raise
    except TooLarge:
        say("Skipped a request or an upload that is over this site's --max-message.")
        connection.answer(delivery, Message(Declined(reason="size")))
    except Malformed as error:
        say(f"Skipped a request of the server: {error}.")
        connection.answer(delivery, Message(Declined(reason="request")))
    return False


def _answer_or_failure(site: SiteClient, request: Message) -> Message:
    """Answer a request. A step that fails costs the site this exchange, and it stays for the next."""
    try:
        return site.answer(request)
    except (Refusal, Malformed):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, RunFailed | UserError | OSError) else traceback.format_exc()
        say(f"This site's step failed, so the server goes on without it: {cause}")
        return Message(Declined(reason="failed"))


def _try_to_answer(connection: Connection, delivery: Delivery, message: Message) -> None:
    """Send a site's last answer, once, since that must not keep the site from ending."""
    try:
        connection.answer(delivery, message, retries=False)
    except Exception as error:
        say(f"The server did not get this site's last answer ({type(error).__name__}).")
