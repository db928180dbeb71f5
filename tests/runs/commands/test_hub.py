"""Models by name: from the hub, from mirrors that list nothing, and from caches alone."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import tiny
from harness import Project
from safetensors.numpy import save
from servers import Server
from tiny_robots import make_policy

from slurmrl.config.errors import BadInput
from slurmrl.models.files import check_model_path, freeze_model, load_tokenizer_and_config

NAME = "lab/model"
SHARDS = ["model-00001-of-00002.safetensors", "oddly-named.safetensors"]
INDEX = "model.safetensors.index.json"
SMALL = dict.fromkeys([
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "vocab.txt",
    "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json",
    "chat_template.jinja", "chat_template.json", "processor_config.json",
    "preprocessor_config.json",
], b"{}")  # fmt: skip
SHARDED = {
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    **{shard: shard.encode() for shard in SHARDS},
}
UNUSED = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"-")
ABSENT = (404, b"", {"X-Error-Code": "EntryNotFound"})
GATED = (401, b"", {"X-Error-Code": "GatedRepo"})
# The hub's client reads its settings as it is imported, so each call has a process of its own.
LOCATE = """
import sys
from slurmrl.config.errors import BadInput
from slurmrl.models.files import locate_model

try:
    print(locate_model(sys.argv[1], "some.key", weights=sys.argv[2] == "True"))
except BadInput as error:
    print(error)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


class Hub(Server):
    """Serves one model's main branch. A file is its bytes, or the answer that refuses it."""

    def __init__(self, cache):
        super().__init__(self._answer)
        self.files, self.commit = SMALL | SHARDED | UNUSED, "1" * 40
        self.absent, self.listing_refusal = ABSENT, None
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
        self.env |= {"HF_HUB_CACHE": str(cache / "hub"), "HF_TOKEN": "", "no_proxy": "127.0.0.1"}

    def _answer(self, request):
        before, found, rest = unquote(urlsplit(request.path).path).partition(f"/{NAME}/")
        if not found:
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        if before == "/api/models":
            entries = [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in self.files]
            return self.listing_refusal or ((200, entries) if rest == "tree/main" else ABSENT)
        content = self.files.get(rest.removeprefix("resolve/main/"), self.absent)
        if not isinstance(content, bytes):
            return content
        tag = hashlib.sha1(content).hexdigest()
        return 200, content, {"ETag": tag, "X-Repo-Commit": self.commit}

    def python(self, *arguments):
        command = [sys.executable, "-c", *arguments]
        return subprocess.check_output(command, env=os.environ | self.env, text=True).strip()

    def locate(self, name=NAME, weights=True):
        """The folder, or the message of the BadInput."""
        return self.python(LOCATE, name, str(weights))

    def downloads(self):
        return {r.path.partition("/resolve/main/")[2] for r in self.requests if r.command == "GET"}

    def cut_off(self, how):
        if how == "offline":
            self.env["HF_HUB_OFFLINE"] = "1"
        else:
            self.answer = {"hanging up": lambda _: None, "failing": lambda _: (503, b"")}[how]
        self.requests.clear()


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "cache") as hub:
        yield hub


def contents(folder):
    assert os.path.isdir(folder), folder
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    "refusal", [ABSENT, (404, b""), (403, b"")], ids=["as the hub", "bare 404", "bare 403"]
)
def test_a_mirror_that_lists_nothing_gives_all_that_is_needed_and_no_more(hub, refusal):
    hub.absent = hub.listing_refusal = refusal
    assert contents(hub.locate()) == SMALL | SHARDED


def test_a_listing_adds_chat_templates_and_unusual_files(hub):
    more = {"additional_chat_templates/tool_use.jinja": b"tools", "own.tiktoken": b"ranks"}
    hub.files |= more
    assert contents(hub.locate()) == SMALL | SHARDED | more


def test_one_file_of_weights_is_preferred_to_shards(hub):
    hub.files["model.safetensors"] = b"whole"
    assert contents(hub.locate())["model.safetensors"] == b"whole"
    assert not hub.downloads() & set(SHARDS)


def test_an_adapter_is_found_by_name_and_leads_to_its_model(hub, model):
    code = """
import sys
from slurmrl.api.login_node.initial_adapter import with_base_model
from slurmrl.config.schema import Config, Model

config = with_base_model(Config(model=Model(sys.argv[1])))
print(config.model.path, config.lora.path)
"""
    assert hub.python(code, NAME) == f"{NAME} None"
    settings = {"r": 1, "lora_alpha": 1, "base_model_name_or_path": str(model)}
    hub.files = {"adapter_config.json": json.dumps(settings).encode(), "tokenizer.json": b"{}"}
    hub.files["adapter_model.safetensors"] = save({"q.lora_A.weight": np.ones((1, 1))})
    assert hub.python(code, NAME) == f"{model} {NAME}" and hub.downloads() >= hub.files.keys()
    hub.cut_off("offline")
    assert hub.python(code, NAME) == f"{model} {NAME}"


def test_only_a_new_revision_is_downloaded_again(hub):
    first = hub.locate()
    hub.requests.clear()
    assert hub.locate() == first and not hub.downloads() & hub.files.keys()
    hub.commit, hub.files[SHARDS[0]] = "2" * 40, b"newer"
    assert contents(hub.locate()) == SMALL | SHARDED | {SHARDS[0]: b"newer"}


def test_a_tokenizer_comes_without_weights_and_then_without_the_hub(hub):
    folder = hub.locate(weights=False)
    assert SMALL.keys() <= contents(folder).keys() <= {*SMALL, INDEX}
    hub.cut_off("failing")
    assert hub.locate(weights=False) == folder and hub.requests == []
    assert "lacks model-00001-of-00002.safetensors, and the download from" in hub.locate()


def test_a_tokenizer_of_bytes_needs_no_vocabulary(hub):
    settings = b'{"tokenizer_class": "ByT5Tokenizer"}'
    hub.files = {"config.json": b"{}", "tokenizer_config.json": settings, **SHARDED}
    assert contents(hub.locate()) == hub.files


@pytest.mark.parametrize("how", ["offline", "hanging up", "failing"])
def test_without_the_hub_a_cache_needs_only_what_a_run_needs(hub, how):
    folder = Path(hub.locate())
    for name in SMALL.keys() - {"config.json", "tokenizer.json"}:
        (folder / name).unlink()
    hub.cut_off(how)
    assert hub.locate() == str(folder)
    assert len(hub.requests) <= 1  # Retrying for each absent file would take minutes.
    cause = (
        "HF_HUB_OFFLINE forbids" if how == "offline" else f"the download from the hub at {hub.url}"
    )
    for name, words in [(SHARDS[1], SHARDS[1]), ("tokenizer.json", "a tokenizer")]:
        (folder / name).unlink()
        assert f"some.key: the cache of {NAME!r} lacks {words}, and {cause}" in hub.locate()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lab/other", {}, "has no such model. If it is private"),
        ("not/a/name", {}, "is neither a folder nor a name on the hub"),
        (NAME, {"config.json": (404, b"")}, "has no such model"),
        (NAME, {"config.json": ABSENT}, "has no config.json for it"),
        (NAME, {"config.json": GATED}, "is gated"),
        (NAME, {SHARDS[0]: GATED}, "is gated"),
        (NAME, {SHARDS[1]: ABSENT}, f"but without {SHARDS[1]}"),
        (NAME, {INDEX: ABSENT}, "but without weights in safetensors"),
        (NAME, {INDEX: b"[]"}, "but without weights in safetensors"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, name, changes, message):
    hub.files |= changes
    told = hub.locate(name)
    assert told.startswith("some.key: ") and repr(name) in told and message in told


def test_a_template_that_fails_to_come_is_not_taken_for_absent(hub):
    hub.files["chat_template.jinja"] = (507, b"")
    assert "507" in hub.locate(weights=False)
    hub.files |= SMALL
    assert "chat_template.jinja" in contents(hub.locate(weights=False))


def test_a_cache_that_transformers_filled_is_enough(hub, model):
    hub.files = contents(model) | {"notes.txt": b"for people"}
    load = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({NAME!r}), AutoModelForCausalLM.from_pretrained({NAME!r})
"""
    hub.python(load)
    hub.cut_off("offline")
    assert contents(hub.locate()) == contents(model)


def test_every_chat_template_survives_freezing(model, tmp_path):
    source, tokenizer = shutil.copytree(model, tmp_path / "source"), tiny.make_tokenizer()
    tokenizer.chat_template = templates = {"default": tiny.TEMPLATE, "tool_use": "outils à part"}
    tokenizer.save_pretrained(source)
    assert (source / "additional_chat_templates/tool_use.jinja").exists()
    freeze_model(source, frozen := tmp_path / "frozen")
    assert load_tokenizer_and_config(frozen)[0].chat_template == templates
    assert all(path.is_file() for path in frozen.iterdir())  # Each version copies only files.


def test_a_folder_that_lacks_a_shard_is_refused(tmp_path):
    for name in ("config.json", INDEX, SHARDS[0]):
        (tmp_path / name).write_bytes((SMALL | SHARDED)[name])
    with pytest.raises(BadInput, match=rf"some\.key: .* lacks {SHARDS[1]}"):
        check_model_path(str(tmp_path), "some.key")


ROLES = {
    "model.path": ["model.path={}"],
    "rewards.0.args.path": ["rewards=[reward_model]", "rewards.0.args.path={}"],
    "distill.teachers.0.path": ["algorithm.name=distill", "distill.teachers=[{{path: {}}}]"],
}


@pytest.mark.parametrize("key", ROLES)
def test_each_kind_of_model_comes_from_a_mirror_or_is_named_by_its_key(hub, project, model, key):
    if key.startswith("rewards"):
        model = tiny.make_reward_model(project.folder / "scorer", model)
    hub.files, hub.absent, hub.listing_refusal = contents(model), (404, b""), (404, b"")
    project.env |= hub.env
    missing = [each.format("lab/other") for each in ROLES[key]]
    told = project.call("config.yaml", *missing, expect=2).stderr
    assert f"{key}: 'lab/other' is not a folder" in told and "has no such model" in told
    project.call("check", "config.yaml", *(each.format(NAME) for each in ROLES[key]))
    assert "model.safetensors" in hub.downloads()


@pytest.mark.full
def test_a_pipeline_comes_without_its_duplicates_and_no_weights_before_it_is_checked(hub, tmp_path):
    from tiny_diffusion import make_pipeline

    needed = contents(make_pipeline(tmp_path / "sd3"))
    encoder = "text_encoder_3/"
    needed[encoder + SHARDS[0]] = needed.pop(f"{encoder}model.safetensors")
    needed[encoder + INDEX] = json.dumps({"metadata": {}, "weight_map": {"a": SHARDS[0]}}).encode()
    duplicates = "sd3.safetensors", "text_encoder/model.fp16.safetensors", "text_encoders/t5.json"
    hub.files, hub.listing_refusal = needed | dict.fromkeys(duplicates, b"-"), ABSENT
    (tmp_path / "train.jsonl").write_text('{"prompt": "say"}')
    (tmp_path / "rewards.py").write_text("def flat(images): return [0.0] * len(images)")
    (tmp_path / "config.yaml").write_text(
        f"{{model: {{path: {NAME}}}, data: {{train: train.jsonl}}, algorithm: {{name: flow_grpo}},"
        " rewards: [{fn: 'rewards.py:flat'}], cluster: {backend: local, gpus_per_node: 0}}"
    )
    project, size = Project(tmp_path, env=hub.env), ["diffusion.height=8", "diffusion.width=8"]
    assert "at most 64" in project.call("check", "config.yaml", expect=2).stderr
    assert not any(name.endswith(".safetensors") for name in hub.downloads())
    project.call("check", "config.yaml", *size)
    (folder,) = tmp_path.glob("cache/hub/*/snapshots/*")
    assert contents(folder) == needed

    project.env["HF_HUB_OFFLINE"] = "1"
    small = "trainer={steps: 1, prompts_per_step: 2}", "rollout.group_size=2", "lora.rank=2"
    project.call("config.yaml", *size, *small, "run_dir=run")
    assert project.status()["provenance"]["model"]["revision"] == hub.commit
    (folder / encoder / SHARDS[0]).unlink()
    refusal = project.call("check", "config.yaml", *size, expect=2).stderr
    assert f"lacks {encoder}{SHARDS[0]}, and HF_HUB_OFFLINE forbids" in refusal

    hub.files, hub.commit = contents(project.run.export), "2" * 40
    project.env["HF_HUB_OFFLINE"] = "0"
    project.call("check", "config.yaml", *size, "model.path=sd3", f"lora.path={NAME}")
    assert "pytorch_lora_weights.safetensors" in hub.downloads()


FETCH_POLICY = """
import sys
from pathlib import Path
from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config
from slurmrl.api.kinds.robot_model import locate_policy, policy_to_freeze
from slurmrl.models.robots import read_policy

try:
    given = read_policy(locate_policy(sys.argv[1], read_policy))
    print(policy_to_freeze(Config(), given, Path(sys.argv[2])).path)
except BadInput as error:
    print(error)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def test_a_robot_policy_comes_whole_from_a_mirror_and_then_from_the_cache(hub, tmp_path):
    hub.files = contents(make_policy(tmp_path / "policy", "smolvla"))
    hub.files.pop("backbone_config.json")
    settings = json.loads(hub.files["config.json"]) | {"vlm_model_name": str(tmp_path / "policy")}
    hub.files["config.json"], hub.listing_refusal = json.dumps(settings).encode(), (403, b"")
    wanted = hub.files | {"backbone_config.json": (tmp_path / "policy/config.json").read_bytes()}
    assert contents(Path(hub.python(FETCH_POLICY, NAME, tmp_path / "first"))) == wanted
    hub.cut_off("offline")
    assert contents(Path(hub.python(FETCH_POLICY, NAME, tmp_path / "second"))) == wanted


def test_an_older_robot_policy_gets_its_tokenizer_and_backbone_from_the_hub(hub, tmp_path):
    policy = make_policy(tmp_path / "policy", "smolvla", vlm_model_name=f"{NAME}@main")
    shutil.rmtree(policy / "tokenizer")
    (policy / "backbone_config.json").unlink()
    steps = policy / "policy_preprocessor.json"
    steps.write_text(steps.read_text().replace('_name": "tokenizer"', f'_name": "{NAME}"'))
    hub.files["config.json"] = GATED
    assert "the model is gated" in hub.python(FETCH_POLICY, policy, tmp_path / "first")
    hub.files["config.json"] = b'{"of": "the backbone"}'
    found = contents(Path(hub.python(FETCH_POLICY, policy, tmp_path / "second")))
    assert found["backbone_config.json"] == hub.files["config.json"]
    assert "tokenizer/tokenizer.json" in found and hub.downloads().isdisjoint(SHARDS)
