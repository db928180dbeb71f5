"""Time the preparation of a LeRobot data set of a million frames, and the reading of random ones.

    python benchmarks/cpu/rows/demonstrations.py FOLDER

It has two cameras of 256 x 256 in AV1, as LeRobot encodes them, with 50,000 frames in each file.
Only one episode's video is encoded, and the files repeat it.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from slurmrl.api.login_node.preparation import prepare_in_child
from slurmrl.config.load import load_text
from slurmrl.data.robots.demonstrations import Demonstrations
from slurmrl.data.robots.rows import Frame
from slurmrl.data.robots.writing import RecordedEpisode, write_data_set
from slurmrl.data.store import Rows
from slurmrl.models.robots.new import write_small_flow

EPISODES, LENGTH, PER_FILE, FPS, SIDE = 4000, 250, 200, 10, 256
VECTORS = {"observation.state": (8,), "action": (7,)}
CAMERAS = dict.fromkeys(("observation.images.front", "observation.images.wrist"), (SIDE, SIDE, 3))
random = np.random.default_rng(0)


def write_video(path: Path) -> None:
    texture = random.integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(path, "w") as file:
        stream = file.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height = stream.width = SIDE
        frames = (av.VideoFrame.from_ndarray(np.roll(texture, i, 0)) for i in range(LENGTH))
        encoded = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for number, first in enumerate(encoded * PER_FILE):
            packet = av.Packet(bytes(first))
            packet.stream, packet.time_base = stream, first.time_base
            packet.pts, packet.dts, packet.is_keyframe = number, number, first.is_keyframe
            file.mux(packet)


def write(folder: Path) -> None:
    recorded = (
        {key: random.normal(size=(LENGTH, *shape)) for key, shape in VECTORS.items()}
        for _ in range(EPISODES)
    )
    statistics = write_data_set(folder / "data", (RecordedEpisode("go", r) for r in recorded), FPS)
    write_small_flow(folder / "policy", VECTORS | CAMERAS, statistics)
    write_video(folder / "video.mp4")
    info = json.loads((folder / "data/meta/info.json").read_text())
    table = pq.read_table(listing := folder / "data/meta/episodes/chunk-000/file-000.parquet")
    files, places = np.divmod(np.arange(EPISODES), PER_FILE)
    for key, shape in CAMERAS.items():
        info["features"][key] = {"dtype": "video", "shape": shape}
        columns = {"chunk_index": 0 * files, "file_index": files}
        for name, values in (columns | {"from_timestamp": places * LENGTH / FPS}).items():
            table = table.append_column(f"videos/{key}/{name}", pa.array(values))
        (videos := folder / "data/videos" / key / "chunk-000").mkdir(parents=True)
        for number in np.unique(files):
            os.link(folder / "video.mp4", videos / f"file-{number:03d}.mp4")
    pq.write_table(table, listing)
    (folder / "data/meta/info.json").write_text(json.dumps(info))


if __name__ == "__main__":
    if not (folder := Path(sys.argv[1]).absolute()).exists():
        write(folder)
    paths = f"model.path={folder}/policy", f"data.train={folder}/data"
    config = load_text("{algorithm: {name: sft}, data: {eval_fraction: 0.01}}", paths)
    with prepare_in_child(config) as prepared:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        size = sum(path.lstat().st_size for path in prepared.rows.iterdir())
        print(f"preparing: {used.ru_utime + used.ru_stime:.0f} CPU-seconds,", end=" ")
        print(f"{used.ru_maxrss / 1e6:.1f} GB of memory, {size / 1e9:.2f} GB besides the videos")
        rows, demonstrations = Rows(prepared.rows, "train"), Demonstrations(prepared.rows)
        began, batches = time.process_time(), random.integers(len(rows), size=(32, 64))
        for batch in batches.tolist():
            demonstrations.read([Frame.of(rows[index]) for index in batch], chunk=50)
        print(f"reading: {batches.size / (time.process_time() - began):.0f} rows a CPU-second")
