"""Computes the probability that a local model answers "yes" rather than "no". It needs torch."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from judgeloop_common.errors import InputError
from judgeloop_common.model.config import context_length, loading
from judgeloop_common.model.cpu_linear import speed_up_on_cpu
from judgeloop_common.model.pretrained import load_causal_lm, pick_device, pick_dtype
from judgeloop_common.recipe.backends import EmbeddedBackend

_SLOT = "\x00"

# transformers loads flan-t5's separate output layer rightly, and then asks the user to edit its config.
logging.getLogger("transformers.modeling_utils").addFilter(
    lambda record: "so we will NOT tie them" not in record.getMessage()
)


class YesNoModel:
    """A sequence-to-sequence or causal chat model that answers a question in one forward pass."""

    def __init__(self, config: EmbeddedBackend) -> None:
        with loading(config.model):
            shape = transformers.AutoConfig.from_pretrained(config.model)
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(config.model)
        self._seq2seq = bool(shape.is_encoder_decoder)
        self._yes, self._no = (self._first_tokens(word) for word in ("yes", "no"))
        self._before, self._after = self._frame(config.model)
        if self._seq2seq:
            device = pick_device(config.device)
            with loading(config.model):
                self._model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(
                    config.model, dtype=pick_dtype(config.dtype, device), device_map=device
                )
            speed_up_on_cpu(self._model.eval().requires_grad_(False))
        else:
            self._model = load_causal_lm(
                config.model, dtype=config.dtype, device=config.device, trust_remote_code=False
            )
        self.context = min(context_length(shape), int(self._tokenizer.model_max_length))
        self.batch_tokens = config.batch_tokens or (512 if self._model.device.type == "cpu" else 16_384)

    def encode(self, questions: Sequence[str]) -> list[list[int]]:
        """Tokenize each question inside the chat template. A control token spelt out in one stays text."""
        encoded = self._tokenizer(
            list(questions), add_special_tokens=self._seq2seq, split_special_tokens=True, verbose=False
        )
        return [self._before + ids + self._after for ids in encoded["input_ids"]]

    @torch.inference_mode()
    def answer(self, batch: Sequence[list[int]]) -> list[float]:
        """Return the probability of "yes" against "no" for each encoded question."""
        device = self._model.device
        side = "right" if self._seq2seq else "left"
        rows = [torch.tensor(ids) for ids in batch]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        ids = padded.to(device)  # [questions, tokens]
        mask = (ids >= 0).long()  # [questions, tokens]
        if self._seq2seq:
            start = self._model.generation_config.decoder_start_token_id
            inputs = {"decoder_input_ids": torch.full((len(batch), 1), start, device=device)}
        else:
            inputs = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}  # type: ignore[dict-item]
        output = self._model(input_ids=ids.clamp(min=0), attention_mask=mask, use_cache=False, **inputs)
        logits = output.logits[:, -1].float()  # [questions, vocabulary]
        yes = logits[:, self._yes].logsumexp(1)  # [questions]
        no = logits[:, self._no].logsumexp(1)  # [questions]
        return torch.sigmoid(yes - no).tolist()

    def _first_tokens(self, word: str) -> list[int]:
        spellings = self._tokenizer([word, word.title()], add_special_tokens=False)["input_ids"]
        return sorted({ids[0] for ids in spellings})

    def _frame(self, name: str) -> tuple[list[int], list[int]]:
        """Return the tokens of the chat template before and after the question."""
        if set(self._yes) & set(self._no):
            raise InputError(f'{name} cannot be a judge: "yes" and "no" begin with the same token in it.')
        if self._seq2seq:
            return [], []
        if not self._tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. An embedded judge needs an instruction model.")
        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{_SLOT} Answer yes or no."}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        before, after = self._tokenizer(chat.split(_SLOT), add_special_tokens=False)["input_ids"]
        return before, after
