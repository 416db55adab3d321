"""Defines the request and reply bodies of judgeloop's own routes. Their docstrings appear at /docs."""

import json
from typing import Annotated, Any, Literal

from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from judgeloop_common.errors import InputError
from judgeloop_common.images import MAX_IMAGES, decode_inline
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.graders.prompting import as_text
from judgeloop_judge.grading import JudgeRow, is_absent
from judgeloop_judge.http.route_class import Problem
from judgeloop_judge.judge import QUEUE_FULL, status_name
from judgeloop_judge.untrusted import MAX_ITEMS, MAX_RESPONSE_CHARACTERS

ResponseText = Annotated[str, Field(max_length=MAX_RESPONSE_CHARACTERS)]
ImageUrls = Annotated[list[str], Field(max_length=MAX_IMAGES)]


def image_files(urls: list[str], owner: str) -> list[bytes]:
    """Decode data: URLs to image files. `owner` is "prompt" or "response", for the error message."""
    files = []
    for number, url in enumerate(urls, 1):
        try:
            if (file := decode_inline(url)) is None:
                raise InputError(
                    "the judge opens no address or path. Send data:image/png;base64,... instead."
                )
        except InputError as error:
            raise InputError(f"Image {number} of the {owner}: {error}") from None
        files.append(file)
    return files


def reference_text(reference: Any) -> str | None:
    return None if is_absent(reference) else as_text(reference)


class Body(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    """A data: URL."""


class ImagePart(Body):
    type: Literal["image_url", "image"]
    image_url: ImageUrl | None = None
    """Without it, the part stands for the next of the request's `images`."""


class Message(Body):
    role: str
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    """A message that only calls tools has none."""


class RowRequest(Body):
    """The fields that describe a row, which the requests for one response and for a group share."""

    model_config = ConfigDict(extra="forbid")

    task: str | None = None
    """The task's name. It may be left out if the judge has one task."""
    prompt: str | list[Message] = ""
    """What the policy was asked."""
    images: ImageUrls = []
    """The prompt's images, as data: URLs."""
    reference: Any = None
    """The reference answer, for graders that need one."""
    extra: dict[str, Any] | None = None
    """The row's other fields, such as `rubric`."""
    fresh: bool = False
    """Ask the model again even if a verdict is cached."""
    dropout_seed: int | None = 0
    """With the row, this decides which criteria a rubric's `dropout` leaves out. null keeps them all."""

    def row(self) -> JudgeRow:
        if isinstance(self.prompt, str):
            prompt, urls = self.prompt, self.images
        else:
            prompt, urls = self._flat(self.prompt)
        return JudgeRow(
            prompt,
            reference_text(self.reference),
            self.extra or {},
            image_files(urls, "prompt"),
            self.dropout_seed,
        )

    def _flat(self, messages: list[Message]) -> tuple[str, list[str]]:
        """Return the messages as one text, and all images in the order in which that text numbers them."""
        urls: list[str] = []
        unplaced = iter(self.images)

        def text(part: TextPart | ImagePart) -> str:
            if isinstance(part, TextPart):
                return part.text
            if (url := part.image_url.url if part.image_url else next(unplaced, None)) is None:
                raise InputError(
                    "The prompt has an image part without `image_url`, and `images` has none for it."
                )
            urls.append(url)
            return f"[image {len(urls)}]"

        turns = []
        for message in messages:
            parts = message.content or ""
            content = parts if isinstance(parts, str) else "".join(map(text, parts))
            turns.append(content if len(messages) == 1 else f"{message.role}: {content}")
        return "\n\n".join(turns), [*urls, *unplaced]


class RewardRequest(RowRequest):
    """One response to score, with its row."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"task": "math", "response": "It is 42.", "reference": "42"}]}
    )

    response: ResponseText
    """The text to score."""
    response_images: ImageUrls = []
    """Images that belong to the response, such as an episode's screenshots."""
    tokens: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """The response's length in the policy's tokens, for the `length` grader."""
    truncated: bool = False
    """Generation stopped at the token limit."""

    def responses(self) -> list[pb.Response]:
        images = image_files(self.response_images, "response")
        return [pb.Response(text=self.response, tokens=self.tokens, truncated=self.truncated, images=images)]


class GroupRequest(RowRequest):
    """Several responses to one prompt, with their row."""

    responses: list[ResponseText] = Field(min_length=1, max_length=MAX_ITEMS)
    """Answers to the same prompt, which a `listwise` grader compares."""
    tokens: list[Annotated[int, Field(ge=0, lt=2**32)]] | None = None
    """The length of each response in the policy's tokens, for the `length` grader."""

    def group_responses(self) -> list[pb.Response]:
        if self.tokens is None:
            return [pb.Response(text=text) for text in self.responses]
        if len(self.tokens) != len(self.responses):
            raise InputError("`tokens` needs one count for each of the `responses`.")
        return [
            pb.Response(text=text, tokens=count)
            for text, count in zip(self.responses, self.tokens, strict=True)
        ]


class Usage(Body):
    calls: int
    input_tokens: int
    cached_tokens: int
    """These are counted in `input_tokens` too."""
    cache_write_tokens: int
    """These were written to the provider's prompt cache, and are counted in `input_tokens` too."""
    output_tokens: int
    reasoning_tokens: int
    """These are counted in `output_tokens` too."""
    cost: float
    flex_calls: int
    """The flex tier served this many of the `calls`."""
    flex_saving: float
    """The standard tier would have cost this much more."""
    cache_saving: float
    """It would have cost this much more without the provider's prompt cache. Writes can make it negative."""


class Verdict(Body):
    """The judge's result for one response."""

    status: Literal["scored", "rejected", "failed", "invalid"]
    """`rejected` is the sample's own fault. `invalid` is an item of a batch that would get a 422 alone."""
    score: float | None = None
    """There is a score only if the response was scored or rejected."""
    components: dict[str, float] | None = None
    rationale: Any = None
    reason: str | None = None
    """This says why the response was not scored."""
    failure: Literal["unavailable", "no_verdict", "permanent"] | None = None
    """Asking again can help unless it is `permanent`."""
    usage: Usage | None = None


class Verdicts(Body):
    results: list[Verdict]
    """The verdicts are in the order of the request."""


ERRORS: dict[int | str, dict[str, Any]] = {
    401: {"model": Problem, "description": "The service has a token, and the request lacks it"},
    413: {"model": Problem, "description": "The body is too large"},
    422: {"model": Problem, "description": "The request is wrong"},
    429: {"model": Verdict, "description": "The queue is full"},
    503: {"model": Verdict, "description": "The judgement failed, so there is no score"},
}


def verdict_json(verdict: pb.Verdict) -> dict[str, Any]:
    fields: dict[str, Any] = {"status": status_name(verdict)}
    if verdict.status == pb.VERDICT_STATUS_FAILED:
        fields["failure"] = pb.Failure.Name(verdict.failure).removeprefix("FAILURE_").lower()
    else:
        fields["score"] = verdict.score
    if verdict.status == pb.VERDICT_STATUS_SCORED:
        fields["components"] = dict(sorted(verdict.components.items()))
        fields["rationale"] = json.loads(verdict.rationale_json or "null")
    else:
        fields["reason"] = verdict.reason
        if verdict.rationale_json:  # the provider's own message
            fields["rationale"] = json.loads(verdict.rationale_json)
    return fields | {"usage": {name: getattr(verdict.usage, name) for name in Usage.model_fields}}


def failure_reply(verdict: pb.Verdict) -> JSONResponse:
    """Return the 503 for a failed verdict, or a 429 if the queue was full."""
    headers = {"Retry-After": "2"} if verdict.failure == pb.FAILURE_UNAVAILABLE else {}
    return JSONResponse(verdict_json(verdict), 429 if verdict.reason == QUEUE_FULL else 503, headers)
