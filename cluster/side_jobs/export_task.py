"""The task of `export`, which writes a checkpoint as a folder in Hugging Face format."""

import signal
import sys
from pathlib import Path

from ...config.errors import Fatal
from ...config.schema import PIPELINE_INDEX
from ...protocol import files
from ...protocol.run.side import SideFolder
from .task import serve_side

_CONFIGS = ("config.json", "adapter_config.json", PIPELINE_INDEX)


def main(side: SideFolder, index: int, staging: str, merge: str, quantized: str) -> None:
    """Write the model into `staging`, a hidden folder within the output, and then move it up."""
    folder, out = Path(staging), Path(staging).parent
    if not folder.is_dir():
        raise Fatal(f"{out} is not shared with this node, or was removed or exported to since")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    names: list[str] = []
    try:
        from ...models.export import write_model

        for name in files.list_names(folder):  # left by a try that was killed
            files.remove(folder / name)
        write_model(side.run, side.checkpoint(index), folder, merge == "True", quantized == "True")
        # The config comes last, since no library takes the folder for a model without it.
        names = sorted(files.list_all(folder), key=lambda name: name in _CONFIGS)
        for name in names:
            files.rename(folder / name, out / name)
        files.sync_folder(out)
    except BaseException as error:
        for name in reversed(names):  # or `out` would be refused as not empty the next time
            files.remove(out / name)
        for name in files.list_names(folder):
            files.remove(folder / name)
        if files.is_disk_full(error):
            raise Fatal(f"there is no room left for {out}, on its disk or in its quota") from None
        raise
    files.remove(folder)


if __name__ == "__main__":
    serve_side(main)
