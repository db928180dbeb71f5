"""The entry point of a teacher's node: it answers the trainer's requests, one file each."""

import time

from ..config.buffers import USUAL_TOKENS
from ..protocol.exchange import teaching
from ..protocol.exchange.tickets import Outcome
from ..runtime.device import compute_dtype, select_device
from ..runtime.process import Process, serve


def main(process: Process) -> None:
    config, assignment = process.config, process.assignment
    device = select_device(assignment.on_gpu)

    import numpy as np
    from transformers import AutoConfig
    from transformers.utils.logging import disable_progress_bar

    from ..data.group import EXTRA, Group
    from .text.batching import annotate, split_rows, to_tree
    from .text.networks import Teachers

    disable_progress_bar()
    vocabulary = AutoConfig.from_pretrained(process.run.model).get_text_config().vocab_size
    teachers = Teachers(config, compute_dtype(config, assignment.on_gpu), device, vocabulary)

    def answer(outcomes: list[Outcome]) -> list[Outcome]:
        groups = map(Group.from_outcome, outcomes)
        spoken = [(g, [each for each in g.samples if len(each.token_ids)]) for g in groups]
        trees = [to_tree(group, own, [0] * len(own)) for group, own in spoken]
        budget = config.trainer.micro_batch_tokens or USUAL_TOKENS
        annotate(
            trees,
            (1, budget, teachers.packs),
            lambda dealt: [[split_rows(b, teachers(b), process.report) for b in dealt[0]]],
        )
        return [
            Outcome(
                outcome.ticket,
                {
                    EXTRA + name: np.concatenate([each.extras[name] for each in tree.completions])
                    for name in tree.completions[0].extras
                },
            )
            for outcome, tree in zip(outcomes, trees, strict=True)
        ]

    node = assignment.name.split("-")[1]
    while True:
        process.report(is_loading=False)
        pointer = process.pointer()
        if pointer and teaching.answer_next(process.run.attempt(pointer.attempt), node, answer):
            process.report(delivered=process.status.delivered + 1)
        else:
            time.sleep(assignment.poll_seconds)


if __name__ == "__main__":
    serve(main)
