"""The server's end: Flower's Fleet API on one port, with its node authentication, and no other API."""

import socket
import ssl
import threading
import time
import uuid
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response, status
from flwr.app import Metadata
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.sites.flower import internals
from ffscil.sites.flower.contents import MOST_HTTP_BYTES, as_content, as_message, too_large
from ffscil.sites.keys import is_another_users
from ffscil.sites.messages import Malformed, Message
from ffscil.sites.names import Address

SILENT_SECONDS = 5.0  # after so long without a heartbeat a site counts as away, and a new process may take its place
REFUSAL_NOTICE_SECONDS = 10.0
IDLE_CONNECTION_SECONDS = 120  # they begin when a response is handed over, which may be long before it has arrived
MESSAGE_SECONDS = 10**8  # Flower's time to live. Our own deadline withdraws a message long before.


@dataclass
class Node:
    """What the server knows of one site's connection."""

    id: int
    heard_at: float | None = None
    joins: int = 0  # a request that an earlier process of the site took is lost, and must be sent again
    request_id: str | None = None
    answer_id: str | None = None
    pushed: set[str] = field(default_factory=set)  # the pieces of that answer
    pushed_bytes: int = 0
    moved: set[str] = field(default_factory=set)  # the full pieces that went either way since the last withdrawal


class Fleet:
    """The server's connections to its sites. Each site has at most one open request."""

    def __init__(self, keys: Mapping[str, bytes], most_bytes: int) -> None:
        self.names, self.most_bytes = list(keys), most_bytes
        self._factory, self._state = internals.new_state()
        self._name_of = {key: name for name, key in keys.items()}
        self._nodes = {name: Node(internals.register_node(self._state, key)) for name, key in keys.items()}
        self._run_id = internals.start_run(self._state)
        self._refused_at = -REFUSAL_NOTICE_SECONDS

    @contextmanager
    def listening(self, address: Address, tls: ssl.SSLContext | None) -> Iterator[Address]:
        """Listen in a thread, and yield the address in use, since the port 0 stands for any free one."""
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
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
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
            Middleware(BaseHTTPMiddleware, dispatch=internals.http_error_translator),
            Middleware(internals.ProtobufTranslationMiddleware),
            Middleware(internals.NodeAuthMiddleware),
        ]
        app = FastAPI(openapi_url=None, middleware=middleware)
        app.state.linkstate_factory = self._factory
        app.state.enable_supernode_auth = True  # no node can register itself
        app.include_router(internals.fleet_router, dependencies=[Depends(self._admit)])
        return app

    async def _admit(self, request: Request) -> None:
        """Admit a known site's call. Flower has checked by now that the caller holds the private half of its key."""
        name = self._name_of.get(b64decode(request.headers[internals.FLEET_HTTP_PUBLIC_KEY_HEADER]))
        host, port = request.client or ("an unknown address", 0)
        if name is None:
            raise self._refusal(f"Refused an unknown site at {host}.")
        node, call = self._nodes[name], request.state.protobuf_request
        if isinstance(call, internals.ActivateNodeRequest):
            if request.scope["scheme"] == "http" and is_another_users(port, request.scope["server"][1]):
                raise self._refusal(f"Refused another user of this machine as site {name}. That needs --keys.")
            if self.is_online(name):
                raise HTTPException(status.HTTP_409_CONFLICT)
            self._state.deactivate_node(node.id)  # Flower would wait longer before it gave up a killed process
            node.joins += 1
            say(f"Site {name} has {'joined' if node.joins == 1 else 'joined again'}.")
        node.heard_at = None if isinstance(call, internals.DeactivateNodeRequest) else time.monotonic()
        self._count_pieces(node, call)
        if isinstance(call, internals.PushObjectRequest) and node.pushed_bytes > self.most_bytes:
            raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE)

    def _refusal(self, notice: str) -> HTTPException:
        if time.monotonic() - self._refused_at > REFUSAL_NOTICE_SECONDS:
            self._refused_at = time.monotonic()
            say(notice)
        return HTTPException(status.HTTP_403_FORBIDDEN)

    def _count_pieces(self, node: Node, call: object) -> None:
        """Note what the call carries. A piece that is sent again after a broken connection counts once."""
        if isinstance(call, internals.PushMessagesRequest):
            answer_id = call.message_object_trees[0].object_id if call.message_object_trees else None
            if answer_id != node.answer_id:
                node.answer_id, node.pushed, node.pushed_bytes = answer_id, set(), 0
        elif isinstance(call, internals.PushObjectRequest) and call.object_id not in node.pushed:
            node.pushed.add(call.object_id)
            node.pushed_bytes += len(call.object_content)
            if len(call.object_content) >= internals.PIECE_BYTES:
                node.moved.add(call.object_id)
        elif isinstance(call, internals.PullObjectRequest):
            piece = self._state.object_store.get(call.object_id) or b""
            if len(piece) >= internals.PIECE_BYTES:
                node.moved.add(call.object_id)

    def pieces_moved(self, name: str) -> int:
        """Count the distinct full pieces of the open request and its answer. A site that keeps restarting adds none."""
        return len(self._nodes[name].moved)

    def is_online(self, name: str) -> bool:
        heard_at = self._nodes[name].heard_at
        return heard_at is not None and time.monotonic() - heard_at < SILENT_SECONDS

    def joins(self, name: str) -> int:
        return self._nodes[name].joins

    def send(self, name: str, message: Message) -> bool:
        """Replace the site's open request. Return whether Flower took it, which it does once the site has joined."""
        self._delete_request(self._nodes[name])
        node, store = self._nodes[name], self._state.object_store
        metadata = Metadata(
            run_id=self._run_id,
            message_id="",
            src_node_id=internals.SUPERLINK_NODE_ID,
            dst_node_id=node.id,
            reply_to_message_id="",
            group_id=uuid.uuid4().hex,  # so that no other site can guess the message's id, and answer it
            created_at=time.time(),
            ttl=MESSAGE_SECONDS,
            message_type="query",
        )
        request = internals.make_message(metadata, as_content(message, self.most_bytes))
        tree, pieces = internals.cut_into_pieces(request)
        node.request_id = tree.object_id
        for piece_id in store.preregister(self._run_id, tree):
            store.put(piece_id, pieces[piece_id])
        return self._state.store_message_ins(internals.remove_content_from_message(request)) is not None

    def answer(self, name: str) -> Message | None:
        """Return the answer to the open request, once all of it has arrived."""
        node, store = self._nodes[name], self._state.object_store
        if node.pushed_bytes > self.most_bytes:
            raise too_large(self.most_bytes)
        answer_id = self._state.message_ins_id_to_message_res_id.get(node.request_id or "")
        if answer_id is None:
            return None
        with self._state.lock:  # under which Flower registers an answer's objects
            if answer_id not in store:
                raise Malformed("its message is malformed")
            if not store.get(answer_id):  # the message itself comes last
                return None
            ids = internals.piece_ids(store.get_object_tree(answer_id))
        objects = {object_id: store.get(object_id) or b"" for object_id in ids}
        return as_message(answer_id, objects, self.most_bytes) if all(objects.values()) else None

    def withdraw(self, name: str) -> None:
        """Forget the open request. An answer that comes later is dropped."""
        self._delete_request(self._nodes[name])
        self._nodes[name].moved = set()

    def _delete_request(self, node: Node) -> None:
        if node.request_id is not None:
            with self._state.lock:
                answer_id = self._state.message_ins_id_to_message_res_id.get(node.request_id)
                self._state.delete_messages({node.request_id})
            for message_id in filter(None, (node.request_id, answer_id)):
                self._state.object_store.delete(message_id)
        node.request_id, node.pushed_bytes = None, 0


async def _refuse_large_requests(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Refuse a large request before its body is read, since Flower reads it before it knows who is calling."""
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MOST_HTTP_BYTES:
        return Response(status_code=status.HTTP_413_CONTENT_TOO_LARGE)
    return await call_next(request)
