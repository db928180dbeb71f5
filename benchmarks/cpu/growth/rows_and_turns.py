"""Preparing data at ten times the rows and the turns, and the limits of data, configs and models.

    python benchmarks/cpu/growth/rows_and_turns.py [rows] [pages] [turns] [limits]

`check` and submission spend seconds on importing transformers, which would hide a square. So the
preparation is also measured alone.
"""

import csv
import gzip
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections import deque
from functools import partial
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "tests/support"))

import openpyxl
import pyarrow as pa
import tiny
from measure import command, finish, growth, refusal
from PIL import Image
from pyarrow import feather, parquet

from slurmrl.api.new_run import submit
from slurmrl.config.load import load_config
from slurmrl.config.schema import Source
from slurmrl.data.preparation.prepare import prepare
from slurmrl.data.readers.reading import read_rows
from slurmrl.models.files import hide_torch, load_tokenizer_and_config
from slurmrl.rewards.row_check import RewardCheck

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CHAT_MODELS = ("qwen2_5", "qwen3", "glm5")
SFT = ("algorithm.name=sft", "rewards=[]", "data.eval=null")
MIB = 1 << 20


def apart(function):
    """Call it in a fork, so that no later work finds its imports, or reuses its memory."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()


def make_models():
    """Tiny models with real chat templates, and one that takes images."""
    import tiny_chat
    from tokenizers import AddedToken

    tiny_chat.make_seeing_model(Path("seeing"))
    for name in CHAT_MODELS:
        template = (TEMPLATES / f"{name}.jinja").read_text()
        tokenizer, tags = tiny_chat.make_tokenizer(template), re.findall(r"<\|\w+\|>", template)
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(tags))])
        tiny.make_model(Path(name), vocab_size=len(tokenizer), max_position_embeddings=MIB)
        tokenizer.save_pretrained(name)


def write(name, rows):
    """Write the rows in the format that the name's ending gives, and return the override."""
    kind, rows = Path(name).suffix, list(rows)
    if kind == ".jsonl":
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == ".csv":
        with Path(name).open("w") as file:
            csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    elif kind == ".xlsx":
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for cells in (rows[0], *map(dict.values, rows)):
            sheet.append(list(cells))
        book.save(name)
    elif kind == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), name)
    else:
        feather.write_feather(pa.Table.from_pylist(rows), name, "uncompressed")
    return f"data.train={name}"


def checking(*overrides):
    return command("check", "config.yaml", *overrides)


def submitting(*overrides):
    """A local run is created whole, but does not start, since nothing polls it."""
    shutil.rmtree("run", ignore_errors=True)
    return lambda: submit(load_config(Path("config.yaml"), overrides))


def preparing(*overrides):
    config = load_config(Path("config.yaml"), overrides)
    return partial(prepare, config, Path(config.model.path), Path("prepared"), RewardCheck)


def reading(name):
    return lambda: deque(read_rows(Source(os.path.abspath(name)), "", True, {"prompt"}), maxlen=0)


def on_rows(work, kind, count):
    rows = ({"prompt": f"say {n} and then {n * n}", "answer": str(n)} for n in range(count))
    return work(write(f"rows.{kind}", rows), "data.eval_fraction=0.01", "data.eval=null")


def on_files(count):
    Path(folder := f"files{count}").mkdir()
    for n in range(count):
        write(f"{folder}/train-{n:05}.jsonl", [{"prompt": f"say {n}", "answer": "1"}])
    return preparing(f"data.train={folder}")


def on_large_rows(rows_a_page, count):
    """Rows of 8 MB. Left to itself, pyarrow puts up to 1,024 rows into one page."""

    def make():
        texts = pa.array((f"{n} {'x' * 8_000_000}" for n in range(count)), pa.large_string())
        parquet.write_table(pa.table({"prompt": texts}), "a.parquet", write_batch_size=rows_a_page)

    apart(make)
    return reading("a.parquet")


def measure_rows():
    for kind, count in (("jsonl", 5000), ("csv", 3000), ("parquet", 3000), ("arrow", 3000)):
        growth(f"preparing rows of {kind}", count, partial(on_rows, preparing, kind))
    growth("preparing rows of xlsx", 1000, partial(on_rows, preparing, "xlsx"))
    growth("preparing files", 300, on_files)
    growth("`check` of rows", 3000, partial(on_rows, checking, "jsonl"))
    growth("submitting rows", 3000, partial(on_rows, submitting, "jsonl"))


def measure_pages():
    growth("reading Parquet with a page for each row of 8 MB", 20, partial(on_large_rows, 1))
    growth("reading Parquet with one page for all rows of 8 MB", 20, partial(on_large_rows, 1024))


def talk(turns, calls=0):
    """A conversation in which each question is answered after so many calls of a tool."""
    messages = []
    for n in range(turns // 2):
        if n % (calls + 1) == 0:
            messages.append({"role": "user", "content": f"question {n}"})
        else:
            call = {"type": "function", "function": {"name": "f", "arguments": {"n": n}}}
            messages[-1]["tool_calls"] = [call]
            messages.append({"role": "tool", "content": f"result {n}"})
        messages.append({"role": "assistant", "content": f"<think>hm</think>{n}"})
    return messages


def on_turns(work, model, calls, turns, *overrides):
    rows = write("talk.jsonl", [{"messages": talk(turns, calls)}])
    return work(rows, f"model.path={model}", *SFT, *overrides)


def measure_turns():
    for model in CHAT_MODELS:
        for kind, calls in (("a chat", 0), ("an agent", 9)):
            work = partial(on_turns, preparing, model, calls)
            growth(f"preparing the turns of {kind} with {model}", 200, work)
    growth("`check` of turns with qwen3", 200, partial(on_turns, checking, "qwen3", 0))
    growth("submitting turns with qwen3", 200, partial(on_turns, submitting, "qwen3", 0))


def endless(name, start, more):
    """Two gigabytes, once unpacked."""
    chunk = gzip.compress(more * (MIB // len(more)))
    Path(name).write_bytes(gzip.compress(start) + chunk * 2048)
    return checking(f"data.train={name}")


def of_row(name, *overrides, **columns):
    return checking(write(name, [{"prompt": "a"} | columns]), *overrides)


def of_sheet(xml):
    write("sound.xlsx", [{"prompt": "a"}])
    with (
        zipfile.ZipFile("sound.xlsx") as old,
        zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</sheetData>", xml + b"</sheetData>"))
    return checking("data.train=a.xlsx")


def of_card(text):
    Path("set").mkdir(exist_ok=True)
    Path("set/README.md").write_text(f"---\nconfigs:\n{text}\n---\n")
    write("set/train.jsonl", [{"prompt": "a"}])
    return checking("data.train=set")


def of_images(side, count=1, padding=0):
    Image.new("1", (side, side)).save("a.png")
    os.truncate("a.png", os.path.getsize("a.png") + padding)
    overrides = ("model.path=seeing", "data.image_key=images", "data.eval=null")
    return of_row("a.jsonl", *overrides, images=["a.png"] * count)


def of_config(text):
    Path("large.yaml").write_text(text)
    return command("check", "large.yaml")


def of_model():
    os.truncate(shutil.copytree("qwen3", Path("large")) / "config.json", 2000 * MIB)
    return checking("model.path=large")


def of_code():
    Path("large.py").write_text("#" * 17 * MIB + "\n" + tiny.REWARDS)
    return submitting("rewards.0.fn=large.py:vowels")


def measure_limits():
    aliases = "a0: &a0 [x]\n" + "".join(
        f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)
    )
    doubling = [f"cluster.env.A{i + 1}=" + f"${{.A{i}}}" * 9 for i in range(20)]
    wide = dict.fromkeys(map(str, range(20_000)), "a")
    varied = [{"prompt": "a", str(n): 1} for n in range(2000)]
    sweeps = [f"--sweep={key}=1,2,3,4,5,6" for key in ("seed", "name", "lora.rank", "trainer.lr")]
    short = "data.max_prompt_tokens=32768"
    for name, says, make in (
        ("a long config", "1 MiB", lambda: of_config("# a comment\n" * 10 * MIB)),
        ("many values", "10,000 values", lambda: of_config(f"a: [{'1,' * 400_000}]")),
        ("aliases", "10,000 values", lambda: of_config(aliases)),
        ("a deep config", "32 levels", lambda: of_config("a: " + "[" * 99_999)),
        ("many references", "500 times", lambda: checking("name=" + "${seed}" * 10_000)),
        ("growing references", "1 MiB", lambda: checking("cluster.env.A0=x", *doubling)),
        ("a large number", "64 bits", lambda: checking(f"seed={2**64}")),
        ("many nodes", "16,384", lambda: checking("trainer.nodes=1000000000")),
        ("a large sweep", "1,000 runs", lambda: command("config.yaml", *sweeps)),
        ("a long row of JSON", "16 MiB", lambda: endless("a.jsonl.gz", b'{"prompt": "', b"x")),
        ("a row of many values", "16 MiB", lambda: endless("a.jsonl.gz", b'{"a": [', b"[],")),
        ("a long row of CSV", "16 MiB", lambda: endless("a.csv.gz", b"prompt\n", b"x")),
        ("a long row of Parquet", "16 MiB", lambda: of_row("a.parquet", b="x" * 200 * MIB)),
        ("a long row of Arrow", "16 MiB", lambda: of_row("a.arrow", b="x" * 200 * MIB)),
        ("a deep row", "32 levels", lambda: endless("a.jsonl.gz", b'{"prompt": ', b"[")),
        ("a wide row of JSON", "1,024 columns", lambda: of_row("a.jsonl", **wide)),
        ("a wide row of CSV", "1,024 columns", lambda: of_row("a.csv", **wide)),
        ("a wide row of Parquet", "1,024 columns", lambda: of_row("a.parquet", **wide)),
        ("many columns in all", "1,024 different", lambda: checking(write("a.jsonl", varied))),
        ("a packed Parquet file", "100 times", lambda: endless("a.parquet.gz", b"", b"x")),
        ("a packed sheet", "100 times", lambda: of_sheet(b" " * 100 * MIB)),
        ("a long sheet", "1,048,576 rows", lambda: of_sheet(b'<row r="999999999"/>')),
        ("a long card", "4 MiB", lambda: of_card("# a comment\n" * MIB)),
        ("a card's aliases", "4 MiB", lambda: of_card(aliases)),
        ("a long filled template", "32 MiB",
         lambda: of_row("a.jsonl", "data.prompt_template=" + "a {b}" * 9999, b="x" * MIB)),
        ("a long prompt", "=32768", lambda: of_row("a.jsonl", short, prompt="x" * 15 * MIB)),
        ("many turns", "20,000 turns", lambda: on_turns(checking, "qwen3", 0, 200_000)),
        ("a long conversation", "=32768", lambda: on_turns(checking, "qwen3", 0, 20_000, short)),
        ("a conversation's tokens", "67,108,864", lambda: on_turns(checking, "qwen3", 0, 20_000)),
        ("a large image", "16 MiB", lambda: of_images(8, padding=2000 * MIB)),
        ("an image's pixels", "67,108,864 pixels", lambda: of_images(9000)),
        ("many images", "1,024 images", lambda: of_images(8, 100_000)),
        ("large images", "512 MiB", lambda: of_images(8, 1000, 15 * MIB)),
        ("a model's settings", "64 MiB", of_model),
        ("a large module", "16 MiB", of_code),
    ):  # fmt: skip
        refusal(name, make, says)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        apart(make_models)
        hide_torch()
        load_tokenizer_and_config(Path("qwen3"))
        tiny.make_project(Path(), Path("qwen2_5").absolute())
        Path("prepared").mkdir()
        parts = {
            "rows": measure_rows,
            "pages": measure_pages,
            "turns": measure_turns,
            "limits": measure_limits,
        }
        for part in sys.argv[1:] or parts:
            parts[part]()
    finish()
