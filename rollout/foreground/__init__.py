"""A worker's producer without the worker, for `try`: all in one process, one thing at a time.

The `producer` is a run's own, and works in a thread. What would go to the processes of rewards and
episodes goes to the `main_thread`, where a debugger can stop it. For `text`, the engine is
transformers' or a `served` model.
"""
