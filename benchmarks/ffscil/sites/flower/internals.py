"""All that we take from beyond Flower's public interface, which is why pyproject.toml pins Flower 1.42.

Flower publishes its messages, but its Fleet API and client only as whole programs, which run any code that they are
sent. So the server and the site are put together from the parts below.
"""

from datetime import UTC, datetime

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import array, make_message, remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.linkstate import InMemoryLinkState, LinkStateFactory
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_body,
    get_object_children_ids_from_object_content,
    get_object_tree,
    get_object_type_from_object_content,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.config_loader import get_objectstore_linkstate_factories
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router as fleet_router
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

__all__ = [
    "FLEET_HTTP_PUBLIC_KEY_HEADER",
    "HEARTBEAT_DEFAULT_INTERVAL",
    "SUPERLINK_NODE_ID",
    "ActivateNodeRequest",
    "DeactivateNodeRequest",
    "Node",
    "NodeAuthMiddleware",
    "ObjectTree",
    "ProtobufTranslationMiddleware",
    "PullMessagesRequest",
    "PullObjectRequest",
    "PushMessagesRequest",
    "PushObjectRequest",
    "SendNodeHeartbeatRequest",
    "fleet_router",
    "get_object_body",
    "get_object_children_ids_from_object_content",
    "get_object_type_from_object_content",
    "http_error_translator",
    "inflate_object_from_contents",
    "make_message",
    "message_from_proto",
    "message_to_proto",
    "remove_content_from_message",
]

# Each piece of a message is one request. At 0.2 Mbit/s this size takes 21 seconds. Flower's own 5 MB would take 210,
# which is past our timeout, and past the 180 seconds after which Flower drops an upload.
PIECE_BYTES = 512 * 1024


def piece_ids(tree: ObjectTree) -> list[str]:
    """List a message's distinct pieces, with the message itself last."""
    return list(dict.fromkeys(piece.object_id for piece in iterate_object_tree(tree)))


def cut_into_pieces(message: Message) -> tuple[ObjectTree, dict[str, bytes]]:
    """Give the message its id, which is a hash of its content. Return its tree, and each piece by its id."""
    array.FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE = PIECE_BYTES
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        pieces = {piece_id: piece.deflate() for piece_id, piece in get_all_nested_objects(message).items()}
        return get_object_tree(message), pieces


def new_state() -> tuple[LinkStateFactory, InMemoryLinkState]:
    _, factory = get_objectstore_linkstate_factories(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager())
    state = factory.state()
    assert isinstance(state, InMemoryLinkState)
    return factory, state


def register_node(state: InMemoryLinkState, public_key: bytes) -> int:
    return state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)


def start_run(state: InMemoryLinkState) -> int:
    """Start a run of Flower's that has no app bundle, so that no code is ever sent."""
    run_id = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
    task_id = state.get_run_info(run_ids=[run_id])[0].primary_task_id
    assert task_id is not None
    state.claim_task(task_id)
    state.activate_task(task_id)
    # It lives in this process, so it needs no heartbeat to prove that it is alive.
    state.task_token_store[task_id].active_until = datetime.max.replace(tzinfo=UTC)
    return run_id


class FleetClient(FleetHttpClient):
    """Flower's client on our own HTTP client.

    Flower's constructor is not called. The HTTP client that it makes follows redirects, reads responses of any size,
    and takes a proxy from the environment even for loopback.
    """

    def __init__(self, url: str, key: ec.EllipticCurvePrivateKey, http: httpx.Client) -> None:
        self._base_url, self._client, self._retry_invoker = url, http, None
        self._interceptors = (
            RuntimeVersionHttpInterceptor("SuperNode"),
            NodeAuthHttpInterceptor(key, key.public_key()),
        )
