"""The server asks several sites at once, and waits for them until a deadline."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ffscil.errors import UserError
from ffscil.io.console import say, some_of
from ffscil.sites.flower.fleet import Fleet
from ffscil.sites.messages import REASONS, Declined, Malformed, Parcel, SendAll, TooLarge

PAUSE_SECONDS = 0.02
NOTICE_SECONDS = 30.0
AWAY = "it is not connected"

# From a site's name, and whether it can be taken to have its earlier downloads.
Requests = Callable[[str, bool], Parcel]


@dataclass
class Answers:
    given: dict[str, Parcel] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # with the reason


@dataclass
class Asker:
    fleet: Fleet
    deadline: float  # seconds, for each request
    given_up: set[str] = field(default_factory=set)  # they missed an answer, so they are waited for only if connected

    def ask(self, names: Sequence[str], requests: Requests, patient: bool = False) -> Answers:
        """A site that comes back in time is asked again. If `patient`, so is one that declined and came back."""
        answers, began = Answers(), time.monotonic()
        waiting: dict[str, int | None] = dict.fromkeys(names)  # with the site's process that was asked, by its join
        notice_at = began + NOTICE_SECONDS
        while waiting and time.monotonic() < began + self.deadline:
            for name in list(waiting):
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
                left = began + self.deadline - time.monotonic()
                say(f"Waiting for {some_of(list(waiting))}, for {left:.0f} more seconds at most.")
                notice_at += notice_at - began
            time.sleep(PAUSE_SECONDS)
        for name in waiting:
            late = f"it missed the deadline of {self.deadline:g} seconds" if self.fleet.is_online(name) else AWAY
            answers.missing.setdefault(name, late)
        for name in names:
            self.fleet.withdraw(name)
        self.given_up = (self.given_up - set(answers.given)) | set(answers.missing)
        return answers

    def _look(self, name: str, waiting: dict[str, int | None], requests: Requests) -> Parcel | None:
        """The site's answer, if it is there. It sends the request first, where that is still to do."""
        answer = self.fleet.answer(name)
        if answer is None:
            if not self.fleet.is_online(name):
                if name in self.given_up:
                    raise Malformed(AWAY)
            elif waiting[name] != (join := self.fleet.joins(name)) and self._send(name, requests(name, True)):
                waiting[name] = join
        elif isinstance(answer.header, SendAll):
            self._send(name, requests(name, False))
        elif isinstance(answer.header, Declined):
            raise Malformed(REASONS.get(answer.header.reason, "it declined"))
        else:
            return answer
        return None

    def _send(self, name: str, parcel: Parcel) -> bool:
        try:
            return self.fleet.send(name, parcel)
        except TooLarge as error:
            raise UserError(
                "This run's downloads are larger than --max-message. Raise it on the server and the sites, and repeat "
                "the command."
            ) from error
