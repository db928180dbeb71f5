"""The rows of a diffusion model: a plain prompt, and for SFT the image that it describes."""

from dataclasses import dataclass
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Config
from ..sets import DataSet
from ..store import Row
from .own_rows import sets_by_key
from .splits import StoredSet, identity
from .storing import Preparation


def captioned_sets(config: Config) -> dict[str, DataSet]:
    """The config's data sets. Only SFT reads their images, and no row has a reply."""
    sets = sets_by_key(config.with_values({"algorithm.name": "flow_grpo"}), accepts_images=True)
    for data_set in sets.values():
        data_set.skips_images = not config.algorithm.is_offline
    return sets


@dataclass
class Captioning(Preparation):
    """Encoding is left to the job: it takes a GPU, and megabytes for each prompt."""

    tokenizer: Any
    """It only counts a prompt's tokens, for `check`."""

    def add(self, key: str, data_set: DataSet, most_rows: int | None) -> StoredSet:
        part = StoredSet(data_set, key, len(self.writer))
        for where, row in self.read(part):
            try:
                row.prompt = _caption(row)
                if self.config.algorithm.is_offline:
                    _check_image(row)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            row.token_ids = self.tokenizer(row.prompt, verbose=False).input_ids
            part.add(identity(row), len(row.token_ids))
            self.write(where, row)
        part.require_rows()
        return part


def _caption(row: Row) -> str:
    """Reading a row's image has made its prompt a user's turn, if it was not one already."""
    if isinstance(row.prompt, str):
        return row.prompt
    if [message["role"] for message in row.prompt] != ["user"]:
        raise BadInput("a diffusion model's prompt is a text, and not a conversation")
    content = row.prompt[0]["content"]
    text = content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
    if not text:
        raise BadInput("the prompt has no text")
    return text


def _check_image(row: Row) -> None:
    if len(row.pictures) != 1:
        raise BadInput(
            f"sft of a diffusion model needs one image in each row, and this has "
            f"{len(row.pictures)}. Put it in the column `image`, or set data.image_key."
        )
    next(iter(row.pictures.values())).open()  # or a damaged one would stop the job
