"""What a server returns, as text for the policy. OpenEnv's tool results have MCP's shape."""

import json
from collections.abc import Mapping
from typing import Any


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(result: Any) -> str:
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return "" if result is None else as_text(result)
    text = "\n".join(map(_block_text, result["content"])) or result_text(result.get("structured_content"))
    return f"Error: {text}" if result.get("is_error") and not text.startswith("Error") else text


def _block_text(block: Any) -> str:
    if not isinstance(block, Mapping):
        return as_text(block)
    inner = block.get("resource") or block
    if isinstance(text := inner.get("text"), str):
        return text
    return f"[{inner.get('uri') or block.get('type')}, not shown]"
