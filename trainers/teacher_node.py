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
    from .text.batching import (
        add_extras,
        annotating_by_branch,
        make_micro_batches,
        split_rows,
        to_tree,
    )
    from .text.networks import Teachers

    disable_progress_bar()
    vocabulary = AutoConfig.from_pretrained(process.run.model).get_text_config().vocab_size
    teachers = Teachers(config, compute_dtype(config, assignment.on_gpu), device, vocabulary)

    def answer(outcomes: list[Outcome]) -> list[Outcome]:
        trees = []
        for group in map(Group.from_outcome, outcomes):
            samples = [sample for sample in group.samples if len(sample.token_ids)]
            trees.append(to_tree(group, samples, [0] * len(samples)))
        budget = config.trainer.micro_batch_tokens or USUAL_TOKENS
        with annotating_by_branch(trees) as parts:
            for batch in make_micro_batches(parts, 1, budget, teachers.packs)[0]:
                add_extras([batch], split_rows(batch, teachers(batch), process.report))
        replies = [Outcome(outcome.ticket) for outcome in outcomes]
        for reply, tree in zip(replies, trees, strict=True):
            for name in (n for n in tree.completions[0].extras if n.startswith("teacher")):
                arrays = [completion.extras[name] for completion in tree.completions]
                reply.arrays[EXTRA + name] = np.concatenate(arrays)
        return replies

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
