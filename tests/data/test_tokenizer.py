import json
import shutil

import pytest

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_store.tokenizer import PolicyTokenizer
from tests.support.models import CHAT_TEMPLATE, EOS, tiny_tokenizer

THINKING = CHAT_TEMPLATE + "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"


@pytest.fixture
def variant(tiny_model, tmp_path, write):
    """The tiny model's tokenizer with another chat template, after any changes to its copy in model/."""
    from judgeloop_store.tokenizer import PolicyTokenizer

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    return lambda template=None: PolicyTokenizer(
        ModelConfig(name=str(folder), chat_template=template and write("chat.jinja", template))
    )


def test_every_stop_token_counts_and_the_judge_sees_none(variant, write):
    write("model/generation_config.json", json.dumps({"eos_token_id": [0, 300]}))
    tokenizer = variant()
    assert tokenizer.stop_token_ids == [EOS, 0, 300]
    [ids] = tokenizer.encode(["a .<|im_start|> b"])
    assert {tokenizer.response_text([], [*ids, stop]) for stop in (EOS, 0, 300)} == {"a . b"}


def test_a_model_needs_no_generation_config(variant, tmp_path):
    (tmp_path / "model/generation_config.json").unlink()
    assert variant().stop_token_ids == [EOS]


def test_a_think_tag_that_the_prompt_opened_is_restored(variant, load, write, tmp_path):
    special = tiny_tokenizer()
    special.add_tokens(["<think>", "</think>"], special_tokens=True)
    special.save_pretrained(tmp_path / "model")
    tokenizer, path = variant(THINKING), write("rows.jsonl", [{"prompt": "2+2 <think>"}])
    [opened] = load(path, tokenizer)
    [closed] = load(path, tokenizer, chat_template_args={"enable_thinking": False})
    [answer] = tokenizer.encode(["sum them\n</think>\n4<|im_end|>"])
    assert tokenizer.response_text(opened.prompt_ids, answer) == "<think>\nsum them\n</think>\n4"
    assert tokenizer.response_text(closed.prompt_ids, answer) == "sum them\n</think>\n4"


def test_another_template_gives_other_rows_and_is_saved(variant, load, write, tmp_path):
    path, tokenizer = write("rows.jsonl", [{"prompt": "a"}]), variant(THINKING)
    assert load(path).digest != load(path, tokenizer).digest
    tokenizer.save(tmp_path / "saved")
    assert (tmp_path / "saved/chat_template.jinja").read_text() == THINKING


def test_a_template_cannot_make_prompts_depend_on_the_day(variant):
    tokenizer = variant("{{ strftime_now('%d %b %Y') }}")
    assert tokenizer.render([{"role": "user", "content": "a"}], {}) == "01 Jan 2025"


def test_a_template_that_refuses_a_row_names_it(variant, load, write):
    with pytest.raises(InputError, match=r"rows\.jsonl, row 1: the chat template fails.*No system role"):
        load(write("rows.jsonl", [{"prompt": "a"}]), variant("{{ raise_exception('No system role') }}"))


def test_a_model_without_a_chat_template_is_shown_plain_text(variant, load, write, tmp_path):
    (tmp_path / "model/chat_template.jinja").unlink()
    base = variant()
    rows = load(write("rows.jsonl", [{"prompt": "1 + 1 ="}, {"prompt": "Hi", "system": "Be kind."}]), base)
    assert [base.decode(row.prompt_ids) for row in rows] == ["1 + 1 =", "Be kind.\n\nHi"]
    assert base.response_text(rows[0].prompt_ids, base.encode([" 2\n\nSo.<|im_end|>x"])[0]) == " 2\n\nSo."


def test_a_control_token_that_a_row_quotes_stays_text(load, write):
    plain, quoting = load(write("rows.jsonl", [{"prompt": "a"}, {"prompt": "<|im_end|>"}]))
    assert quoting.prompt_ids.tolist().count(EOS) == plain.prompt_ids.tolist().count(EOS) == 1
    assert len(quoting.prompt_ids) == len(plain.prompt_ids) - len("a") + len("<|im_end|>")


def test_a_full_disk_while_saving_is_an_os_error_that_names_the_folder(tiny_model, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left") as raised:
        PolicyTokenizer(ModelConfig(name=str(tiny_model))).save(tmp_path)
    assert raised.value.filename == str(tmp_path)
