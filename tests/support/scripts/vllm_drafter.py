"""vllm_cache.py for workers that speculate, with the same arguments."""

import os
import sys

import torch
import vllm_cache
from vllm import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model

from slurmrl.config.schema import Mtp
from slurmrl.rollout.engines.vllm.drafting import add_drafter


def arguments_with_drafter(*arguments, **options):
    add_drafter(found := EngineArgs(*arguments, **options, max_num_seqs=256), Mtp(train=True))
    return found


def model_and_head(config):
    head = config.speculative_config.draft_model_config
    return torch.nn.ModuleList(
        [initialize_model(config), initialize_model(config, model_config=head)]
    )


if __name__ == "__main__":
    vllm_cache.EngineArgs, vllm_cache.initialize_model = arguments_with_drafter, model_and_head
    vllm_cache.main(*sys.argv[1:])
    os._exit(0)
