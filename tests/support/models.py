"""Tiny random-weight models, with a byte-level tokenizer, built on the spot."""

import io
import json
from pathlib import Path

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
VOCAB_SIZE = 320
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_TILE = (512, 512)
"""Needs no resizing, which vLLM does with torchvision, and the tests' own environment with Pillow."""

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOW = {"sliding_window": 8}
_SOME_WINDOWS = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_QWEN_WINDOWS = _SOME_WINDOWS | {"use_sliding_window": True}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "head_dim": 16}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
_EXTRAS = {
    "qwen3_moe": _EXPERTS,
    "granite": {"logits_scaling": 4.0},
    **dict.fromkeys(("mistral", "ministral3", "phi3", "starcoder2"), _WINDOW),
    **dict.fromkeys(("cohere2", "exaone4", "gemma3_text", "ministral", "olmo3"), _SOME_WINDOWS),
    "smollm3": _QWEN_WINDOWS,
    "mixtral": _WINDOW | {"num_local_experts": 4},
    "qwen2_moe": _QWEN_WINDOWS | _EXPERTS | _SHARED_EXPERT,  # its window is only in its mask
    "gemma2": _WINDOW | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5},
    "gemma4_text": {
        "sliding_window": 8,
        "num_hidden_layers": 4,
        "layer_types": 2 * _SOME_WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1},
    "qwen3_5_text": _LINEAR_ATTENTION,
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_next"), _LINEAR_ATTENTION | _EXPERTS | _SHARED_EXPERT),
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 4, "intermediate_size_mlp": 128},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "full_attention", "moe"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
}
_TEXT_DECODERS = {"gemma3": "gemma3_text", "mistral3": "mistral", "llama4": "llama4_text"}
"""Of the vision models that train on text alone."""
_UNUSED_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def tiny_tokenizer(image_tokens=(), chat_template=CHAT_TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{i}" for i in range(VOCAB_SIZE - len(tokens) - len(image_tokens))] + [*image_tokens]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*SPECIAL_TOKENS, *image_tokens])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=chat_template
    )


def tiny_config(architecture, **changes):
    """For a vision model that trains on text alone, `changes` go to the text decoder."""
    from transformers import AutoConfig

    decoder = _TEXT_DECODERS.get(architecture, architecture)
    settings = _SHAPE | _EXTRAS.get(decoder, {}) | changes
    if decoder != architecture:
        settings = {"text_config": settings | {"model_type": decoder}, "vision_config": dict(_UNUSED_ENCODER)}
    return AutoConfig.for_model(architecture, **settings)


def save_tiny_model(folder, architecture="llama", **changes):
    """Write a causal model and its tokenizer to `folder`, and return the folder."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if architecture in _TEXT_DECODERS else AutoModelForCausalLM
    model = auto.from_config(tiny_config(architecture, **changes))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a state that lasts, so that losing it shows
            torch.nn.init.constant_(parameter, -4)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_tiny_vision_model(folder, architecture="qwen2_5_vl", **changes):
    """Write a vision model, its tokenizer and its processor to `folder`, and return the folder.

    `changes` go to the text decoder. Qwen gives an image a token for each 28 by 28 pixels, and 4 to 16 in
    all. Idefics3 cuts it into at most four tiles and an overview, of 4 tokens each.
    """
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    family = _idefics if architecture in ("idefics3", "smolvlm") else _qwen_vl
    tokenizer, settings, files = family(architecture)
    settings["text_config"] = _SHAPE | {"hidden_size": 128} | settings["text_config"] | changes
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, tie_word_embeddings=False, **settings)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (Path(folder) / name).write_text(json.dumps(content))
    return folder


def _vision_template(image):
    parts = f"{{% for p in m.content %}}{{{{ p.text if p.type == 'text' else '{image}' }}}}{{% endfor %}}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return CHAT_TEMPLATE.replace("{{ m.content }}", content)


def _qwen_vl(architecture):
    names = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    template = _vision_template("<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer = tiny_tokenizer(names.values(), template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text = {"rope_parameters": rope}
    encoder = {"depth": 2, "num_heads": 2, "patch_size": 14, "initializer_range": 0.1}
    if architecture == "qwen2_vl":
        encoder |= {"embed_dim": 64, "hidden_size": 128}
    else:
        encoder |= {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
    if architecture == "qwen2_5_vl":
        encoder |= {"fullatt_block_indexes": [1], "window_size": 56}
    if architecture.startswith("qwen3"):
        encoder |= {"num_position_embeddings": 16}
        rope |= {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
    if architecture.startswith("qwen3_vl"):
        encoder |= {"deepstack_visual_indexes": [0, 1]}
    if architecture.startswith("qwen3_5"):
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    if architecture.endswith("moe"):
        text |= _EXTRAS["qwen3_moe"]
    settings = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2}
    images |= {"temporal_patch_size": 2, "min_pixels": 4 * 28 * 28, "max_pixels": 16 * 28 * 28}
    settings |= {"text_config": text, "vision_config": encoder}
    return tokenizer, settings, {"preprocessor_config.json": images}


def _idefics(architecture):
    tokens = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens += ["<global-img>", "<fake_token_around_image>", "<end_of_utterance>", "<image>"]
    tokenizer = tiny_tokenizer(tokens, _vision_template("<image>"))
    encoder = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = {
        "text_config": {"model_type": "llama"},
        "vision_config": encoder | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1},
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }
    kind = "Idefics3" if architecture == "idefics3" else "SmolVLM"
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    files = {
        "preprocessor_config.json": {"image_processor_type": f"{kind}ImageProcessor"} | sizes,
        "processor_config.json": {"processor_class": f"{kind}Processor", "image_seq_len": 4},
    }
    return tokenizer, settings, files


def small_smolvlm(folder):
    """SmolVLM-256M-Instruct with a processor that makes one tile of an image, in place of a dozen or more."""
    from huggingface_hub import snapshot_download

    source = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in Path(source).iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": 512}}
            (Path(folder) / file.name).write_text(json.dumps(settings))
        else:
            (Path(folder) / file.name).symlink_to(file.resolve())
    return folder


def draw_image(colour="red", shape="circle", size=(84, 56)):
    """A PNG file of a circle, square or triangle on white."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, "white")
    pen, circle = ImageDraw.Draw(image), (size[0] / 2, size[1] / 2, min(size) * 0.4)
    if shape == "circle":
        pen.circle(circle[:2], circle[2], fill=colour)
    else:
        pen.regular_polygon(circle, {"triangle": 3, "square": 4}[shape], fill=colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def save_random_adapter(model_folder, folder, seed=1, rank=8, layers=None):
    """Write a PEFT adapter that really changes the model, and return the folder."""
    import torch
    from peft import LoraConfig, get_peft_model

    from judgeloop_common.model.pretrained import load_causal_lm, lora_targets

    model = load_causal_lm(str(model_folder), dtype="float32", device="cpu", trust_remote_code=False)
    torch.manual_seed(seed)
    targets = layers or ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    adapted = get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=32, target_modules=lora_targets(model, targets))
    )
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    adapted.save_pretrained(folder)
    return folder
