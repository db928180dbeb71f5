"""Chat formats: how a model's template writes turns, thoughts and tool calls.

`formats` holds the seam. Rewards and environments run in processes that have no tokenizer and must
start fast, so they use `thoughts` and `tool_calls` directly, and this file imports nothing.
"""
