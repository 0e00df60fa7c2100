"""What a model can take in, by its name. genai-prices knows windows too, but takes half a second to load."""

import re

_TEXT_ONLY = re.compile(
    r"gpt-3|gpt-4(-0|-32k|$)|o[13]-mini|gpt-oss|claude-3-5-haiku|deepseek(?!.*(vl|ocr|vision))"
    r"|codestral|mixtral|open-mistral|mistral-(nemo|7b)|llama-?3(\.[13]|[-:]|$)|qwen[\d.]*-coder|qwen3(:|$|-\d+b)"
    r"|kimi-k2-|smollm"
)

# The first match counts. Where a family's members differ, it has the smallest of their windows.
_WINDOWS = {
    r"claude-(3|haiku-4|(opus|sonnet)-4(-[015]|-\d{8}|$))": 200_000,
    r"claude-": 1_000_000,
    r"gpt-3": 16_000,
    r"gpt-4\.1": 1_000_000,
    r"gpt-4(o|-turbo)|o1-(mini|preview)|gpt-5.*-chat|gpt-5\.3$": 128_000,
    r"gpt-4": 8_000,
    # Of a 400,000-token window, 128,000 are kept for the reply.
    r"gpt-5(\.[123]|-|$)|gpt-5.*-(mini|nano)": 272_000,
    r"gpt-[56]": 922_000,
    r"o\d": 200_000,
    r"gemini-": 1_000_000,
    r"deepseek-(v4|flash)": 1_000_000,
    r"deepseek-(chat|reasoner|r1$)": 64_000,
    r"codestral": 256_000,
    r"deepseek-|gpt-oss|llama-|qwen|kimi-|(mi|dev|magi|mini)stral|pixtral": 128_000,
}


def has_vision(model: str) -> bool:
    """False for the models that are known to take only text."""
    return not _TEXT_ONLY.match(_bare(model))


def context_window(model: str) -> int | None:
    """How many tokens a request to a hosted model may hold."""
    name = _bare(model)
    return next((size for pattern, size in _WINDOWS.items() if re.match(pattern, name)), None)


def _bare(model: str) -> str:
    return model.rpartition("/")[2].lower()
