"""A site's end: Flower's Fleet client. It opens no port, and never asks for the server's code."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message as FlowerMessage
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError, ObjectUnavailableError
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from ffscil.errors import UserError
from ffscil.sites.flower.contents import MOST_HTTP_BYTES, as_content, as_message, too_large
from ffscil.sites.keys import CERTIFICATE, public_bytes
from ffscil.sites.messages import Message
from ffscil.sites.names import Address

HEARTBEAT_SECONDS = 1.0
TIMEOUT_SECONDS = 60.0  # of silence within one request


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


class _Client(FleetHttpClient):
    def __init__(self, address: Address, key: ec.EllipticCurvePrivateKey, tls: ssl.SSLContext | None) -> None:
        interceptors = (RuntimeVersionHttpInterceptor("SuperNode"), NodeAuthHttpInterceptor(key, key.public_key()))
        super().__init__(f"{'https' if tls else 'http'}://{address}", interceptors=interceptors, verify=False)
        # In place of Flower's own, which follows redirects, reads responses of any size, and sends loopback to a proxy.
        self._client.close()
        self._client = httpx.Client(
            verify=tls or True,
            timeout=TIMEOUT_SECONDS,
            trust_env=not address.is_loopback,
            event_hooks={"response": [_refuse_large_response]},
        )


def _refuse_large_response(response: httpx.Response) -> None:
    headers = response.headers
    is_plain = "content-length" in headers and not {"content-encoding", "transfer-encoding"} & set(headers)
    if not is_plain or int(headers["content-length"]) > MOST_HTTP_BYTES:
        raise httpx.ReadError("the response is of no size that an ffscil server sends")


class Connection:
    def __init__(self, client: _Client, node: Node, most_bytes: int) -> None:
        self._client, self._node, self._most_bytes = client, node, most_bytes

    def next_request(self) -> Delivery | None:
        try:
            response = self._client.PullMessages(PullMessagesRequest(node=self._node))
            if not response.messages_list:
                return None
            return Delivery(message_from_proto(response.messages_list[0]), response.message_object_trees[0])
        except (ValueError, LookupError) as error:
            raise Unreachable("its response is malformed") from error

    def open(self, delivery: Delivery) -> Message:
        pull = make_pull_object_fn_protobuf(self._client.PullObject, self._node, delivery.message.metadata.run_id)
        objects, size = {}, 0
        for tree in iterate_object_tree(delivery.tree):
            try:
                objects[tree.object_id] = pull(tree.object_id)
            except (ObjectPullError, ObjectUnavailableError) as error:
                raise Withdrawn from error
            size += len(objects[tree.object_id])
            if size > self._most_bytes:
                raise too_large(self._most_bytes)
        return as_message(delivery.tree.object_id, objects, self._most_bytes)

    def answer(self, delivery: Delivery, parcel: Message) -> None:
        message = FlowerMessage(as_content(parcel, self._most_bytes), reply_to=delivery.message)
        with no_object_id_recompute():
            message.metadata.__dict__["_message_id"] = message.object_id
            objects, tree = get_all_nested_objects(message), get_object_tree(message)
            outline = message_to_proto(remove_content_from_message(message))
            response = self._client.PushMessages(
                PushMessagesRequest(node=self._node, messages_list=[outline], message_object_trees=[tree])
            )
            if not response.objects_to_push:
                raise Withdrawn
            run_id = message.metadata.run_id
            push = make_push_object_fn_protobuf(self._client.PushObject, self._node, run_id, response.session_id)
            try:
                # The message itself goes last. Another site may supply equal pieces, and must not complete it early.
                for object_id in dict.fromkeys(piece.object_id for piece in iterate_object_tree(tree)):
                    if object_id in response.objects_to_push:
                        push(object_id, objects[object_id].deflate())
            except ObjectPushError as error:
                raise Withdrawn from error
            except httpx.HTTPStatusError as error:
                if error.response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
                    raise Withdrawn from error
                raise

    def beat_until(self, stop: threading.Event) -> None:
        """So that the server knows the site to be alive while it trains."""
        beat = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        while not stop.wait(HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, ValueError):
                self._client.SendNodeHeartbeat(beat)


@contextmanager
def connected(
    address: Address, key: ec.EllipticCurvePrivateKey, tls: ssl.SSLContext | None, most_bytes: int
) -> Iterator[Connection]:
    with _Client(address, key, tls) as client:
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
                client.DeactivateNode(DeactivateNodeRequest(node_id=node.node_id))


def _join(client: _Client, address: Address, key: ec.EllipticCurvePrivateKey) -> Node:
    request = ActivateNodeRequest(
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
