"""Fails every filesystem call on a run directory in turn, and checks that nothing is lost.

- `machine` runs slurmrl's own processes as threads that take turns, by a simulated clock.
- `disk` intercepts their filesystem calls, and makes the chosen ones fail.
- `stories` are what a user does with a run, and what must be true afterwards.
- `sweep` finds the call sites, and tries each fault at each.

Real: every line of the commands, the keeper, the node agent, the trainer, the worker, the reward
server, the hook and the side jobs; the model, DeepSpeed and the transformers engine; the files.
Simulated: processes, signals, thread pools and time. There is one node, one rank and one worker.
"""
