"""One episode's OpenAI-compatible URL: on loopback, on a free port, and behind a random key."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import MSG_DONTWAIT, MSG_PEEK
from socketserver import TCPServer
from typing import Any

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from .chat_request import ChatRequest, read_request
from .link import Link, Refused


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, link: Link, policy_names: list[str]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.policy_names, self._names = policy_names, list[str]()
        self.link, self.key = link, f"sk-{secrets.token_urlsafe(24)}"
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def check_name(self, name: str | None) -> None:
        """A second model is likely a judge or a simulated user whose client has found our URL in
        the environment. The policy must not answer for it, and be trained on that."""
        if name is None:
            return
        self._names.append(name)
        known = self.policy_names or self._names[:1]
        if name not in known:
            self.link.end["fatal"] = (  # the agent might swallow a refusal
                f"the agent called the policy's URL for the model {name!r}, besides "
                f"{', '.join(map(repr, known))}. Give the client of a judge or a simulated user "
                "its own base_url and api_key. If all these names mean the policy, list them in "
                "environment.policy_names."
            )
            raise BadInput(self.link.end["fatal"])

    def server_bind(self) -> None:
        """Without looking up the host's name, which can take seconds on an offline node."""
        TCPServer.server_bind(self)


class _Handler(BaseHTTPRequestHandler):
    server: ChatServer
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self._is_allowed("/v1/models"):
            model = {"object": "model", "created": 0, "owned_by": "slurmrl"}
            names = self.server.policy_names or ["policy"]
            self._send(200, {"object": "list", "data": [model | {"id": name} for name in names]})

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else 0
        if not self._is_allowed("/v1/chat/completions"):
            self._discard(size)
        elif not size:
            self._refuse(411, "the request needs a Content-Length")
        elif size > REQUEST_BYTES:
            self._refuse(413, f"the request is larger than {REQUEST_BYTES >> 20} MiB")
            self._discard(size)
        else:
            self._complete(self.rfile.read(size))

    def log_message(self, *arguments: Any) -> None:
        pass

    def _complete(self, body: bytes) -> None:
        try:
            request = read_request(json.loads(body))
            self.server.check_name(request.model)
            is_retry = self.headers.get("X-Stainless-Retry-Count", "0") != "0"  # OpenAI's clients
            answer = self.server.link.chat(**request.for_worker(), is_retry=is_retry)
        except (BadInput, ValueError, RecursionError) as error:
            is_limit = isinstance(error, Refused) and error.is_limit
            self._refuse(400, str(error), "context_length_exceeded" if is_limit else None)
            return
        if self._has_hung_up():
            self.server.link.unheard.add(answer["id"])
        head = {
            "id": f"chatcmpl-{answer['id']}",
            "created": int(time.time()),
            "model": request.model or "policy",
        }
        usage = answer["usage"] | {"total_tokens": sum(answer["usage"].values())}
        if request.stream:
            head["object"] = "chat.completion.chunk"
            chunks = (json.dumps(head | each) for each in _chunks(request, answer, usage))
            self._send(200, "".join(f"data: {each}\n\n" for each in (*chunks, "[DONE]")))
            return
        message = answer["message"]
        if "tool_calls" in message:
            message = message | {"content": message["content"] or None}
        choice = {"index": 0, "message": message, "finish_reason": answer["finish_reason"]}
        self._send(200, head | {"object": "chat.completion", "choices": [choice], "usage": usage})

    def _has_hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, MSG_PEEK | MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _is_allowed(self, path: str) -> bool:
        given = self.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(given, f"Bearer {self.server.key}".encode()):
            self._refuse(401, "this is not the episode's key", "invalid_api_key")
        elif self.path.partition("?")[0] != path:
            self._refuse(404, "there are only POST /v1/chat/completions and GET /v1/models")
        else:
            return True
        return False

    def _discard(self, size: int) -> None:
        """Or the client, still sending, would see a broken connection instead of the refusal."""
        with suppress(OSError):
            while size > 0 and (part := self.rfile.read(min(size, 1 << 20))):
                size -= len(part)

    def _refuse(self, status: int, why: str, code: str | None = None) -> None:
        self._send(
            status, {"error": {"message": why, "type": "invalid_request_error", "code": code}}
        )

    def _send(self, status: int, body: str | dict[str, Any]) -> None:
        is_stream = isinstance(body, str)
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        with suppress(OSError):  # it has given up, and may try again
            self.send_response(status)
            self.send_header(
                "Content-Type", "text/event-stream" if is_stream else "application/json"
            )
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


def _chunks(request: ChatRequest, answer: dict[str, Any], usage: dict[str, int]) -> Iterator[dict]:
    message = answer["message"]
    deltas = [{"role": "assistant", "content": ""}, {"content": message["content"]}]
    deltas += [
        {"tool_calls": [c | {"index": i}]} for i, c in enumerate(message.get("tool_calls", ()))
    ]
    for delta in deltas:
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": answer["finish_reason"]}]}
    if request.stream_options.get("include_usage"):
        yield {"choices": [], "usage": usage}
