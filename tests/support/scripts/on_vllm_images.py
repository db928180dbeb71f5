"""vLLM and a real learner on images and video, before and after deltas that train the tower too.

PYTHONPATH=tests/support python on_vllm_images.py FOLDER FAMILY
"""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import on_family
import torch
from on_family import GROUP, distance, sampled
from published import make_published
from published.seeing import own_processor, scene

from slurmrl.config.schema import Config
from slurmrl.models.families import family_of
from slurmrl.models.images import as_picture
from slurmrl.models.vision import load_vision
from slurmrl.models.vision.video import as_video
from slurmrl.rollout.engines.base import Request
from slurmrl.trainers.text.batching import Tree, TreeCompletion

SETTINGS = {"model.images": True, "rollout.max_new_tokens": 8}
SETTINGS |= {"trainer.dtype": "bfloat16", "trainer.compile": False}
SIZES = [(64, 96), (200, 120), (40, 300)]


def prompts_and_pictures(vision):
    """By name, a prompt, its pictures, and others of the same sizes."""

    def pictures(first):
        made = [as_picture(scene(first + n, size)) for n, size in enumerate(SIZES)]
        if len(vision.marks) > 1:  # so long that its times outrun its rows and columns
            frames = [scene(first + 3 + n, (100, 130)) for n in range(9)]
            made.append(vision.sample(as_video({"video": frames, "fps": 1.6}, Path())))
        return made

    own, others = pictures(0), pictures(20)
    shown = {"text": [], "small": [0], "tall": [1], "wide": [2], "three": [1, 2, 1]}
    shown |= {"video": [3], "both": [0, 3]} if len(own) > 3 else {}
    for name, numbers in shown.items():
        marks = [each for n in numbers for each in (vision.mark_ids[own[n].is_video], 22)]
        known = {picture.name: picture for picture in own}
        ids = vision.expand([1, 20, 21, *marks], [own[n] for n in numbers], known)
        yield name, Tree(np.array(ids), [], pictures=own), others


def sample(pair, trees):
    for index, tree in enumerate(trees):
        request = Request(index, tree.prompt_ids.tolist(), [*range(4 * GROUP)], 1.0)
        pair.engine.add(replace(request, pictures=tree.pictures, max_tokens=4))
    made = {}
    while pair.engine.is_busy():
        made.update(pair.engine.step())
    for index, tree in enumerate(trees):
        own = (map(np.array, (each.token_ids, each.logprobs)) for each in made[index])
        completions = [TreeCompletion(*each, on_family.RANDOM.normal()) for each in own]
        yield replace(tree, completions=completions)


def faults(family):
    """What a trainer might get wrong. If vLLM agreed with that too, this test would be blind."""
    kind, inputs = type(family), type(family).decoder_inputs
    if family.two_way_layers:
        yield "causal", patch.object(kind, "two_way_layers", ())
    # In the small model that shares keys, no later layer reads what a full layer makes of an image.
    shares_keys = getattr(family.text.config, "num_kv_shared_layers", 0)
    if family.two_way_layers == ("sliding_attention",) and not shares_keys:
        yield "all layers", patch.object(kind, "two_way_layers", ("full_attention",))
    if family.position_axes > 1:
        yield "plain positions", patch.object(kind, "position_axes", 1)
    if kind.__name__ == "Qwen3VL":
        shallow = {"deepstack_visual_embeds": None}
        yield "no DeepStack", patch.object(kind, "decoder_inputs", lambda *a: inputs(*a) | shallow)


def check(pair, family, cases, is_untrained):
    when = "at first" if is_untrained else "after two deltas"
    names, trees, others = zip(*cases, strict=True)
    trees, figures = list(sample(pair, trees)), {}

    def gap(*chosen):
        return distance(pair.logprobs(chosen), sampled(chosen))

    for name, tree, other in zip(names, trees, others, strict=True):
        figures[name] = gap(tree), gap(replace(tree, pictures=other))
    told = ", ".join(f"{name} {own:.4f} ({other:.3f})" for name, (own, other) in figures.items())
    print(f"{family}: {when} the gap (and with swapped pictures) is {told}")
    whole, wrong = gap(*trees[1:]), {}
    for name, fault in faults(family_of(pair.learner.model.config)):
        with fault:
            wrong[name] = round(gap(*trees[1:]), 4)
    print(f"{family}: over all pictures it is {whole:.4f}, and with planted faults {wrong}")
    text = figures.pop("text")[0]
    own, swapped = np.array([*figures.values()]).T
    assert own.max() < 4 * text and 2 * own.mean() < swapped.mean()
    if is_untrained:  # training on noise teaches a model to ignore its pictures
        assert all(2 * own < swapped) and all(1.3 * whole < each for each in wrong.values())
    return trees


def main(folder, family):
    model = make_published(Path(folder, "model"), family)
    config = Config().with_values(SETTINGS)
    cases = list(prompts_and_pictures(load_vision(model, config.data)))
    with ExitStack() as stack:
        if not find_spec("torchvision"):  # vLLM looks the processor up in transformers' index
            processor = own_processor(model)
            stack.enter_context(
                patch("transformers.ProcessorMixin.from_pretrained", lambda *_, **__: processor)
            )
        longest = max(len(tree.prompt_ids) for _, tree, _ in cases)
        pair = on_family.start_pair(Path(folder), model, config, longest)
        pair.publish()
        trees = check(pair, family, cases, is_untrained=True)
        tower = pair.learner.networks.main.family.tower(pair.learner.model)
        before = [parameter.clone() for parameter in tower.parameters()]
        for _ in range(2):
            pair.train(trees)
            pair.publish()
        assert not all(map(torch.equal, before, tower.parameters()))
        assert distance(pair.logprobs(trees[1:]), sampled(trees[1:])) > 0.2
        check(pair, family, cases, is_untrained=False)
    assert pair.loads == 1
    print(f"{family} passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
