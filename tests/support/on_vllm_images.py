"""vLLM on images, against the trainer, before and after a delta.

python on_vllm_images.py FOLDER FAMILY
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tiny_chat
import torch
from on_engine import CONFIG, ON_GPU, TOLERANCE, Bench, vllm_engine
from safetensors.torch import save_file

from slurmrl.models.images import as_picture
from slurmrl.models.loading import load_model
from slurmrl.models.vision import load_vision
from slurmrl.rollout.engines.base import Request
from slurmrl.trainers.text.batching import Tree, TreeCompletion
from slurmrl.trainers.text.policy import Policy


def gap(policy, request, made, pictures):
    completions = [TreeCompletion(np.array(each.token_ids), None, 0) for each in made]
    computed = policy([Tree(np.array(request.prompt_ids), completions, pictures=pictures)])
    return (computed - torch.tensor([p for each in made for p in each.logprobs])).abs().mean()


def check(folder, family):
    model = tiny_chat.make_seeing_model(folder / "model", family, "bfloat16")
    vision, known = load_vision(model, {}), {}
    a, b, wide = (as_picture(tiny_chat.noise(n, (24 - n // 2 * 14, 24))) for n in range(3))
    prompts = {"text": ([1, 20, 21], []), "one": ([1, 3, 20], [a])}
    prompts |= {"other": ([1, 3, 20], [b]), "three": ([1, 3, 22, 3, 3, 20], [b, wide, b])}
    prompts = {key: vision.expand(*each, known) for key, each in prompts.items()}
    requests = {k: Request(k, ids, [1, 2], 1.0, 0, [a, b, wide]) for k, ids in prompts.items()}
    # vLLM looks the processor up in transformers' index, which asks for torchvision.
    if not find_spec("torchvision"):
        patch(
            "transformers.ProcessorMixin.from_pretrained", lambda *_, **__: vision._processor
        ).start()
    with patch("tiny.make_model", lambda *_, **__: model):
        bench = Bench(folder, make_engine=vllm_engine)
    for _ in range(2):
        for name, tensor in bench.weights.items():  # so that old features would show
            tensor *= -1 if "connector" in name or "projector" in name else 1
        bench.reach(name := bench.publish())
        save_file(bench.versions[name], model / "model.safetensors")
        policy, finished = Policy(load_model(model, "float32", {}), CONFIG, torch.device("cpu")), {}
        for request in requests.values():
            bench.engine.add(request)
        while bench.engine.is_busy():
            finished.update(bench.engine.step())
        gaps = {key: gap(policy, requests[key], finished[key], [a, b, wide]) for key in requests}
        swapped = gap(policy, requests["one"], finished["one"], [b])
        print(family, name, gaps, "swapped", swapped, flush=True)
        assert max(gaps.values()) < TOLERANCE < swapped
    assert bench.loads == 1


if __name__ == "__main__":
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", **{} if ON_GPU else {"VLLM_TARGET_DEVICE": "cpu"})
    check(Path(sys.argv[1]), sys.argv[2])
    os._exit(0)
