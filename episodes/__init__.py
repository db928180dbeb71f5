"""Episodes, each in a process of its own: environments, tools and users' agents.

A worker's `host` asks the `fork_server` for a process. That one plays an `environment` or a user's
`agent`, and sends each call to the model back over its `link`. Here an agent is always a user's
program that talks to the model, and never the agent that supervises a node.
"""
