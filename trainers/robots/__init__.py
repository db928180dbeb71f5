"""The robot kind of policy: chunks of actions, from cameras, a state and an instruction."""
