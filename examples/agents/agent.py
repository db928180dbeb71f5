"""An ordinary agent. It knows nothing of slurmrl, and finds its URL and key in the environment."""

import json

from lockers import locker
from openai import OpenAI

client = OpenAI()
PARAMETERS = {
    "properties": {"number": {"type": "integer"}},
    "required": ["number"],
    "type": "object",
}
FUNCTION = {"name": "locker", "description": "Look into a locker.", "parameters": PARAMETERS}


def solve(row):
    messages = [{"role": "user", "content": row["prompt"]}]
    while True:
        tools = [{"type": "function", "function": FUNCTION}]
        reply = client.chat.completions.create(model="any", messages=messages, tools=tools)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return
        for call in message.tool_calls:
            found = locker(json.loads(call.function.arguments).get("number"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
