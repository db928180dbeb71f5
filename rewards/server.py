"""A process that runs rewards, until its input ends.

A request is a line of JSON, followed by the raw bytes of any pixels. The reply is a line of JSON.
"""

import json
import math
import os
from typing import IO, Any

from ..config.schema import Reward
from ..data.store import Row
from ..runtime.reaper import become_server
from ..runtime.user_code import explain, load_function
from .batch import Batch, Builtin, Result
from .builtin import BUILTINS, make_builtin
from .forms import UserReward, plain_detail
from .outage import looks_like_outage


def encode(request: dict[str, Any]) -> list[memoryview]:
    """Return a request in pieces, among which the pixels of its `batches` are not copied."""
    batches, pieces = [], []
    for batch in request.get("batches", ()):
        batches.append(fields := vars(batch) | {"row": vars(batch.row)})
        if batch.pixels is not None:
            fields["pixels"] = batch.pixels.shape
            pieces.append(batch.pixels.ravel().data)
    return [memoryview(json.dumps(request | {"batches": batches}).encode() + b"\n"), *pieces]


def read_request(stream: IO[bytes]) -> dict[str, Any]:
    """Read what `encode` made. At the end of the stream, the request is empty."""
    if not (line := stream.readline()):
        return {}
    request = json.loads(line)
    return request | {"batches": [_read_batch(fields, stream) for fields in request["batches"]]}


def _read_batch(fields: dict[str, Any], stream: IO[bytes]) -> Batch:
    if shape := fields["pixels"]:
        import numpy as np

        fields["pixels"] = np.frombuffer(stream.read(math.prod(shape)), np.uint8).reshape(shape)
    return Batch(Row(**fields.pop("row")), **fields)


def load(reward: Reward, max_new_tokens: int, steps: int) -> Builtin | UserReward:
    """Return the built-in reward or the user's function, ready to score batches."""
    if reward.fn not in BUILTINS:
        return UserReward(reward, steps)
    builtin = make_builtin(reward, max_new_tokens)
    builtin.start(reward.timeout_seconds)
    return builtin


class LoadedRewards:
    """Answers a `RewardProcess`, which asks to load a reward, score batches or try an import."""

    def __init__(self) -> None:
        self._loaded: dict[int, Builtin | UserReward] = {}

    def answer(
        self, request: dict[str, Any], lets_through: tuple[type[BaseException], ...] = ()
    ) -> bytes:
        """Any error of the user's code is the answer, but for those that it `lets_through`."""
        loaded = self._loaded
        reply: dict[str, Any] = {}
        try:
            if batches := request["batches"]:
                if isinstance(reward := loaded[request["index"]], Builtin):
                    reward.check_medium(batches[0].medium)
                reply = {"results": [*map(_plain, reward.together(batches))]}
            elif "function" in request:
                load_function(request["function"])
            else:
                loaded[request["index"]] = load(Reward(**request["reward"]), *request["sizes"])
        except lets_through:
            raise
        except BaseException as error:
            reply = {"error": explain(error), "is_outage": looks_like_outage(error)}
        return json.dumps(reply).encode() + b"\n"


def _plain(result: Result) -> dict[str, Any]:
    details = {name: [*map(plain_detail, column)] for name, column in result.details.items()}
    return vars(result) | {"details": details}


def main() -> None:
    channel, pid, rewards = become_server(), os.getpid(), LoadedRewards()
    stream = channel.makefile("rb")
    while request := read_request(stream):
        reply = rewards.answer(request)
        if os.getpid() != pid:  # a fork of the function's has come back
            os._exit(0)
        channel.sendall(reply)


if __name__ == "__main__":
    main()
