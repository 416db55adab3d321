"""A customer who gives the order number only when asked, and leaves happy once it has been read back."""

import random
import re


class Environment:
    def reset(self, row, seed):
        self.number = str(random.Random(seed).randrange(100, 1000))
        self.was_asked = False

    def step(self, action):
        numbers = set(re.findall(r"\d+", action))
        if self.was_asked and numbers == {self.number}:
            return "Yes, thank you.", {"score": 0.6, "read_back": 1}, True
        if self.was_asked:
            return f"Please repeat my order number. It is {self.number}.", 0, False
        if "order number" in action.lower() and not numbers:
            self.was_asked = True
            return f"It is {self.number}.", {"score": 0.4 if "?" in action else 0.2, "asked": 1}, False
        return "You have not asked for my order number.", 0, False

    def finish(self, answer):
        return {"score": 0, "asked": 0, "read_back": 0}  # so that every episode has both components
