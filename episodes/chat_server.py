"""One episode's OpenAI-compatible URL: on loopback, on a free port, and behind a random key."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# uvicorn would import its parts as a server starts, and so once in every episode's fork.
import uvicorn.lifespan.off
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from .chat_request import ChatRequest, read_request
from .link import Refused, WorkerLink

_SERVER_SETTINGS: dict[str, Any] = {
    "http": H11Protocol,
    "ws": "none",
    "lifespan": "off",
    "log_config": None,
    "log_level": "warning",
    # Closing an idle connection would race with the next call, after a slow tool.
    "timeout_keep_alive": 10**6,
}


class _IdleServer(uvicorn.Server):
    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which hundreds of episodes would feel."""
        await asyncio.Event().wait()


class ChatServer:
    """Passes chat completions on to the worker. It serves from a thread until the process ends."""

    def __init__(self, link: WorkerLink, policy_names: list[str]) -> None:
        self._link, self._policy_names = link, policy_names
        self._accepted_names = policy_names
        # It listens at once, so that a client need not wait for the thread to start.
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self.key = f"sk-{secrets.token_urlsafe(24)}"
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse_unread})
        serving = _IdleServer(uvicorn.Config(app, **_SERVER_SETTINGS)).serve([listener])
        threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()

    async def _list_models(self, http: Request) -> Response:
        self._check_key(http)
        model = {"object": "model", "created": 0, "owned_by": "slurmrl"}
        names = self._policy_names or ["policy"]
        return _json({"object": "list", "data": [model | {"id": name} for name in names]})

    async def _complete(self, http: Request) -> Response:
        self._check_key(http)
        if len(body := await _read_body(http, keep=REQUEST_BYTES + 1)) > REQUEST_BYTES:
            return _refusal(413, f"the request is larger than {REQUEST_BYTES >> 20} MiB")
        hang_up = asyncio.ensure_future(http.receive())  # nothing else can follow the body
        try:
            request = read_request(bytes(body))
            self._check_model_name(request.model)
            is_retry = http.headers.get("X-Stainless-Retry-Count", "0") != "0"  # OpenAI's clients
            answer = await self._link.chat(**request.for_worker(), is_retry=is_retry)
        except (BadInput, ValueError) as error:
            is_limit = isinstance(error, Refused) and error.is_limit
            return _refusal(400, str(error), "context_length_exceeded" if is_limit else None)
        if hang_up.done():
            self._link.abandoned.add(answer["id"])
        return _reply(request, answer)

    def _check_key(self, http: Request) -> None:
        given = http.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(given, f"Bearer {self.key}".encode()):
            raise HTTPException(401)

    def _check_model_name(self, name: str | None) -> None:
        """A second model is likely a judge or a simulated user whose client has found our URL in
        the environment. The policy must not answer for it, and be trained on that."""
        if name is None:
            return
        self._accepted_names = self._accepted_names or [name]
        if name not in self._accepted_names:
            self._link.result["fatal"] = (  # the user's agent might swallow a refusal
                f"the agent called the policy's URL for the model {name!r}, besides "
                f"{', '.join(map(repr, self._accepted_names))}. Give the client of a judge or a "
                "simulated user its own base_url and api_key. If all these names mean the policy, "
                "list them in environment.policy_names."
            )
            raise BadInput(self._link.result["fatal"])


async def _read_body(http: Request, keep: int) -> bytearray:
    """Returns the body's first bytes. It reads them all, or a client that is still sending would
    see a broken connection in place of a refusal."""
    body = bytearray()
    with suppress(ClientDisconnect):
        async for part in http.stream():
            body += part[: keep - len(body)]
    return body


async def _refuse_unread(http: Request, error: Any) -> Response:
    await _read_body(http, keep=0)
    if error.status_code == 401:
        return _refusal(401, "this is not the episode's key", "invalid_api_key")
    return _refusal(404, "there are only POST /v1/chat/completions and GET /v1/models")


def _refusal(status: int, why: str, code: str | None = None) -> Response:
    return _json({"error": {"message": why, "type": "invalid_request_error", "code": code}}, status)


def _json(body: dict[str, Any], status: int = 200) -> Response:
    """In ASCII, since `JSONResponse` fails on half of a character, which a refusal may quote."""
    return Response(json.dumps(body), status, media_type="application/json")


def _reply(request: ChatRequest, answer: dict[str, Any]) -> Response:
    """The worker's answer in OpenAI's form. A stream's chunks are all sent together."""
    head = {
        "id": f"chatcmpl-{answer['id']}",
        "created": int(time.time()),
        "model": request.model or "policy",
    }
    usage = answer["usage"] | {"total_tokens": sum(answer["usage"].values())}
    if request.stream:
        head["object"] = "chat.completion.chunk"
        chunks = [json.dumps(head | chunk) for chunk in _chunks(request, answer, usage)]
        events = "".join(f"data: {event}\n\n" for event in [*chunks, "[DONE]"])
        return Response(events, media_type="text/event-stream")
    message = answer["message"]
    if "tool_calls" in message:
        message = message | {"content": message["content"] or None}
    choice = {"index": 0, "message": message, "finish_reason": answer["finish_reason"]}
    return _json(head | {"object": "chat.completion", "choices": [choice], "usage": usage})


def _chunks(request: ChatRequest, answer: dict[str, Any], usage: dict[str, int]) -> Iterator[dict]:
    message = answer["message"]
    deltas = [{"role": "assistant", "content": ""}, {"content": message["content"]}]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index}]})
    for delta in deltas:
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": answer["finish_reason"]}]}
    if request.stream_options.get("include_usage"):
        yield {"choices": [], "usage": usage}
