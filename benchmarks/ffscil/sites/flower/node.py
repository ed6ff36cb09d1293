"""A site's end: Flower's Fleet client. It opens no port, and never asks for the server's code."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message as FlowerMessage

from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.sites.flower import internals
from ffscil.sites.flower.contents import MOST_HTTP_BYTES, as_content, as_message, too_large
from ffscil.sites.flower.internals import HEARTBEAT_DEFAULT_INTERVAL, FleetClient, Node, ObjectTree
from ffscil.sites.keys import CERTIFICATE, is_another_users, public_bytes
from ffscil.sites.messages import Message
from ffscil.sites.names import Address

HEARTBEAT_SECONDS = 1.0
TIMEOUT_SECONDS = 60.0  # for sending one piece, and of silence while receiving one
RETRY_PAUSE_SECONDS = 1.0
MOST_RETRY_SECONDS = 600.0  # for one piece; after that the site joins anew
T = TypeVar("T")


class Unreachable(Exception):
    """The server is not there, or has started afresh. Joining again may help."""


class PlaceTaken(Unreachable):
    """The server has just heard from another process with this site's key."""


class Withdrawn(Exception):
    """The server no longer waits for this answer."""


@dataclass(frozen=True)
class Delivery:
    """A request whose contents are still on the server."""

    message: FlowerMessage
    tree: ObjectTree


def _http_client(address: Address, tls: ssl.SSLContext | None) -> httpx.Client:
    hooks = {"response": [_refuse_large_response]}
    try:
        return httpx.Client(
            verify=tls or True, timeout=TIMEOUT_SECONDS, trust_env=not address.is_loopback, event_hooks=hooks
        )
    except ImportError as error:
        raise UserError(
            "ALL_PROXY or HTTPS_PROXY names a SOCKS proxy, which needs another package. Run: pip install "
            "'httpx[socks]', or unset the variable."
        ) from error
    except (ValueError, httpx.InvalidURL) as error:  # its text might show the proxy's password
        raise UserError(
            "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY is no proxy's address. Write http://HOST:PORT or socks5://HOST:PORT, "
            "or unset the variable."
        ) from error


def _refuse_large_response(response: httpx.Response) -> None:
    headers = response.headers
    is_plain = "content-length" in headers and not {"content-encoding", "transfer-encoding"} & set(headers)
    if not is_plain or int(headers["content-length"]) > MOST_HTTP_BYTES:
        raise httpx.ReadError("the response is of no size that an ffscil server sends")


def _retried(attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Repeat an attempt whose connection broke, until too long has passed without `progress`."""
    reached, failing_since = -1, 0.0
    while True:
        try:
            return attempt()
        except httpx.TransportError as error:
            if progress() > reached:
                reached, failing_since = progress(), time.monotonic()
                say(f"The connection to the server broke ({type(error).__name__}). Going on from the same piece.")
            if time.monotonic() - failing_since > MOST_RETRY_SECONDS:
                raise
            time.sleep(RETRY_PAUSE_SECONDS)


class Connection:
    """A site's place at the server, from joining to leaving. It outlasts broken TCP connections."""

    def __init__(self, client: FleetClient, node: Node, most_bytes: int) -> None:
        self._client, self._node, self._most_bytes = client, node, most_bytes

    def next_request(self) -> Delivery | None:
        # This is not retried. Flower hands a request out once, so a site that may have lost one must join again.
        try:
            response = self._client.PullMessages(internals.PullMessagesRequest(node=self._node))
            if not response.messages_list:
                return None
            return Delivery(internals.message_from_proto(response.messages_list[0]), response.message_object_trees[0])
        except (ValueError, LookupError) as error:
            raise Unreachable("its response is malformed") from error

    def open(self, delivery: Delivery) -> Message:
        """Download a request, piece by piece."""
        pieces, size, run_id = {}, 0, delivery.message.metadata.run_id
        for piece_id in internals.piece_ids(delivery.tree):
            request = internals.PullObjectRequest(node=self._node, run_id=run_id, object_id=piece_id)
            response = _retried(partial(self._client.PullObject, request))
            if not response.object_available:
                raise Withdrawn
            pieces[piece_id] = response.object_content
            size += len(pieces[piece_id])
            if size > self._most_bytes:
                raise too_large(self._most_bytes)
        return as_message(delivery.tree.object_id, pieces, self._most_bytes)

    def answer(self, delivery: Delivery, message: Message, retries: bool = True) -> None:
        """Upload an answer, piece by piece. After a broken connection, only the pieces that the server lacks follow."""
        answer = FlowerMessage(as_content(message, self._most_bytes), reply_to=delivery.message)
        tree, pieces = internals.cut_into_pieces(answer)
        outline = internals.message_to_proto(internals.remove_content_from_message(answer))
        offer = internals.PushMessagesRequest(node=self._node, messages_list=[outline], message_object_trees=[tree])
        sent: set[str] = set()

        def push_what_is_lacking() -> None:
            response = self._client.PushMessages(offer)
            lacking = set(response.objects_to_push)
            if not lacking and tree.object_id not in sent:
                raise Withdrawn
            # The message itself goes last. Another site may supply equal pieces, and must not complete it early.
            for piece_id in (piece_id for piece_id in internals.piece_ids(tree) if piece_id in lacking):
                sent.add(piece_id)
                self._push(answer.metadata.run_id, response.session_id, piece_id, pieces[piece_id])

        if retries:
            _retried(push_what_is_lacking, lambda: len(sent))
        else:
            push_what_is_lacking()

    def _push(self, run_id: int, session_id: str, piece_id: str, content: bytes) -> None:
        request = internals.PushObjectRequest(
            node=self._node, run_id=run_id, session_id=session_id, object_id=piece_id, object_content=content
        )
        try:
            is_stored = self._client.PushObject(request).stored
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.REQUEST_ENTITY_TOO_LARGE:
                raise
            is_stored = False
        if not is_stored:
            raise Withdrawn

    def beat_until(self, stop: threading.Event) -> None:
        """Send heartbeats, so that the server knows the site to be alive while it trains."""
        beat = internals.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        while not stop.wait(HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, ValueError):
                self._client.SendNodeHeartbeat(beat)


@contextmanager
def connected(
    address: Address, key: ec.EllipticCurvePrivateKey, tls: ssl.SSLContext | None, most_bytes: int
) -> Iterator[Connection]:
    """Join the server, and leave it afterwards. Raise Unreachable if the site must join again."""
    if tls is None and is_another_users(address.port):
        raise UserError(f"Another user of this machine listens on {address}. If that is your server, give both --keys.")
    with FleetClient(f"{'https' if tls else 'http'}://{address}", key, _http_client(address, tls)) as client:
        node = _join(client, address, key)
        connection, stop = Connection(client, node, most_bytes), threading.Event()
        heart = threading.Thread(target=connection.beat_until, args=(stop,), daemon=True)
        heart.start()
        try:
            yield connection
        except httpx.HTTPError as error:
            raise Unreachable(_cause(error)) from error
        finally:
            stop.set()
            heart.join()
            with suppress(httpx.HTTPError, ValueError):
                client.DeactivateNode(internals.DeactivateNodeRequest(node_id=node.node_id))


def _join(client: FleetClient, address: Address, key: ec.EllipticCurvePrivateKey) -> Node:
    request = internals.ActivateNodeRequest(
        public_key=public_bytes(key.public_key()), heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
    )
    try:
        return Node(node_id=client.ActivateNode(request).node_id)
    except httpx.HTTPStatusError as error:
        code = error.response.status_code
        if code == httpx.codes.CONFLICT:
            raise PlaceTaken("another process of this site was there a moment ago") from error
        if code == httpx.codes.FORBIDDEN:
            raise UserError(
                f"The server at {address} does not know this site. Its operator must put this site's .pub file among "
                "its keys or, in a trial without keys, this site's --name in --sites, and start it again."
            ) from error
        if code == httpx.codes.UNAUTHORIZED:
            raise UserError(
                f"The server at {address} refuses this site's signed time. Set both machines' clocks: this one may be "
                "at most 5 seconds ahead and 5 minutes behind."
            ) from error
        if error.response.is_server_error:
            raise Unreachable(_cause(error)) from error
        raise UserError(f"{address} is no ffscil server ({_cause(error)}). Check --server.") from error
    except ValueError as error:
        raise UserError(f"{address} is no ffscil server ({error}). Check --server.") from error
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UserError(
                f"The server at {address} is not the one in this site's {CERTIFICATE} ({error}). Copy the server's "
                "present certificate, and give --server one of the names that it was made for."
            ) from error
        if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
            raise UserError(f"The server at {address} does not use TLS. Give --keys to both, or to neither.") from error
        raise Unreachable(_cause(error)) from error


def _cause(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"it answers with the HTTP status {error.response.status_code}"
    if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
        return "it broke off, as it also does if it has --keys and this site has none"
    return str(error) or type(error).__name__
