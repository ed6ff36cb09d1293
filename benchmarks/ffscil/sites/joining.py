"""A site's process: it joins the server, answers it until the run ends, and joins again whenever it is cut off."""

import ssl
import time
import traceback
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import ec

from ffscil.errors import RunFailed, UserError
from ffscil.io.console import say
from ffscil.sites.address import Address
from ffscil.sites.flower.node import Connection, Delivery, PlaceTaken, Unreachable, Withdrawn, connected
from ffscil.sites.member import Member
from ffscil.sites.messages import Declined, Finish, Malformed, Parcel, TooLarge
from ffscil.sites.refusals import Refusal

SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 1.0  # seconds between looks at the server; they grow while it has nothing to say
MOST_SECONDS_FOR_PLACE = 15.0  # well past the time after which the server gives up a silent process


@dataclass(frozen=True)
class Line:
    """How a site reaches its server."""

    address: Address
    key: ec.EllipticCurvePrivateKey
    tls: ssl.SSLContext | None
    most_bytes: int


def take_part(member: Member, line: Line) -> None:
    """Until the run is finished or, if the member stays, for ever."""
    last_cause, taken_since = "", None
    while True:
        try:
            with connected(line.address, line.key, line.tls, line.most_bytes) as connection:
                say(f"Site {member.name} has joined the server at {line.address}.")
                last_cause, taken_since = "", None
                _answer_until_finished(member, connection)
                say("The run is finished.")
                while member.stays:
                    _answer_until_finished(member, connection)
                    say("The run is finished.")
                return
        except Unreachable as error:
            taken_since = (taken_since or time.monotonic()) if isinstance(error, PlaceTaken) else None
            if taken_since and time.monotonic() - taken_since > MOST_SECONDS_FOR_PLACE:
                raise UserError(
                    f"Another process is connected to {line.address} as site {member.name}. Stop it, or give this "
                    "site a name and key of its own."
                ) from error
            if str(error) != last_cause:
                last_cause = str(error)
                say(f"Waiting for the server at {line.address} ({last_cause}).")
            time.sleep(LONGEST_PAUSE)


def _answer_until_finished(member: Member, connection: Connection) -> None:
    idle_since = time.monotonic()
    while True:
        delivery = connection.next_request()
        if delivery is None:
            time.sleep(min(LONGEST_PAUSE, max(SHORTEST_PAUSE, (time.monotonic() - idle_since) / 4)))
            continue
        try:
            if _handle(member, connection, delivery):
                return
        except Withdrawn:
            say("The server went on without this site's answer. Its own messages say why.")
        idle_since = time.monotonic()


def _handle(member: Member, connection: Connection, delivery: Delivery) -> bool:
    """Whether the request ends the run."""
    try:
        request = connection.open(delivery)
        answer = _answer_or_failure(member, request)
        if isinstance(request.header, Finish):
            _try_to_answer(connection, delivery, answer)
            return True
        connection.answer(delivery, answer)
    except Refusal as refusal:
        _try_to_answer(connection, delivery, Parcel(Declined(reason=refusal.reason)))
        raise
    except TooLarge:
        say("Skipped a request or an upload that is over this site's --max-message.")
        connection.answer(delivery, Parcel(Declined(reason="size")))
    except Malformed as error:
        say(f"Skipped a request of the server: {error}.")
        connection.answer(delivery, Parcel(Declined(reason="request")))
    return False


def _answer_or_failure(member: Member, request: Parcel) -> Parcel:
    """A step that fails costs the site this exchange, and it stays for the next."""
    try:
        return member.answer(request)
    except (Refusal, Malformed):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, RunFailed | UserError | OSError) else traceback.format_exc()
        say(f"This site's step failed, so the server goes on without it: {cause}")
        return Parcel(Declined(reason="failed"))


def _try_to_answer(connection: Connection, delivery: Delivery, parcel: Parcel) -> None:
    """For a site's last word, which must not keep it from ending."""
    try:
        connection.answer(delivery, parcel)
    except Exception as error:
        say(f"The server did not get this site's last answer ({type(error).__name__}).")
