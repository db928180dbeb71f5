"""The samples' images, made small enough to lie in the page."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from PIL import Image

from ...config.errors import BadInput
from ...config.limits import PREVIEW_BYTES
from ...models.images import Picture
from .gallery import MOST_STEPS, Gallery
from .packing import block

MOST_IMAGE_BYTES, _SIDE_PIXELS = 64 << 20, 512
_STORED_NAME = re.compile(r"[0-9a-f]+\.[a-z]+")


def fitting(gallery: Gallery, folder: Path, runs: int) -> Gallery:
    """Thin one of several runs' galleries, until all of them leave room for other images too."""
    room = MOST_IMAGE_BYTES * 3 // 4 // runs
    for steps in range(MOST_STEPS, 2, -1):
        thinned = gallery.thinned(steps)
        paths = [folder / name for name in thinned.images()]
        if sum(path.stat().st_size for path in paths if path.exists()) <= room:
            return thinned
    return gallery.thinned(2)


def thumbnails(by_run: Iterable[list[Path]]) -> Iterator[bytes]:
    """Yield an element for each image until the limit is reached, taking the runs in turns.

    The page shows a note in place of any other image, such as a lost one, and of a video
    in a prompt.
    """
    paths = {path.name: path for turn in zip_longest(*by_run) for path in turn if path}
    room = MOST_IMAGE_BYTES
    for name, path in paths.items():
        if _STORED_NAME.fullmatch(name) and (content := _shrunk(path)):
            if (room := room - len(content)) < 0:
                return
            yield block(f"image-{name}", content)


def _shrunk(path: Path) -> bytes | None:
    try:
        image = Picture(original := path.read_bytes()).open()
    except (FileNotFoundError, BadInput):
        return None
    if _is_video_preview(original):
        return original
    image.thumbnail((_SIDE_PIXELS, _SIDE_PIXELS))
    image.info.clear()  # a comment in the original would be copied
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue()


def _is_video_preview(content: bytes) -> bool:
    """It is small already. A moving image of the user's passes too, if it has only pixels."""
    with Image.open(io.BytesIO(content)) as file:
        is_moving = file.format == "WEBP" and getattr(file, "is_animated", False)
        return (
            is_moving and len(content) <= PREVIEW_BYTES and not file.info.keys() & {"exif", "xmp"}
        )
