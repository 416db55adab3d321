"""Finds the response in an OpenRLHF query, which is the decoded tokens of a prompt and its response.

The prompt comes with it as it was before it was tokenised. In the query it may be cut from the left, have
many tokens for each image, and have the tokenizer's own spaces and Unicode form.
"""

import re
import unicodedata
from bisect import bisect_left

IMAGE_TOKEN = re.compile(
    r"<(?=[^<>\s]{0,30}(?:image|img|vision|video|patch|tile|row_\d+_col_))[^<>\s]{1,60}>|\[IMG\w{0,10}\]",
    re.IGNORECASE,
)
"""Matches the tokens that stand for an image or frame one, such as <|image_pad|> and <start_of_image>."""
_MIN_OVERLAP = 8
"""A query that begins with fewer of a prompt's last characters may do so by chance."""


def response_in(query: str, prompt: str) -> str | None:
    """Return what follows the prompt in the query, or None if the query does not hold the prompt's end."""
    if query.startswith(prompt) and not IMAGE_TOKEN.match(query, len(prompt)):
        return query[len(prompt) :]
    blanked_query, blanked_prompt = _blank_images(query), _blank_images(prompt)
    bare_query, bare_prompt = _bare(blanked_query), _bare(blanked_prompt)
    bare_end = _overlap(bare_prompt, bare_query)
    if bare_end < _MIN_OVERLAP:
        if (start := bare_query.find(bare_prompt)) < 0:
            return None
        bare_end = start + len(bare_prompt)
    end = bisect_left(range(len(query)), bare_end, key=lambda length: len(_bare(blanked_query[:length])))
    # The spaces and images that end the prompt were not compared, and are no part of the response.
    ending = prompt[len(blanked_prompt.rstrip()) :]
    if not ending.strip() and query.startswith(ending, end):
        return query[end + len(ending) :]
    return query[len(query) - len(blanked_query[end:].lstrip()) :]


def _blank_images(text: str) -> str:
    return IMAGE_TOKEN.sub(lambda token: " " * len(token[0]), text)


def _bare(text: str) -> str:
    """Return what tokenising leaves alone. A cut through a character is decoded as U+FFFD."""
    return "".join(unicodedata.normalize("NFKD", text).replace("\ufffd", "").split())


def _overlap(first: str, second: str) -> int:
    """Return the length of the longest end of `first` that begins `second`, by Knuth, Morris and Pratt."""
    text = f"{second[: len(first)]} {first}"  # neither holds a space
    lengths, length = [0], 0
    for character in text[1:]:
        while length and character != text[length]:
            length = lengths[length - 1]
        if character == text[length]:
            length += 1
        lengths.append(length)
    return length
