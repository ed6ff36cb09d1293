"""The server's process: from the sites' introductions to the usual record. It never has an image."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ffscil.addons.chain import add_ons_for
from ffscil.backbones.loading import hash_on_any_processor
from ffscil.errors import RunFailed, UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.rounds import run_rounds
from ffscil.io.console import say, some_of
from ffscil.io.files import hash_json, require_writable, write_atomic
from ffscil.io.locks import file_lock
from ffscil.method import Method
from ffscil.plan import RunPlan
from ffscil.protocol.history import History
from ffscil.protocol.metrics import STRICT
from ffscil.protocol.partition import Partition
from ffscil.protocol.site_data import is_private, loader, require_images, without_images
from ffscil.protocol.sizes import chosen_split_remark
from ffscil.registry import showing_plugin_errors
from ffscil.runs.runner import Run, prepare
from ffscil.sites import messages
from ffscil.sites.flower.fleet import Fleet
from ffscil.sites.messages import Message
from ffscil.sites.policy import plan_for_sites
from ffscil.sites.roster import Roster, stored_roster
from ffscil.sites.screening import MALFORMED, ScreeningServer
from ffscil.sites.transport import RemoteSites, Requester
from ffscil.tasks import Task

SERVING_DIR = ".serving"  # for each unfinished run, the name of its directory
FAREWELL_SECONDS = 20.0


@dataclass
class ConsoleProgress:
    history: History
    last_step: str = ""

    def describe(self, step: str) -> None:
        if step != self.last_step:  # a round may have several exchanges
            say(step.capitalize())
        self.last_step = step

    def tested(self, task: Task) -> None:
        say(f"Task {task.index}: {self.history.metrics_at(task.index, STRICT)['accuracy']:.2f}% right")


class SiteServer:
    def __init__(
        self, plan: RunPlan, results: Path, fleet: Fleet, deadline: float, classes: Sequence[str] = ()
    ) -> None:
        """It checks all that can be checked before a site has joined. Without `classes`, the sites name them."""
        require_writable(results, "--results")
        self.plan, self.fleet, self.classes = plan, fleet, list(classes)
        self.requester, self.told = Requester(fleet, deadline), plan_for_sites(plan)
        blank = without_images(fleet.names, ["a", "b"], plan.settings.data), ""
        self.blank_run = prepare(plan, None, results, {(plan.dataset, plan.settings.data): blank})
        self.pointer = results / SERVING_DIR / hash_json([self.told.model_dump(), fleet.names, self.classes])

    def serve(self) -> Path:
        """The directory of the finished run."""
        with file_lock(self.pointer.with_suffix(".lock"), _refuse_second_server), showing_plugin_errors():
            roster = self._unfinished() or self._introduced()
            run = self._run_of(roster)
            if run.is_finished():
                say(f"{self.plan.method.name}: already finished with these sites, images and settings")
            else:
                self._train(run, stored_roster(run.directory) or roster)
            self.pointer.unlink(missing_ok=True)
        replace(self.requester, deadline=FAREWELL_SECONDS).ask(self.fleet.names, lambda *_: Message(messages.Finish()))
        return run.directory

    def _unfinished(self) -> Roster | None:
        """A run's directory is named after the sites' data, and a site may be away when the server resumes."""
        if not self.pointer.exists():
            return None
        return stored_roster(self.blank_run.results / self.pointer.read_text(errors="replace"))

    def _introduced(self) -> Roster:
        names = self.fleet.names
        say(f"Waiting up to {self.requester.deadline:g} seconds for these sites: {some_of(names)}.")
        answers = self.requester.ask(names, lambda *_: Message(messages.Introduce(plan=self.told)), patient=True)
        present = {}
        for name, answer in sorted(answers.given.items()):
            if isinstance(answer.header, messages.Introduction):
                present[name] = answer.header
            else:
                answers.missing[name] = MALFORMED
        self._go_on_without(answers.missing, len(present))
        classes = self.classes or loader().ordered_classes(name for site in present.values() for name in site.classes)
        run = secrets.token_hex(16)
        # Under privacy the sites send no fingerprint, and no two runs are alike anyway.
        contents = run if is_private(self.plan.settings) else {name: site.fingerprint for name, site in present.items()}
        return Roster(run=run, classes=classes, fingerprint=hash_json(["real sites", names, classes, contents]))

    def _go_on_without(self, missing: dict[str, str], present: int) -> None:
        for name, reason in sorted(missing.items()):
            say(f"Site {name} is not ready: {reason}. It may join later.")
        if not present:
            raise RunFailed(
                f"No site was ready within {self.requester.deadline:g} seconds. Start `ffscil site` on each, look at its "
                "messages, and repeat this command."
            )

    def _run_of(self, roster: Roster) -> Run:
        dataset = without_images(self.fleet.names, roster.classes, self.plan.settings.data)
        return replace(self.blank_run, dataset=dataset, fingerprint=roster.fingerprint)

    def _train(self, run: Run, roster: Roster) -> None:
        for remark in chosen_split_remark(run.dataset, self.plan.settings.split):
            say(remark)
        method, partition = run.assemble()
        sites = self._sites(run, roster, method, partition)
        server, checkpoint = sites.server, sites.server.checkpoint
        if checkpoint.exists:
            checkpoint.verify()
            say(f"Resuming {run.directory}. Delete that folder to start afresh.")
        else:
            self._prepare(sites)
        write_atomic(self.pointer, run.directory.name)
        for _ in run_rounds(server, method, sites, ConsoleProgress(checkpoint.manifest.history)):
            pass
        holdings = [sites.holdings(task) for task in method.shape.tasks]
        notes = [*server.add_ons.notes(is_real=True), *roster.notes()]
        run.write_record(method, partition, checkpoint, holdings, notes)

    def _sites(self, run: Run, roster: Roster, method: Method, partition: Partition) -> RemoteSites:
        settings = self.plan.settings
        add_ons = add_ons_for(method, settings, name=self.plan.method.name)
        require_writable(run.directory, "--results")
        checkpoint = Checkpoint(run.checkpoint_dir, run.compute.device)
        server = ScreeningServer(method, checkpoint, run.compute, settings.seed, add_ons=add_ons)

        def terms(client: int) -> messages.Terms:
            return messages.Terms(
                plan=self.told,
                run=roster.run,
                classes=roster.classes,
                sites=len(self.fleet.names),
                client=client,
                weights_hash=hash_on_any_processor(method.backbone),
            )

        return RemoteSites(server, self.requester, roster, run.directory, terms, partition, settings.evaluation)

    def _prepare(self, sites: RemoteSites) -> None:
        missing = sites.prepare(
            [name for name in self.fleet.names if name not in self.requester.given_up], patient=True
        )
        ready = list(sites.roster.ready.values())
        self._go_on_without(missing, len(ready))
        if len(ready) == len(self.fleet.names):  # otherwise a late site may still bring the images
            test = [sum(counts) for counts in zip(*(site.test_images for site in ready), strict=True)]
            train = [site.train_images for site in ready if site.train_images is not None]
            # Under privacy no site says what it trains on, so only the test images can be checked.
            trained = [sum(counts) for counts in zip(*train, strict=True)] if train else test
            require_images(sites.shape.class_names, trained, test)


def _refuse_second_server() -> None:
    raise UserError("Another `ffscil serve` is making this run in the same --results folder. Stop it, or wait for it.")
