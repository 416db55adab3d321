"""A guessing game as an OpenEnv server: `python openenv_server.py PORT`."""

import random
import sys

import uvicorn
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State


class Guess(Action):
    """Guess the number."""

    number: int


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, highest=10):
        self.secret, self.guesses = random.Random(seed).randint(1, highest), 0
        return Hint(text=f"It is between 1 and {highest}.")

    def step(self, action):
        self.guesses += 1
        right = action.number == self.secret
        text = "Right." if right else "Higher." if action.number < self.secret else "Lower."
        return Hint(text=text, reward=right, done=right, metadata={"guesses": self.guesses})


uvicorn.run(create_app(Game, Guess, Hint, max_concurrent_envs=32), port=int(sys.argv[1]))
