"""A simulated user, who tells only what is asked for. A chat model could speak in its place."""

import re


class Guest:
    async def reset(self, row):
        self.wishes, self.told, self.order = {"drink": row["drink"], "size": row["size"]}, set(), ""
        return [
            {"role": "system", "content": row["prompt"]},
            {"role": "user", "content": "Hello, I am thirsty."},
        ]

    async def step(self, reply):
        if order := re.search(r"order:(.*)", reply.lower()):
            self.order = order[1]
            return None
        new = [topic for topic in self.wishes if topic in reply.lower() and topic not in self.told]
        if not new:
            return "Pardon? Ask me about my drink, or its size.", 0.0, False
        self.told.add(new[0])
        return f"{self.wishes[new[0]].capitalize()}, please.", 0.2, False

    async def reward(self):
        return re.findall(r"\w+", self.order) == [self.wishes["size"], self.wishes["drink"]]
