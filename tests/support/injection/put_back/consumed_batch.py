"""Puts a fault back: a checkpoint counts the batch in hand as consumed, even without its update."""

from slurmrl.trainers.loop import Training


def start_saving(training, real=Training.start_saving):
    training.next_ticket = training.source.board.next_ticket
    real(training)


Training.start_saving = start_saving
