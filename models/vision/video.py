"""Videos. Submission chooses the frames to show, and a run stores only those, as one `Picture`.

So only the login node needs a decoder, and workers and ranks cannot differ in what they decode.
"""

import io
import json
import math
import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from ...config.errors import BadInput, suggest
from ...config.limits import (
    IMAGE_PIXELS,
    ROW_IMAGE_BYTES,
    VIDEO_FILE_FRAMES,
    VIDEO_FRAMES,
    VIDEO_PIXELS,
)
from ..images import Picture, as_picture, local_path
from .preprocessor import Settings, Size

_INDEX = "video.json"
# No playlist is among them, which could name other files or URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,flv,ogg"
_ROW_SETTINGS = ("fps", "num_frames", "min_frames", "max_frames", "min_pixels", "max_pixels")
_SOURCES = ("video", "bytes", "path", "url")
_LIST_RATE = 2


class FrameChoice(Protocol):
    """Which frames of a video a model takes, and how large. `VideoPreprocessor` explains it."""

    @property
    def resample(self) -> int: ...

    def choose_frames(self, total: int, rate: float, settings: Settings) -> Any: ...

    def frame_size(self, size: Size, count: int, settings: Settings) -> Size: ...


@dataclass(frozen=True)
class Video:
    """The frames that the model is shown."""

    frames: list[Picture]
    times: list[float]
    """In seconds."""
    rate: float
    """How many of them there are to a second."""
    size: Size
    """At which they are shown."""

    def open(self, resample: int) -> list[Any]:
        return [frame.open().resize(self.size, int(resample)) for frame in self.frames]

    def to_picture(self, files: tuple[Path, ...]) -> Picture:
        """A zip of the frames. It has no dates, so that equal videos get the same name."""
        names = [f"{index:04d}-{frame.name}" for index, frame in enumerate(self.frames)]
        index = {"frames": names, "times": self.times, "rate": self.rate, "size": self.size}
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(index))
            for name, frame in zip(names, self.frames, strict=True):
                archive.writestr(zipfile.ZipInfo(name), frame.content)
        return Picture(file.getvalue(), files)

    @classmethod
    def of(cls, picture: Picture) -> "Video":
        with zipfile.ZipFile(io.BytesIO(picture.content)) as archive:
            index = json.loads(archive.read(_INDEX))
            frames = [Picture(archive.read(name)) for name in index["frames"]]
        return cls(frames, index["times"], index["rate"], tuple(index["size"]))


@dataclass(frozen=True)
class VideoSource:
    """A video as a row gives it, not yet decoded."""

    content: Path | bytes | tuple[Picture, ...]
    """A file, its bytes, or frames."""
    settings: tuple[tuple[str, Any], ...]
    """The row's own, which come before the run's."""

    @property
    def key(self) -> Any:
        """Tells it from others, without holding its content."""
        if isinstance(self.content, tuple):
            return tuple(frame.name for frame in self.content), self.settings
        if isinstance(self.content, bytes):
            return xxhash.xxh3_128_digest(self.content), self.settings
        return self.content, self.settings

    def sample(self, choice: FrameChoice, settings: Settings) -> Picture:
        """Chooses the frames, as the model's processor would with these settings."""
        settings = overridden(settings, dict(self.settings))
        if isinstance(self.content, tuple):
            files = tuple(file for frame in self.content for file in frame.files)
            return _of_frames(self.content, choice, settings).to_picture(files)
        if isinstance(self.content, bytes):
            return _of_file(io.BytesIO(self.content), choice, settings).to_picture(())
        try:
            with self.content.open("rb") as file:
                return _of_file(file, choice, settings).to_picture((self.content,))
        except (OSError, BadInput) as error:
            raise BadInput(f"{self.content}: {getattr(error, 'strerror', None) or error}") from None


def as_video(value: Any, folder: Path) -> VideoSource:
    """Takes a path, bytes, a list of frames, or a dict with one of those and the row's settings."""
    given: Settings = {}
    while isinstance(value, dict):
        given |= {k: v for k, v in value.items() if v is not None and k not in (*_SOURCES, "type")}
        value = next((value[key] for key in _SOURCES if value.get(key) is not None), None)
    given = {"num_frames" if name == "nframes" else name: v for name, v in given.items()}
    check_settings(given, _ROW_SETTINGS, "a video")
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4:
        value = tuple(_frames(value, folder))
    elif isinstance(value, str | os.PathLike):
        value = local_path(value, folder, "a video")
        if not os.path.isfile(value):
            raise BadInput(f"there is no video file {str(value)!r:.300}")
    elif not isinstance(value, bytes):
        raise BadInput(f"this is no video: {value!r:.80}")
    return VideoSource(value, tuple(given.items()))


def check_settings(given: Settings, known: Any, whose: str) -> None:
    for name, value in given.items():
        if name not in known:
            raise BadInput(f"{whose} has no setting {name!r}. {suggest(name, list(known))}")
        numbers = [value]
        if name == "size":
            edges = value if isinstance(value, dict) else {}
            numbers = [edges.get("shortest_edge"), edges.get("longest_edge")]
        if not all(type(number) in (int, float) and 0 < number < 1e12 for number in numbers):
            what = (
                "have a positive shortest_edge and longest_edge"
                if name == "size"
                else "be positive"
            )
            raise BadInput(f"{whose}: {name} must {what}, and is {value!r:.80}")
        if name.endswith("_frames") and not 1 <= value <= VIDEO_FRAMES:
            raise BadInput(f"{whose}: {name} must be from 1 to the limit of {VIDEO_FRAMES:,}")
    if "fps" in given and "num_frames" in given:
        raise BadInput(f"{whose} may have fps or num_frames, but not both")


def overridden(settings: Settings, given: Settings) -> Settings:
    """Frames are chosen by `fps` or by `num_frames`, so that either one replaces both."""
    if given.get("fps") or given.get("num_frames"):
        settings = settings | {"fps": None, "num_frames": None}
    return settings | given


def _frames(values: Any, folder: Path) -> Iterator[Picture]:
    if not 0 < len(values) <= VIDEO_FILE_FRAMES:
        raise BadInput(f"a video must have from 1 to {VIDEO_FILE_FRAMES:,} frames")
    size = 0
    for value in values:
        yield (frame := as_picture(value, folder))
        if (size := size + len(frame.content)) > ROW_IMAGE_BYTES:
            raise BadInput(f"a video's frames are larger than {ROW_IMAGE_BYTES >> 20} MiB")


def _of_frames(frames: tuple[Picture, ...], choice: FrameChoice, settings: Settings) -> Video:
    """Someone has chosen these already, so all are shown, unless they are too many."""
    rate, indices = settings["fps"] or _LIST_RATE, list(range(len(frames)))
    if len(frames) > (settings["num_frames"] or settings.get("max_frames") or math.inf):
        indices = choice.choose_frames(len(frames), rate, settings).tolist()
    size = _shown_size(frames[0].open().size, len(indices), choice, settings)
    for index in indices[1:]:
        frames[index].open()  # so that a damaged one is found now
    times = [index / rate for index in indices]
    return Video([frames[i] for i in indices], times, len(indices) / len(frames) * rate, size)


def _of_file(file: BinaryIO, choice: FrameChoice, settings: Settings) -> Video:
    """The frames are resized and kept as JPEG, which takes a sixth of the room of a PNG."""
    av, frames, size = import_av(), list[Picture](), None
    try:
        total, rate = _measure(file)
        indices = choice.choose_frames(total, rate, settings).tolist()
        for image in _decode(file, indices, total):
            size = size or _shown_size(image.size, len(indices), choice, settings)
            shown = image.resize(size, int(choice.resample))
            shown.save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling=0)
            frames.append(Picture(encoded.getvalue()))
    except av.FFmpegError as error:
        kinds = "MP4, MOV, WebM, MKV, AVI, GIF, MPEG, FLV, Ogg"
        raise BadInput(f"the video is damaged, or is none of {kinds}: {error.strerror}") from None
    assert size
    return Video(frames, [index / rate for index in indices], len(indices) / total * rate, size)


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise BadInput(
            "reading a video file needs av, which slurmrl's extra `video` installs"
        ) from None
    return av


def open_video(file: BinaryIO) -> Any:
    """As a plain container, and never as a playlist that names other files."""
    av = import_av()
    file.seek(0)
    # Older versions refuse a file whose title is not in UTF-8, and newer ones lack this argument.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(file, "r", options={"format_whitelist": _CONTAINERS}, **lenient)


def _measure(file: BinaryIO) -> tuple[int, float]:
    """Counts a file's frames, which not every header does, and returns them with their rate."""
    with open_video(file) as container:
        if not container.streams.video:
            raise BadInput("the file has no video in it")
        stream, is_shown = container.streams.video[0], Counter[bool]()
        codec = stream.codec_context
        if codec is None:
            raise BadInput("the video's codec is unknown")
        if codec.width * codec.height > IMAGE_PIXELS:
            raise BadInput(f"a frame of the video has more than {IMAGE_PIXELS:,} pixels")
        for packet in container.demux(stream):
            is_shown[not packet.is_discard] += bool(packet.size)
            if is_shown.total() > VIDEO_FILE_FRAMES:
                raise BadInput(f"the video has more than {VIDEO_FILE_FRAMES:,} frames")
        rate = stream.average_rate or stream.guessed_rate
        if not rate or not is_shown[True] or _is_cut_short(is_shown.total(), stream.frames):
            raise BadInput("the video is damaged, or cut short")
        return is_shown[True], float(rate)


def _decode(file: BinaryIO, indices: list[int], total: int) -> Iterator[Any]:
    """Yields the frames with these indices, upright, as PIL images."""
    wanted, count, frame = Counter(indices), 0, None
    with open_video(file) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for count, frame in enumerate(container.decode(video=0), 1):
            if repeats := wanted.pop(count - 1, 0):
                yield from [_upright(frame)] * repeats
            if not wanted:
                return
        if frame is None or _is_cut_short(count, total):
            raise BadInput("the video is damaged, or cut short")
        yield from [_upright(frame)] * wanted.total()


def _is_cut_short(found: int, expected: int) -> bool:
    """A sound file may lack a few frames, such as those that refer to some before its start."""
    return found < 0.9 * expected


def _upright(frame: Any) -> Any:
    return frame.to_image().rotate(frame.rotation, expand=True)


def _shown_size(size: Size, count: int, choice: FrameChoice, settings: Settings) -> Size:
    try:
        shown = choice.frame_size(size, count, settings)
    except ValueError as error:
        raise BadInput(f"cannot process a video of {size}: {error}") from None
    if count > VIDEO_FRAMES or count * math.prod(shown) > VIDEO_PIXELS:
        raise BadInput(
            f"the video would be shown as {count:,} frames of {shown}, and the limit is "
            f"{VIDEO_FRAMES:,} frames with {VIDEO_PIXELS:,} pixels in all. Set data.video_args."
        )
    return shown
