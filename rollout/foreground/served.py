"""A model behind an OpenAI-compatible URL, as an engine.

A chat API takes messages and gives one back. So each reply is written in the config's own template,
tokenized and cut to its limit, and from there on it is what a run's engine might have sampled.
"""

import logging
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx

from ...config.errors import BadInput, Fatal, suggest
from ...config.schema import Config
from ...config.secrets import hide
from ...data.prompts import Encoder
from ...models.chat.adapting import normalized_tools
from ...models.chat.formats import ChatFormat
from ...models.chat.messages import as_json, turn
from ...models.images import Message, inline_part, map_images, stored_name
from ..engines.base import Completion, Finished, Request
from ..text import Problem

log = logging.getLogger("slurmrl.api")
Json = dict[str, Any]
_CONNECT_SECONDS = 20.0
# Some servers refuse these, and what they change is not worth giving up for.
_OPTIONAL = ("temperature", "top_p", "top_k", "chat_template_kwargs")


@dataclass(frozen=True)
class ModelUrl:
    """Where a model is served. The key is never an argument, which others could read."""

    url: str
    model: str | None = None
    """Its name on the server. By default the server is asked."""
    api_key_env: str | None = None


class ModelClient:
    """Makes the requests, and turns whatever goes wrong into a message without the key."""

    def __init__(self, where: ModelUrl, model_path: str) -> None:
        """Raises BadInput unless the server is there, or `where` names its model."""
        try:
            parts = urlsplit(where.url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise BadInput("--url must be like http://127.0.0.1:8000/v1")
        if "@" in parts.netloc:
            raise BadInput("--url must hold no key. Export it, and name it with --api-key-env.")
        self._key = os.environ.get(where.api_key_env or "", "").strip()
        if where.api_key_env and not re.fullmatch(r"[!-~]+", self._key):
            raise BadInput("--api-key-env must name a variable that you have exported the key as")
        path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
        self._base, self._query = f"{parts.scheme}://{parts.netloc}{path}", parts.query
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            trust_env=parts.hostname not in ("localhost", "127.0.0.1", "::1"),  # a site's proxy
        )
        self._refused: set[str] = set()
        self._model = where.model or self._only_model(model_path)

    def complete(self, path: str, body: Json) -> Json:
        """Return the first choice of the server's reply."""
        while True:
            given = {name: value for name, value in body.items() if name not in self._refused}
            reply = self._send("POST", path, given | {"model": self._model})
            named = [name for name in _OPTIONAL if name in given and name in reply.text]
            if reply.status_code not in (400, 422) or not named:
                return self._read(reply, "choices")[0]
            log.warning(f"the server refuses {named[0]}, so it samples without it")
            self._refused.add(named[0])

    def _only_model(self, model_path: str) -> str:
        try:
            names = [
                str(each.get("id")) for each in self._read(self._send("GET", "models"), "data")
            ]
        except Fatal as error:
            raise BadInput(str(error)) from None
        if model_path not in names and len(names) > 1:
            raise BadInput(f"name the server's model with --url-model. {suggest('', names[:20])}")
        return model_path if model_path in names else names[0]

    def _send(self, method: str, path: str, body: Json | None = None) -> httpx.Response:
        url = f"{self._base}/{path}"
        try:
            return self._client.request(method, f"{url}?{self._query}".rstrip("?"), json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Fatal(f"{url} does not answer: {type(error).__name__}: {error}") from None

    def _read(self, reply: httpx.Response, field: str) -> list[Json]:
        with suppress(ValueError, LookupError, TypeError):
            listed = reply.json()[field]
            if reply.is_success and listed and all(isinstance(each, dict) for each in listed):
                return listed
        said = " ".join(hide(reply.text, filter(None, [self._key])).split())[:500]
        advice = "\nName the key's variable with --api-key-env." if reply.status_code == 401 else ""
        url = reply.url.copy_with(query=None)
        raise Fatal(f"{url} gave no {field}, but status {reply.status_code}: {said}{advice}")


class ServedEngine:
    """A `TokenGenerator` whose every step is one whole request. It reports no log-probs."""

    def __init__(self, client: ModelClient, config: Config, encoder: Encoder, stops: list[int]):
        self._client, self._config, self._encoder = client, config, encoder
        self._tokenizer, self._queue = encoder.chat.tokenizer, deque[Request]()
        ending = encoder.chat.template.ending if encoder.has_template else ""
        written = (stop for stop in stops if self._tokenizer.decode([stop]) in ending)
        self._stop = next(written, self._tokenizer.eos_token_id or stops[0])

    def add(self, request: Request) -> None:
        self._queue.append(request)

    def step(self) -> Finished:
        request = self._queue.popleft()
        return [(request.key, [self._sample(request) for _ in request.seeds])]

    def has_room(self) -> bool:
        return not self._queue

    def is_busy(self) -> bool:
        return bool(self._queue)

    def take_usage(self) -> dict[str, float]:
        return {}

    def cancel(self, key: Any) -> None:
        self._queue = deque(request for request in self._queue if request.key != key)

    def abort(self) -> None:
        self._queue.clear()

    def _sample(self, request: Request) -> Completion:
        most = request.max_tokens or self._config.rollout.max_new_tokens
        text, is_cut = self._ask(request, most)
        sampled = self._tokenizer.encode(text, add_special_tokens=False)
        if not is_cut or not sampled:
            sampled.append(self._stop)
        ids: list[int] = []
        for token in sampled[:most]:
            if ids and request.is_done and request.is_done(ids):
                break
            ids.append(token)
        return Completion(ids, [0.0] * len(ids), [0] * len(ids))

    def _ask(self, request: Request, most: int) -> tuple[str, bool]:
        """Return the reply as the config's model would write it, and whether it was cut off."""
        body: Json = {"temperature": request.temperature}
        if request.top_k:
            body |= {"top_k": request.top_k, "top_p": request.top_p}
        row = request.row
        assert row
        if not isinstance(request.key, Problem):
            messages, tools = request.key[1].messages.to_list(), request.key[1].tools
        elif self._encoder.is_bare(row.prompt):
            body["prompt"] = self._encoder.with_defaults(row.system, {}).render(row.prompt)
            choice = self._client.complete("completions", body | {"max_tokens": most})
            return str(choice.get("text") or ""), choice.get("finish_reason") == "length"
        else:
            messages = [turn("user", row.prompt)] if isinstance(row.prompt, str) else row.prompt
            tools = row.template_args.get("tools")
        chat = self._encoder.chat.with_defaults(row.system, row.template_args)
        body |= _conversation(chat, messages, request) | {"max_completion_tokens": most}
        if tools := normalized_tools(tools):
            body["tools"] = tools
        choice = self._client.complete("chat/completions", body)
        message, is_cut = choice.get("message") or {}, choice.get("finish_reason") == "length"
        reply, delimiters = _as_reply(message), chat.template.delimiters
        is_thinking = chat.is_thinking(request.prompt_ids)
        if is_cut and (thought := reply.get("reasoning_content")) and not reply["content"]:
            return thought if is_thinking else delimiters.opening + thought, True
        if is_cut and is_thinking and not thought:  # a server may leave the thought in the content
            return reply["content"], True
        try:
            return chat.reply_text(reply, tools or None), is_cut
        except Exception as error:  # a chat template can raise anything
            raise Fatal(f"the chat template refuses the reply {reply!r:.300}: {error}") from None


def _conversation(chat: ChatFormat, messages: list[Message], request: Request) -> Json:
    """The messages in OpenAI's form, with the defaults that the template would have had."""
    pictures = {picture.name: picture for picture in request.pictures}
    if any(picture.is_video for picture in request.pictures):
        raise BadInput("--url cannot be shown a video. Leave it out to try the config's model.")
    if messages[-1]["role"] == "assistant":
        raise BadInput("--url cannot go on with a reply that the prompt begins. Leave it out.")
    if chat.system_prompt and messages[0]["role"] != "system":
        messages = [turn("system", chat.system_prompt), *messages]
    messages = map_images(messages, lambda part: inline_part(pictures[stored_name(part)]))
    variables = {name: value for name, value in chat.variables.items() if name != "tools"}
    body: Json = {"messages": [*map(_for_api, messages)]}
    return body | ({"chat_template_kwargs": variables} if variables else {})


def _for_api(message: Message) -> Message:
    if message["role"] == "tool" and not message.get("tool_call_id"):
        return turn("user", message["content"])  # the complaint about a call that was broken

    def in_text(call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return call | {"type": "function", "function": {"name": name, "arguments": text}}

    calls = [*map(in_text, message.get("tool_calls") or ())]
    return message | ({"tool_calls": calls} if calls else {})


def _as_reply(message: Json) -> Message:
    thoughts = (message.get(name) for name in ("reasoning_content", "reasoning"))
    thought = next((each for each in thoughts if each and isinstance(each, str)), None)
    fields = {"reasoning_content": thought, "tool_calls": message.get("tool_calls")}
    return turn("assistant", message.get("content") or "") | {n: v for n, v in fields.items() if v}
