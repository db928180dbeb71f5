"""The rows of a diffusion model: a plain prompt, any first frame, and for SFT what it describes."""

from dataclasses import dataclass, replace
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Config
from ...models.diffusion import Canvas, DiffusionFamily
from ...models.diffusion.media import Opening
from ...models.images import Picture
from ...models.vision.video import Video
from ..sets import DataSet
from ..store import Row
from .own_rows import sets_by_key
from .splits import StoredSet, identity
from .storing import Preparation

_UNSHOWN = (
    "this model takes no first frame, so it is not shown the rows' images. "
    "If that is as it should be, set diffusion.first_frame=false."
)


def captioned_sets(config: Config) -> dict[str, DataSet]:
    """The config's data sets, in which no row has a reply. Some methods learn their pictures."""
    sets = sets_by_key(config.with_values({"algorithm.name": "flow_grpo"}), accepts_images=True)
    for data_set in sets.values():
        has_loss = data_set.split == "train" or config.algorithm.is_offline
        data_set.skips_images = not (has_loss and config.flow_method.reads_examples)
    return sets


@dataclass
class Captioning(Preparation):
    """Encoding is left to the job: it takes a GPU, and megabytes for each prompt."""

    family: DiffusionFamily
    tokenizer: Any
    """It only counts a prompt's tokens, for `check`."""

    def add(self, key: str, data_set: DataSet, most_rows: int | None) -> StoredSet:
        part, canvas = StoredSet(data_set, key, len(self.writer)), Canvas.of(self.config.diffusion)
        teaches = not data_set.skips_images
        if canvas.frames > 1:
            kept = canvas if teaches else replace(canvas, frames=1)
            data_set.sample_video = Opening(kept, self.config.data.video_args).sample
            data_set.skips_images &= not self._may_begin_from_frame()
        for where, row in self.read(part):
            try:
                row.prompt = _caption(row)
                self._settle_pictures(row, teaches)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            row.token_ids = self.tokenizer(row.prompt, verbose=False).input_ids
            part.add(identity(row), len(row.token_ids))
            self.write(where, row)
            if len(part.prompts) == most_rows:
                break
        part.require_rows()
        return part

    def _may_begin_from_frame(self) -> bool:
        own, takes_one = self.config.diffusion, self.family.first_frame != "never"
        return takes_one and own.frames > 1 and own.first_frame is not False

    def _settle_pictures(self, row: Row, teaches: bool) -> None:
        """Leave the row with the pictures that `models.diffusion.media` expects."""
        images = [each for each in row.pictures.values() if not each.is_video]
        videos = [each for each in row.pictures.values() if each.is_video]
        own, method, kept = self.config.diffusion, self.config.algorithm.name, []
        if teaches and own.frames > 1:
            kept.append(_only(videos, "video", method))
        elif teaches:
            kept.append(_only(images, "image", method))
        is_unshown = own.frames > 1 and own.first_frame is None and not self._may_begin_from_frame()
        if is_unshown and (images or row.columns.get("image")) and _UNSHOWN not in self.warnings:
            self.warnings.append(_UNSHOWN)
        if self._may_begin_from_frame() and (frame := self._first_frame(images, videos)):
            kept.append(frame)
            # Rows with one prompt ask for different things, if they begin from different frames.
            row.hashes = [*identity(replace(row, prompt=f"{row.prompt} {frame.name}"))]
        for picture in (each for each in kept if not each.is_video):
            picture.open()  # or a damaged one would stop the job
        row.pictures = {picture.name: picture for picture in kept}

    def _first_frame(self, images: list[Picture], videos: list[Picture]) -> Picture | None:
        if len(images) > 1:
            raise BadInput(f"a video begins from one image, and this row has {len(images)}")
        is_needed = self.config.diffusion.first_frame or self.family.first_frame == "required"
        if images or not is_needed:
            return next(iter(images), None)
        if len(videos) != 1:
            raise BadInput(
                "each row needs the first frame of its video. Put an image in the column `image`, "
                "or one video in `video`, or set data.image_key or data.video_key."
            )
        return replace(Video.of(videos[0]).frames[0], files=videos[0].files)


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


def _only(pictures: list[Picture], kind: str, method: str) -> Picture:
    if len(pictures) != 1:
        other = ", or diffusion.frames for videos" if kind == "image" else ""
        raise BadInput(
            f"{method} of a diffusion model needs one {kind} in each row, and this has "
            f"{len(pictures)}. Put it in the column `{kind}`, or set data.{kind}_key{other}."
        )
    return pictures[0]
