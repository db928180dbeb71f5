"""What every family must do, small and random, in float32 on CPUs.

The table in docs/models.md is made from the same models, by scripts/families_table.py.
"""

import runpy
from dataclasses import replace

import pytest
import tiny
import torch
from harness import DELTAS, ROOT, Project
from plain import assert_same_loss_and_gradients, make_pair, make_trees
from published import IN_CI, MODELS, UNLISTED, auto_class, make_published
from published.layouts import read_tensors, unpacked

from slurmrl.models.families import FAMILIES

RL = ["trainer.steps=2", "rollout.max_staleness=0", "rollout.temperature=0.7", "data.eval=null"]
SFT = ["algorithm.name=sft", "rewards=[]", "trainer.steps=3", "trainer.lr=2e-3"]
LEANEST = ["trainer.cpu_ranks=2", "trainer.zero_stage=3", "trainer.activation_checkpointing=true"]
TEXT = torch.randint(12, 100, (4, 24), generator=torch.Generator().manual_seed(0))


def usually(chosen):
    """All models, of which only the chosen run without `-m full`."""
    return [pytest.param(name, marks=() if name in chosen else pytest.mark.full) for name in MODELS]


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    """A policy as the trainer runs it, and the same weights as transformers does."""
    policy, plain = make_pair(tmp_path_factory.mktemp("pair"), request.param)
    assert policy.packs == (request.param not in UNLISTED)
    return policy, plain


def test_packed_and_plain_gradients_agree(pair):
    assert_same_loss_and_gradients(*pair, make_trees(1, 5))


@torch.no_grad()
def test_changing_a_sequence_leaves_its_neighbours_alone(pair):
    first, middle, last = make_trees(7, 3)
    kept = last.completions[0]

    def shifted(completion):
        return replace(completion, token_ids=completion.token_ids + 1)

    other = replace(middle, prompt_ids=middle.prompt_ids + 1)
    batches = [
        [first, middle, replace(last, completions=[kept, kept, kept])],
        [first, other, replace(last, completions=[shifted(kept), kept, shifted(kept)])],
    ]
    sizes = [sum(len(each.token_ids) for each in tree.completions) for tree in (first, middle)]
    before, after = (pair[0](batch).split(sizes + [len(kept.token_ids)] * 3) for batch in batches)
    moved = [(old - new).abs().max() > 1e-5 for old, new in zip(before, after, strict=True)]
    assert moved == [False, True, True, False, True]


def train(folder, name, *options):
    """Returns the project of a finished run, which has had no reason to fall back."""
    project = Project(tiny.make_project(folder, make_published(folder / "source", name)))
    project.call("config.yaml", *options)
    logs = project.call("logs", "run").stdout
    assert "packing is wrong" not in logs, logs
    return project


def load(name, folder):
    model, report = auto_class(name).from_pretrained(
        folder, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@torch.no_grad()
def distance(one, other):
    """The mean difference between two models' log-probs, as `logprob_gap` measures it."""
    first, second = (model(input_ids=TEXT).logits.log_softmax(2) for model in (one, other))
    return (first - second).abs().mean().item()


def assert_is_the_source_trained(project, name, export):
    """Returns the export and the source, as transformers loads them."""
    source = unpacked(project.folder / "source")
    layouts = [
        {n: (t.shape, t.dtype) for n, t in read_tensors(f).items()} for f in (export, source)
    ]
    assert layouts[0] == layouts[1]
    small = {path.name for path in source.iterdir() if "safetensors" not in path.name}
    assert small <= {path.name for path in export.iterdir()}
    return load(name, export), load(name, source)


def assert_adapter_loads_and_merges(project, name):
    from peft import PeftModel

    project.call("export", "run", "merged", "--merge")
    merged, source = assert_is_the_source_trained(project, name, project.folder / "merged")
    adapted = PeftModel.from_pretrained(
        load(name, unpacked(project.folder / "source")), project.run.export
    )
    assert distance(source, adapted) > 1e-3
    weights = (each.bfloat16().state_dict() for each in (merged, adapted.merge_and_unload()))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def assert_learnt(project):
    first, last = (row["eval_loss"] for row in project.lines("metrics") if "eval_loss" in row)
    assert last < first


@pytest.mark.parametrize("name", usually(IN_CI))
def test_the_sampler_follows_two_steps_of_rl_and_the_export_is_the_source_trained(tmp_path, name):
    project = train(tmp_path, name, *RL, *DELTAS)
    gaps = [row["logprob_gap"] for row in project.steps()]
    assert len(gaps) == 2 and max(gaps) < 1e-4
    project.assert_deltas_were_served()
    moved = distance(*assert_is_the_source_trained(project, name, project.run.export))
    assert moved > 10 * max(gaps)  # so a sampler that had kept its weights would have shown


@pytest.mark.parametrize("name", usually(["qwen3_5_moe", "deepseek_v3", "gemma4"]))
def test_sft_trains_a_default_adapter_that_loads_in_peft_and_merges(tmp_path, name):
    project = train(tmp_path, name, *SFT, "lora.rank=4")
    assert_learnt(project)
    assert_adapter_loads_and_merges(project, name)


@pytest.mark.parametrize("name", usually(["nemotron_h"]))  # whose adapter has a form of its own
def test_the_sampler_follows_an_adapter(tmp_path, name):
    project = train(tmp_path, name, *RL, "lora.rank=4", "trainer.lr=2e-3")
    assert max(row["logprob_gap"] for row in project.steps()) < 1e-4
    assert_adapter_loads_and_merges(project, name)


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_sft_trains_all_weights_on_two_ranks_with_the_leanest_plan(tmp_path, name):
    project = train(tmp_path, name, *SFT, *LEANEST)
    assert_learnt(project)
    assert distance(*assert_is_the_source_trained(project, name, project.run.export)) > 0.01


@pytest.fixture(scope="module")
def table():
    script = runpy.run_path(str(ROOT / "scripts/families_table.py"))
    return script, script["small_families"]()


def test_every_entry_of_the_table_of_families_has_a_small_model(table):
    types = {each.name for family in table[1].values() for each in (family, family.text)}
    assert types == {*FAMILIES, *UNLISTED} and not FAMILIES.keys() & UNLISTED


def test_the_docs_table_is_current(table):
    script, families = table
    assert script["PAGE"].read_text() == script["page"](families), "run scripts/families_table.py"
