"""One error code for each way in which a model server fails, whichever vendor relays it."""

import json
import re
from contextlib import suppress

from code_agent.errors import ErrorCode, TaskError

MAX_RETRIES = 4
"""How often an adapter repeats one model request after a retryable fault."""
LONGEST_PAUSE = 60
"""A server that asks for a longer wait than this many seconds is not waited for."""

_OVERFLOW = re.compile(r"prompt is too long|context.(length|window)|maximum context|context size", re.I)
_QUOTA = re.compile(
    r"insufficient.quota|current quota|quota exceeded|credit.balance|(usage|spend).limit", re.I
)
_ADVICE: dict[ErrorCode, str] = {
    "auth": "Check the API key, or log in again.",
    "rate_limit": "Wait and try again, or run fewer tasks at once.",
    "quota": "Add credit to the account, or use another adapter.",
    "unavailable": "Check the base URL, or try again later.",
    "context_overflow": "Shorten the prompt, or use a model with a larger window.",
    "bad_request": "Check the model's name and the options.",
}


def model_fault(status: int | None, message: str, *, guessed: bool = False) -> TaskError:
    """Classify a failed model request. `status` is None when the connection failed or broke off.

    A `guessed` status only stands for the kind of fault, and is not reported.
    """
    code: ErrorCode
    if status == 402 or _QUOTA.search(message):
        code = "quota"
    elif status in (401, 403):
        code = "auth"
    elif status == 429:
        code = "rate_limit"
    elif status == 413 or _OVERFLOW.search(message):
        code = "context_overflow"
    elif status is None or status in (408, 409) or status >= 500:
        code = "unavailable"
    else:
        code = "bad_request"
    status = None if guessed else status
    what = "The model request failed" + (f" with HTTP {status}" if status else "")
    return TaskError(code, f"{what}: {message.strip().rstrip('.')}. {_ADVICE[code]}", status=status)


def server_words(body: str) -> str:
    """The message in an error's body, which a vendor may relay whole."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return str(json.loads(body)["error"]["message"])
    return body[:2000]


def crash(program: str, exit_code: int | None, stderr: str) -> TaskError:
    """The error for a vendor process that ended by itself."""
    ending = f" Its standard error ends:\n{stderr.strip()[-2000:]}" if stderr.strip() else ""
    return TaskError("crashed", f"{program} ended with exit code {exit_code}; run the task again.{ending}")
