"""The server's end: Flower's Fleet API on one port, with its node authentication, and no other API."""

import socket
import ssl
import threading
import time
import uuid
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response, status
from flwr.app import Metadata
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PushMessagesRequest
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.config_loader import get_objectstore_linkstate_factories
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router as fleet_router
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.sites.flower.contents import MOST_HTTP_BYTES, as_content, as_message, too_large
from ffscil.sites.messages import Malformed, Message
from ffscil.sites.names import Address

SILENT_SECONDS = 5.0  # after so long without a heartbeat a site counts as away, and a new process may take its place
REFUSAL_NOTICE_SECONDS = 10.0
MESSAGE_SECONDS = 10**8  # Flower's time to live. Our own deadline withdraws a message long before.


@dataclass
class Node:
    id: int
    heard_at: float | None = None
    joins: int = 0  # a request that an earlier process of the site took is lost, and must be sent again
    pushed_bytes: int = 0  # of its latest answer
    request_id: str | None = None


class Fleet:
    """Each site has at most one open request."""

    def __init__(self, keys: Mapping[str, bytes], most_bytes: int) -> None:
        self.names, self.most_bytes = list(keys), most_bytes
        _, self._factory = get_objectstore_linkstate_factories(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager())
        state = self._factory.state()
        assert isinstance(state, InMemoryLinkState)
        self._state = state
        self._name_of = {key: name for name, key in keys.items()}
        self._nodes = {name: Node(state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, keys[name], 0)) for name in keys}
        self._run_id = self._start_run()
        self._refused_at = -REFUSAL_NOTICE_SECONDS

    def _start_run(self) -> int:
        """Flower's run, which has no app bundle: no code is ever sent."""
        state = self._state
        run_id = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
        task_id = state.get_run_info(run_ids=[run_id])[0].primary_task_id
        assert task_id is not None
        state.claim_task(task_id)
        state.activate_task(task_id)
        # It lives in this process, so it needs no heartbeat to prove that it is alive.
        state.task_token_store[task_id].active_until = datetime.max.replace(tzinfo=UTC)
        return run_id

    @contextmanager
    def listening(self, address: Address, tls: ssl.SSLContext | None) -> Iterator[Address]:
        """It gives the address that it has, since the port 0 stands for any free one."""
        try:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            listener = socket.create_server((address.host, address.port), family=family)
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot listen on {address}: {error}. Give --address another.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small response waits 40 ms
        config = uvicorn.Config(
            self._app(),
            log_level="critical",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = tls
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Address(address.host, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
            listener.close()

    def _app(self) -> FastAPI:
        middleware = [
            Middleware(BaseHTTPMiddleware, dispatch=_refuse_large_requests),
            Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
            Middleware(ProtobufTranslationMiddleware),
            Middleware(NodeAuthMiddleware),
        ]
        app = FastAPI(openapi_url=None, middleware=middleware)
        app.state.linkstate_factory = self._factory
        app.state.enable_supernode_auth = True  # no node can register itself
        app.include_router(fleet_router, dependencies=[Depends(self._admit)])
        return app

    async def _admit(self, request: Request) -> None:
        """It runs once Flower has checked that the caller holds the private half of its key."""
        name = self._name_of.get(b64decode(request.headers[FLEET_HTTP_PUBLIC_KEY_HEADER]))
        if name is None:
            if time.monotonic() - self._refused_at > REFUSAL_NOTICE_SECONDS:
                self._refused_at = time.monotonic()
                say(f"Refused an unknown site at {request.client.host if request.client else 'an unknown address'}.")
            raise HTTPException(status.HTTP_403_FORBIDDEN)
        node, call = self._nodes[name], request.state.protobuf_request
        if isinstance(call, ActivateNodeRequest):
            if self.is_online(name):
                raise HTTPException(status.HTTP_409_CONFLICT)
            self._state.deactivate_node(node.id)  # Flower would wait longer before it gave up a killed process
            node.joins += 1
            say(f"Site {name} has {'joined' if node.joins == 1 else 'joined again'}.")
        node.heard_at = None if isinstance(call, DeactivateNodeRequest) else time.monotonic()
        if isinstance(call, PushMessagesRequest):
            node.pushed_bytes = 0
        if isinstance(call, PushObjectRequest):
            node.pushed_bytes += len(call.object_content)
            if node.pushed_bytes > self.most_bytes:
                raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE)

    def is_online(self, name: str) -> bool:
        heard_at = self._nodes[name].heard_at
        return heard_at is not None and time.monotonic() - heard_at < SILENT_SECONDS

    def joins(self, name: str) -> int:
        return self._nodes[name].joins

    def send(self, name: str, parcel: Message) -> bool:
        """Whether Flower took it, which it does only for a site that has joined."""
        self.withdraw(name)
        node, store = self._nodes[name], self._state.object_store
        metadata = Metadata(
            run_id=self._run_id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=node.id,
            reply_to_message_id="",
            group_id=uuid.uuid4().hex,  # so that no other site can guess the message's id, and answer it
            created_at=time.time(),
            ttl=MESSAGE_SECONDS,
            message_type="query",
        )
        message = make_message(metadata, as_content(parcel, self.most_bytes))
        with no_object_id_recompute():
            node.request_id = message.metadata.__dict__["_message_id"] = message.object_id
            objects = get_all_nested_objects(message)
            for object_id in store.preregister(self._run_id, get_object_tree(message)):
                store.put(object_id, objects[object_id].deflate())
        return self._state.store_message_ins(remove_content_from_message(message)) is not None

    def answer(self, name: str) -> Message | None:
        """To the open request, once all of it has arrived."""
        node, store = self._nodes[name], self._state.object_store
        if node.pushed_bytes > self.most_bytes:
            raise too_large(self.most_bytes)
        answer_id = self._state.message_ins_id_to_message_res_id.get(node.request_id or "")
        if answer_id is None:
            return None
        with self._state.lock:  # under which Flower registers an answer's objects
            if answer_id not in store:
                raise Malformed("its message is malformed")
            ids = [tree.object_id for tree in iterate_object_tree(store.get_object_tree(answer_id))]
        objects = {object_id: store.get(object_id) or b"" for object_id in ids}
        return as_message(answer_id, objects, self.most_bytes) if all(objects.values()) else None

    def withdraw(self, name: str) -> None:
        """Forget the open request. An answer that comes later is dropped."""
        node = self._nodes[name]
        if node.request_id is not None:
            with self._state.lock:
                answer_id = self._state.message_ins_id_to_message_res_id.get(node.request_id)
                self._state.delete_messages({node.request_id})
            for message_id in filter(None, (node.request_id, answer_id)):
                self._state.object_store.delete(message_id)
        node.request_id, node.pushed_bytes = None, 0


async def _refuse_large_requests(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Before the body is read, since Flower reads it before it knows who is calling."""
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MOST_HTTP_BYTES:
        return Response(status_code=status.HTTP_413_CONTENT_TOO_LARGE)
    return await call_next(request)
