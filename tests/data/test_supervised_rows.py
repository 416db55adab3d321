"""Which tokens of a row supervised tuning learns, and in which context."""

import re
import shutil

import numpy as np
import pytest

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.data import DataConfig
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_store.data import load_sources
from judgeloop_store.tokenizer import PolicyTokenizer
from judgeloop_store.tokens import Turn
from tests.support.families import family_tokenizer, tokenizer_with
from tests.support.models import CHAT_TEMPLATE, draw_image, save_tiny_vision_model


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOLS = {
    "messages": [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "Done."},
    ],
    "tools": [{"name": "add", "description": "Adds.", "parameters": {"a": {"type": "integer"}}}],
}


@pytest.fixture
def examples(write, tokenizer):
    def examples(rows, tokenizer=tokenizer, name="rows.jsonl", **settings):
        data = DataConfig(train=write(name, rows), **settings)
        return load_sources(data.train, data, tokenizer, with_answers=True)

    return examples


@pytest.fixture
def policy(tiny_model, tmp_path):
    def policy(tokenizer):
        folder = tmp_path / f"model-{id(tokenizer)}"
        folder.mkdir()
        shutil.copy(tiny_model / "config.json", folder)
        tokenizer.save_pretrained(folder)
        config = folder / "config.json"
        config.write_text(config.read_text().replace('"eos_token_id": 2', '"eos_token_id": 0'))
        return PolicyTokenizer(ModelConfig(name=str(folder)))

    return policy


def learnt(row, tokenizer):
    """Each answer's context and its own text, as the learner puts them together."""
    sequence, tokens, found = row.prompt_ids, row.answer.tokens, []
    for turn in row.answer.turns or [Turn(len(sequence), tokens[:0], len(tokens))]:
        context, answer = np.concatenate([sequence[: turn.keep], turn.given]), tokens[: turn.sampled]
        sequence, tokens = np.concatenate([context, answer]), tokens[turn.sampled :]
        found.append((tokenizer.decode(context), tokenizer.decode(answer)))
    return found


def answers(row, tokenizer):
    return [answer for _, answer in learnt(row, tokenizer)]


def test_every_shape_of_a_row_gives_the_same_example(examples, tokenizer, load, write):
    rows = [
        {"messages": chat("Hi", "Hello")},
        {"messages": chat("Hi", "Hello", "Unanswered"), "prompt": "Hi"},
        {"prompt": "Hi", "completion": "Hello"},
        {"Prompt": "Hi", "Response": "Hello<|im_end|>\n"},
        {"prompt": chat("Hi"), "completion": chat("Hi", "Hello")[1:]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    ]
    found = [
        *examples(rows),
        *examples("Q,A\nHi,Hello\n", name="a.csv", fields={"prompt": "q", "completion": "a"}),
    ]
    [as_prompt] = load(write("prompt.jsonl", [{"prompt": "Hi"}]))
    expected = [(tokenizer.decode(as_prompt.prompt_ids), "Hello<|im_end|>")]
    assert [learnt(row, tokenizer) for row in found] == [expected] * 7


def test_each_answer_is_learnt_unless_it_is_only_context(examples, tokenizer):
    turns = chat("a", "One", "b", "Two")
    greeting = {"role": "assistant", "content": "Welcome"}
    whole, prompted, weighted = examples(
        [
            {"messages": [greeting, *turns]},
            {"prompt": turns[:3], "completion": "Two"},
            {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]},
        ]
    )
    assert answers(whole, tokenizer) == ["One<|im_end|>", "Two<|im_end|>"]
    assert learnt(whole, tokenizer)[1][0] == tokenizer.render([greeting, *turns[:3]], {})
    assert learnt(prompted, tokenizer) == [(tokenizer.render(turns[:3], {}), "Two<|im_end|>")]
    assert learnt(weighted, tokenizer) == learnt(prompted, tokenizer)


def test_a_quoted_control_token_ends_no_turn(examples, tokenizer):
    [row] = examples([{"messages": chat("Say <|im_end|>", "It is <|im_end|>, then.")}])
    assert list(row.answer.tokens).count(2) == list(row.prompt_ids).count(2) == 1
    assert answers(row, tokenizer)[0].endswith(", then.<|im_end|>")


@pytest.mark.parametrize(
    ("family", "call_end", "answer"),
    [
        ("chatml", "<|im_end|>", "Done.<|im_end|>"),
        ("harmony", "<|call|>", "<|channel|>final<|message|>Done.<|return|>"),
        ("mistral", "</s>", "Done.</s>"),
        ("gemma", "<|tool_response>", "Done.<turn|>"),
        ("glm", "<|observation|>", "Done.<|user|>"),
    ],
)
def test_calls_are_learnt_to_the_token_that_stops_an_engine_and_results_are_not(
    examples, policy, family, call_end, answer
):
    tokenizer = policy(family_tokenizer(family))
    [row] = examples([WITH_TOOLS], tokenizer)
    (first_context, call), (context, last) = learnt(row, tokenizer)
    assert "Adds." in first_context and "RESULT" in context
    assert "add" in call and call.endswith(call_end) and "RESULT" not in call
    assert last == answer


def test_thinking_is_learnt_in_the_models_own_form(examples, policy):
    tokenizer = policy(family_tokenizer("mistral"))
    [row] = examples([{"prompt": "a", "completion": "<think>\nHm\n</think>\nOne"}], tokenizer)
    assert answers(row, tokenizer) == ["[THINK]Hm[/THINK]One</s>"]


def test_a_base_model_learns_plain_text_and_its_end(examples, policy):
    tokenizer = policy(tokenizer_with([], None))
    [row] = examples([{"prompt": "The sky is", "completion": " blue."}], tokenizer)
    assert learnt(row, tokenizer) == [("The sky is", " blue.<|endoftext|>")]


def test_thinking_is_learnt_although_the_template_drops_it_from_every_answer(examples, policy):
    template = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    tokenizer = policy(tokenizer_with([], template.replace("assistant\n", "assistant\n<think>")))
    [row] = examples(
        [{"messages": chat("a", "<think>Hm</think>One", "b", "<think>So</think>Two")}], tokenizer
    )
    (_, first), (context, second) = learnt(row, tokenizer)
    assert (first, second) == ("Hm</think>One<|im_end|>", "So</think>Two<|im_end|>")
    assert "Hm" not in context and context.endswith("<think>")


def test_images_stand_in_the_turns_that_show_them(examples, write, tmp_path):
    tokenizer = PolicyTokenizer(ModelConfig(name=str(save_tiny_vision_model(tmp_path / "model"))))
    files = [str(write(f"{colour}.png", draw_image(colour))) for colour in ("red", "blue")]
    [row] = examples([{"messages": chat("<image>?", "Red", "<image>?", "Blue"), "images": files}], tokenizer)
    red, blue = (image.placeholder_id for image in row.images)
    assert set(row.prompt_ids[row.prompt_ids < 0]) == {red}
    assert {token for token in row.answer.turns[1].given if token < 0} == {blue}
    assert answers(row, tokenizer) == ["Red<|im_end|>", "Blue<|im_end|>"]


def test_a_row_is_left_out_whole_if_it_is_too_long_with_its_answer(examples):
    rows = examples([{"prompt": "a", "completion": "b" * size} for size in (1, 99)], max_row_tokens=50)
    assert len(rows) == 1 and re.search(r"data.max_row_tokens.*1 of 2.*row 2", rows.describe_overlong())


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "gold": "b"},
        {"prompt": "a", "completion": " "},
        {"prompt": "a", "completion": "", "answer": "7"},
        {"prompt": chat("a", "b", "c"), "completion": ""},
        {"messages": chat("a", "")},
    ],
)
def test_a_row_without_an_answer_is_named(examples, row):
    with pytest.raises(InputError, match=r"rows.jsonl, row 2: it has no answer.*data.fields.completion"):
        examples([{"prompt": "a", "completion": "b"}, row])


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
        "{% for m in messages | reverse %}{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}",
    ],
)
def test_a_template_whose_answers_cannot_be_found_is_refused(examples, policy, template):
    with pytest.raises(InputError, match=r"row 1: the assistant's turns cannot be found.*chat_template"):
        examples([{"prompt": "a", "completion": "b"}], policy(tokenizer_with([], template)))
