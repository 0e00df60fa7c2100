"""Turns Codex's reports of a failed model request into our errors."""

import re

from code_agent.adapter import TaskError
from code_agent.adapter.support import model_fault, server_words
from code_agent_codex.settings import Json

_STATUSES = {
    "unauthorized": 401,
    "modelNotFound": 404,
    "contextWindowExceeded": 413,
    "rateLimitExceeded": 429,
    "internalServerError": 500,
    "serverOverloaded": 503,
    "flexUnavailable": 503,
    "policyCapacityUnavailable": 503,
}
_BROKEN = re.compile(r"stream disconnected|connection failed|error sending request|timed out|timeout", re.I)


def fault(error: Json) -> TaskError:
    """Classify Codex's report of a failed model request."""
    message, info = error["message"], error.get("codexErrorInfo") or "other"
    if details := error.get("additionalDetails"):
        message = details if message.startswith("Reconnecting") else f"{message} {details}"
    message = server_words(message)  # a 400 comes as the server's whole body
    if isinstance(info, dict):
        detail = next(iter(info.values()), None)
        status = detail.get("httpStatusCode") if isinstance(detail, dict) else None
        return model_fault(status or (429 if "rate limit" in message.lower() else None), message)
    if info.endswith(("usageLimitExceeded", "SpendLimitExceeded")):
        status = 402
    else:
        status = _STATUSES.get(info, None if _BROKEN.search(message) else 400)
    # That status only stands for the kind of fault; Codex does not pass on the real one.
    return model_fault(status, message, guessed=True)


def long_wait(said: str) -> TaskError:
    """The error for a request whose retry is not waited for, from the words of Codex's log."""
    status = re.search(r"status:? (\d{3})", said)
    return model_fault(int(status[1]) if status else 429, said)
