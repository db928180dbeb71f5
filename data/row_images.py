"""Moving a row's images out of its columns and into its messages, whichever way they came."""

import re
from pathlib import Path
from typing import Any

from ..config.errors import BadInput
from ..config.limits import ROW_IMAGE_BYTES, ROW_IMAGES
from ..models.chat.messages import as_parts
from ..models.families import NO_VISION
from ..models.images import Picture, as_picture, image_names, image_of, map_images, stored_part
from .columns import is_empty, spelling
from .store import Prompt, Row

_MARK = "<image>"
_USUAL_COLUMNS = ("image", "images")
_NAME_OF_IMAGES = re.compile(r"image|img|picture|photo|figure|screenshot|^file_name$", re.I)
# A data URL, the start of a PNG or a JPEG in base64, or a file's name.
_IMAGE_FILE = re.compile(
    r"data:image/|iVBORw0KGgo|/9j/|.*\.(png|jpe?g|webp|gif|bmp|tiff?)(\?|\W*$)", re.I
)


class RowImages:
    """Moves one row's images into its messages, in two steps around the making of the `Row`.

    Images come out first because a row's columns may hold only what JSON can. Messages then refer
    to them by name, and `Row.pictures` has their content.
    """

    def __init__(self, key: str | None, folder: Path) -> None:
        self._key, self._folder = key, folder
        self._pictures: dict[str, Picture] = {}
        self._unplaced: list[dict[str, Any]] = []
        self._count = self._bytes = 0

    def take_out(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return all columns but the image column, with names where messages held images."""
        for name in (names := _image_columns(stored, self._key)):
            values = stored[name] if isinstance(stored[name], list | tuple) else [stored[name]]
            given = [v for v in values if not (isinstance(v, str | None) and is_empty(v))]
            self._unplaced += map(self._part, given)

        def named(part: dict[str, Any]) -> dict[str, Any]:
            return {"type": "image"} if (value := image_of(part)) is None else self._part(value)

        return {name: map_images(v, named) for name, v in stored.items() if name not in names}

    def put_into(self, row: Row, has_replies: bool) -> None:
        """Put the image column's images into the row's messages.

        They fill the image parts that name no image, and the `<image>` marks. Where there are
        neither, they open the first user turn. With `has_replies`, `row.answer` holds replies that
        may show images too.
        """
        row.pictures = self._pictures
        texts = [row.prompt, *(row.answer if has_replies else ())]
        if self._unplaced and isinstance(row.prompt, str) and row.prompt:
            texts[0] = [{"role": "user", "content": row.prompt}]
        texts = [self._marked(text) if self._unplaced else text for text in texts]
        waiting, places = list(self._unplaced), 0

        def filled(part: dict[str, Any]) -> dict[str, Any]:
            nonlocal places
            if "image" in part:
                return part
            places += 1
            return waiting.pop(0) if waiting else part

        texts = [map_images(text, filled) for text in texts]
        if places not in (0, len(self._unplaced)):
            raise BadInput(f"the messages have {places} places for {len(self._unplaced)} images")
        held = {name for text in texts for name in image_names(text)}
        if waiting := [part for part in waiting if part["image"] not in held]:
            turns = (m for text in texts if isinstance(text, list) for m in text)
            if not (turn := next((m for m in turns if m["role"] == "user"), None)):
                raise BadInput("there is no user turn to show the images in")
            turn["content"] = [*waiting, *as_parts(turn["content"])]
        row.prompt, row.answer = texts[0], texts[1:] if has_replies else row.answer

    def _part(self, value: Any) -> dict[str, Any]:
        picture = as_picture(value, self._folder)
        self._count, self._bytes = self._count + 1, self._bytes + len(picture.content)
        if self._count > ROW_IMAGES or self._bytes > ROW_IMAGE_BYTES:
            raise BadInput(
                f"a row may have {ROW_IMAGES:,} images, of {ROW_IMAGE_BYTES >> 20} MiB in all"
            )
        self._pictures[picture.name] = picture
        return stored_part(picture)

    def _marked(self, messages: Prompt) -> Any:
        """Copy the messages, with an image part in place of each `<image>` in their text."""

        def parts(text: str) -> list[dict[str, Any]]:
            pieces = filter(None, re.split(f"({_MARK})", text))
            return [{"type": "image"} if p == _MARK else as_parts(p)[0] for p in pieces]

        if isinstance(messages, str):
            return messages
        return [
            m | {"content": parts(m["content"])}
            if isinstance(m["content"], str) and _MARK in m["content"]
            else dict(m)
            for m in messages
        ]


def without_images(stored: dict[str, Any], key: str | None) -> dict[str, Any]:
    """Return the columns without the images' content, for a caller that needs only the text."""
    binary = [n for n in _image_columns(stored, key) if not isinstance(stored[n], str)]
    return {
        name: map_images(value, lambda _: {"type": "image"})
        for name, value in stored.items()
        if name not in binary
    }


def refuse_images(stored: dict[str, Any]) -> None:
    """Raise BadInput if the row has images, for a model that takes none.

    A column `image` that names a container's image may stay.
    """
    for name in _image_columns(stored, None):
        if _holds_image(value := stored[name]) or str(value).startswith(("http://", "https://")):
            raise BadInput(
                f"in column {name!r} {NO_VISION}. To train on the text alone, have a transform set "
                "the column to None."
            )


def unshown_image_column(row: Row) -> str | None:
    """Return the name of a column such as `image_path` in a row whose prompt shows no image."""
    names = () if row.pictures else filter(_NAME_OF_IMAGES.search, row.columns)
    return next((name for name in names if _holds_image(row.columns[name])), None)


def _holds_image(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_image, value))
    if isinstance(value, dict):
        return any(_holds_image(value.get(key)) for key in ("bytes", "path", "url", "image"))
    if isinstance(value, str | Path):
        return bool(_IMAGE_FILE.match(str(value)))
    return isinstance(value, bytes) or hasattr(value, "__array_interface__")


def _image_columns(stored: dict[str, Any], key: str | None) -> list[str]:
    found = (spelling(stored, name) for name in ([key] if key else _USUAL_COLUMNS))
    return [name for name in found if name]
