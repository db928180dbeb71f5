"""The samples' images, made small enough to lie in the page."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from ...config.errors import BadInput
from ...models.images import Picture
from .packing import block

MOST_IMAGE_BYTES, _SIDE_PIXELS = 32 << 20, 512
_STORED_NAME = re.compile(r"[0-9a-f]+\.[a-z]+")


def thumbnails(by_run: Iterable[list[Path]]) -> Iterator[bytes]:
    """Yield an element for each image until the limit is reached, taking the runs in turns.

    The page shows a note in place of any other image, such as a lost one, and of a video.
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
        image = Picture(path.read_bytes()).open()
    except (FileNotFoundError, BadInput):
        return None
    image.thumbnail((_SIDE_PIXELS, _SIDE_PIXELS))
    image.info.clear()  # a comment in the original would be copied
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue()
