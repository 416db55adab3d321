"""Environments as a user would write them."""

import time


class Echo:
    """Repeats each message, and pays for its vowels."""

    def __init__(self, turns=3, delay=0):
        self.left, self.delay = turns, delay

    def reset(self, row, seed):
        self.row = row
        return row.get("opening", f"Seed {seed}.")

    def step(self, action):
        time.sleep(self.delay)
        self.left -= 1
        vowels = sum(map(action.count, "aeiou"))
        return self.row.get("says", f"You said {action}"), {"score": vowels / 10, "steps": 1}, not self.left


class Adder:
    tools = [
        {
            "name": "add",
            "description": "Adds.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
                "required": ["a", "b"],
            },
        },
        {"type": "function", "function": {"name": "wait"}},
    ]

    async def step(self, action):
        return {"sum": sum(action["arguments"].values())}, None, False

    def finish(self, answer):
        return answer == "5"


class Broken:
    """Its first step does what the row says."""

    def reset(self, row, seed):
        self.code = row["does"]

    def step(self, action):
        return eval(self.code)
