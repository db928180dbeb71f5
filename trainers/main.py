"""The entry point of a trainer rank."""

import os

from ..config.device import gpu_bytes, select_device
from ..config.memory import trainer_share
from ..protocol.node import Process, serve


def main(process: Process) -> None:
    device = select_device(process.assignment.on_gpu, int(os.environ["LOCAL_RANK"]))

    import torch
    from transformers.utils.logging import disable_progress_bar

    from .learner import Learner
    from .loop import Training
    from .team import Team, connect

    disable_progress_bar()
    torch.manual_seed(process.config.seed)
    group = connect(process, device)
    run = process.run
    if process.assignment.shares_gpus and (memory := gpu_bytes(device)):
        share = trainer_share(
            process.config, run.facts.parameters, process.assignment.ranks, memory
        )
        torch.cuda.set_per_process_memory_fraction(share, device)
    learner = Learner(process.config, run.model, run.facts.stored_dtype, device, process.report)
    team = Team(learner, group)
    if os.environ["RANK"] == "0":
        process.report(result=Training(process, team).run())
        team.dismiss()
    else:
        team.follow()


if __name__ == "__main__":
    serve(main)
