"""Single frames from long videos, which hold many episodes each."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...config.errors import BadInput
from ...models.vision.video import import_av, open_video

_MOST_IDLE = 64


class Footage:
    """Any thread may call it. Opening a file reads its whole index, so some stay open."""

    def __init__(self) -> None:
        self._idle: list[tuple[Path, Any, Any]] = []
        self._lock = threading.Lock()

    def frame(self, path: Path, seconds: float, fps: float) -> np.ndarray:
        """The one that is shown at that time, as [height, width, 3]. Raises BadInput without it."""
        av, margin = import_av(), 0.5 / fps
        try:
            with self._opened(path) as container:
                stream = container.streams.video[0]
                container.seek(int(max(0, seconds - margin) / stream.time_base), stream=stream)
                later = (each for each in container.decode(stream) if each.time > seconds - margin)
                if (found := next(later, None)) and found.time < seconds + margin:
                    return found.to_ndarray(format="rgb24")
        except (av.FFmpegError, OSError) as error:
            raise BadInput(f"cannot read the video {path}: {error.strerror}") from None
        raise BadInput(f"the video {path} has no frame at {seconds:.3f} s")

    def close(self, keep: int = 0) -> None:
        with self._lock:
            while len(self._idle) > keep:
                _, container, file = self._idle.pop(0)
                container.close()
                file.close()

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        with self._lock:
            place = next((i for i, each in enumerate(self._idle) if each[0] == path), None)
            entry = None if place is None else self._idle.pop(place)
        entry = entry or _open(path)
        try:
            yield entry[1]
        finally:
            with self._lock:
                self._idle.append(entry)
            self.close(keep=_MOST_IDLE)


def _open(path: Path) -> tuple[Path, Any, Any]:
    file = path.open("rb")
    try:
        if not (container := open_video(file)).streams.video:
            raise BadInput(f"{path} holds no video")
    except BaseException:
        file.close()
        raise
    container.streams.video[0].thread_count = 1  # more would only decode frames ahead
    return path, container, file
