"""Has LeRobot write small data sets, and record what it reads from them. It needs LeRobot's Python.

$LEROBOT_PYTHON make.py write FOLDER      the data sets av1, h264 and images
$LEROBOT_PYTHON make.py read DATA_SET     DATA_SET.npz, with every frame
"""

import sys
from pathlib import Path

import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CHUNK, FPS, SIDE = 4, 30, 32
TASKS = ["pick up the cube", "öffne die Schublade", "pick up the cube"]
CAMERAS = ["observation.images.front", "observation.images.wrist"]


def picture(count: int, camera: int) -> np.ndarray:
    """No two are alike, and each takes little room."""
    pixels = np.full((SIDE, SIDE + 16, 3), (40 + 12 * count, 200 * camera, 90), np.uint8)
    pixels[:, 2 * count : 2 * count + 8] = 255
    return pixels


def write(folder: Path, encoder: RGBEncoderConfig | None) -> None:
    """Its last episode is added later, and so goes into files of its own."""
    names = ["height", "width", "channels"]
    camera = {
        "dtype": "video" if encoder else "image",
        "shape": picture(0, 0).shape,
        "names": names,
    }
    features = {key: dict(camera) for key in CAMERAS} | {
        key: {"dtype": "float32", "shape": (size,), "names": None}
        for key, size in {"observation.state": 3, "observation.effort": 1, "action": 2}.items()
    }
    data = LeRobotDataset.create("test/set", FPS, features, folder, rgb_encoder=encoder)
    random, count = np.random.default_rng(0), 0
    for number, (task, length) in enumerate(zip(TASKS, (7, 3, 5), strict=True)):
        if number == 2:
            data.finalize()
            data = LeRobotDataset.resume("test/set", folder, rgb_encoder=encoder)
        for _ in range(length):
            frame = {key: picture(count, CAMERAS.index(key)) for key in CAMERAS}
            for key in sorted(features.keys() - frame.keys()):
                frame[key] = random.normal(size=features[key]["shape"]).astype(np.float32)
            data.add_frame(frame | {"task": task})
            count += 1
        data.save_episode(parallel_encoding=False)
    data.finalize()


def read(folder: Path) -> None:
    times = {"action": [step / FPS for step in range(CHUNK)]}
    data = LeRobotDataset("test/set", folder, delta_timestamps=times, video_backend="pyav")
    frames = [data[index] for index in range(len(data))]
    found = {key: np.array([np.asarray(frame[key]) for frame in frames]) for key in frames[0]}
    for key in data.meta.camera_keys:
        found[key] = np.round(255 * found[key].transpose(0, 2, 3, 1)).astype(np.uint8)
    np.savez_compressed(folder.with_suffix(".npz"), **found)


if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "read":
        read(path)
    else:
        h264 = RGBEncoderConfig(vcodec="h264", g=5)  # whose frames are stored out of order
        for name, encoder in {"av1": RGBEncoderConfig(), "h264": h264, "images": None}.items():
            write(path / name, encoder)
            read(path / name)
