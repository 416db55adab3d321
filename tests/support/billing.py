"""Makes the loopback provider bill as OpenAI documents it, with a flex tier and a prompt cache.

    bill = Bill(provider, seconds=2.0)
    ...
    bill.total

The schema comes first in a prompt. A prefix of 1,024 tokens or more is cached, in steps of 128, once a call
with it has begun to answer. A call is paid for in full even if its caller leaves.
"""

import asyncio
import hashlib
import json
import random
from collections import Counter

from tests.support.provider import completion, error

PRICES = {"input": 0.75, "cached_input": 0.075, "output": 4.5}
FLEX_SHARE, FLEX_SLOWDOWN = 0.5, 3
_CHARACTERS_PER_TOKEN = 4
_LEAST_CACHED, _CACHE_STEP = 1024, 128
_FIRST_TOKEN_SHARE = 0.3
"""An answer begins after this share of its call's time."""


class Bill:
    """`seconds` is the standard tier's median latency. Nine in ten calls are within 1.5 times of it."""

    def __init__(self, provider, seconds, *, flex_refusals=0.1, reasoning_tokens=0, spread=0.25):
        self.seconds, self.flex_refusals, self.spread = seconds, flex_refusals, spread
        self.reasoning_tokens = reasoning_tokens
        self.has_cache = True
        self.total = 0.0
        self.calls = Counter()
        """How many calls each tier took, and how many flex `refused`."""
        self.tokens = Counter()
        self._cached = set()
        self._random = random.Random(0)
        provider.reply = self._reply

    async def _reply(self, request):
        is_flex = request.body.get("service_tier") == "flex"
        if is_flex and self._random.random() < self.flex_refusals:
            self.calls["refused"] += 1
            message = "Flex does not have sufficient resources available."
            return error(429, message, {"retry-after": "300"}, type="resource_unavailable")
        tier = "flex" if is_flex else "default"
        prompt = json.dumps(request.schema) + "".join(request.messages)
        prefixes = _prefixes(prompt)
        cached = max((tokens for digest, tokens in prefixes.items() if digest in self._cached), default=0)
        reply = completion(request, service_tier=tier)
        read_as, written_as = ("prompt", "completion") if request.chat else ("input", "output")
        read = len(prompt) // _CHARACTERS_PER_TOKEN
        written = reply.body["usage"][f"{written_as}_tokens"] + self.reasoning_tokens
        reply.body["usage"] = {
            f"{read_as}_tokens": read,
            f"{read_as}_tokens_details": {"cached_tokens": cached},
            f"{written_as}_tokens": written,
            f"{written_as}_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": read + written,
        }
        price = (
            (read - cached) * PRICES["input"] + cached * PRICES["cached_input"] + written * PRICES["output"]
        )
        self.total += price / 1e6 * (FLEX_SHARE if is_flex else 1)
        self.calls[tier] += 1
        self.tokens.update(input=read, cached=cached, output=written)

        seconds = (
            self.seconds * self._random.lognormvariate(0, self.spread) * (FLEX_SLOWDOWN if is_flex else 1)
        )
        await asyncio.sleep(_FIRST_TOKEN_SHARE * seconds)
        if self.has_cache:
            self._cached.update(prefixes)
        await asyncio.sleep((1 - _FIRST_TOKEN_SHARE) * seconds)
        return reply


def _prefixes(prompt):
    """The tokens of each prefix that can be cached, by its digest."""
    found, digest, step = {}, hashlib.md5(), _CACHE_STEP * _CHARACTERS_PER_TOKEN
    for end in range(step, len(prompt) + 1, step):
        digest.update(prompt[end - step : end].encode())
        if end >= _LEAST_CACHED * _CHARACTERS_PER_TOKEN:
            found[digest.digest()] = end // _CHARACTERS_PER_TOKEN
    return found
