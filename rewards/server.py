"""A process that runs rewards, one JSON line in and one out, until its input ends."""

import json
import os
from collections.abc import Callable
from typing import Any

from ..config.schema import Reward
from ..data.store import Row
from ..runtime.reaper import become_server
from ..runtime.user_code import explain, load_function
from .batch import Batch, Result
from .builtin import BUILTINS, make_builtin
from .forms import UserReward, plain_detail
from .outage import looks_like_outage


def load(reward: Reward, max_new_tokens: int, steps: int) -> Callable[[Batch], Result]:
    """Return the built-in reward or the user's function, ready to score batches."""
    if reward.fn not in BUILTINS:
        return UserReward(reward, steps)
    builtin = make_builtin(reward, max_new_tokens)
    builtin.start(reward.timeout_seconds)
    return builtin


class LoadedRewards:
    """Answers a `RewardProcess`, which asks to load a reward, score a batch or try an import."""

    def __init__(self) -> None:
        self._loaded: dict[int, Callable[[Batch], Result]] = {}

    def answer(self, line: bytes, lets_through: tuple[type[BaseException], ...] = ()) -> bytes:
        """Any error of the user's code is the answer, but for those that it `lets_through`."""
        request, loaded = json.loads(line), self._loaded
        reply: dict[str, Any] = {}
        try:
            if batch := request.get("batch"):
                result = loaded[request["index"]](Batch(**batch | {"row": Row(**batch["row"])}))
                details = {k: [*map(plain_detail, column)] for k, column in result.details.items()}
                reply = vars(result) | {"details": details}
            elif "function" in request:
                load_function(request["function"])
            else:
                loaded[request["index"]] = load(Reward(**request["reward"]), *request["sizes"])
        except lets_through:
            raise
        except BaseException as error:
            reply = {"error": explain(error), "is_outage": looks_like_outage(error)}
        return json.dumps(reply).encode() + b"\n"


def main() -> None:
    channel, pid, rewards = become_server(), os.getpid(), LoadedRewards()
    for line in channel.makefile("rb"):
        reply = rewards.answer(line)
        if os.getpid() != pid:  # a fork of the function's has come back
            os._exit(0)
        channel.sendall(reply)


if __name__ == "__main__":
    main()
