"""What a server said went wrong, and when to ask it again."""

import random
from collections.abc import Mapping
from contextlib import suppress

from code_agent.errors import TaskError
from code_agent.faults import model_fault

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60
"""A server that asks for a longer wait than this many seconds is not waited for."""

_STATUSES = {
    "rate_limit_exceeded": 429,
    "invalid_api_key": 401,
    "invalid_prompt": 400,
    "invalid_request_error": 400,
    "model_not_found": 404,
}


class Failure(Exception):
    """One attempt failed. `detail` is the server's error, in any of the shapes that servers give it."""

    def __init__(
        self, detail: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        self._headers = headers or {}
        if isinstance(detail, list) and detail:
            detail = detail[0]
        if isinstance(detail, dict):
            detail = detail.get("error") or detail
        fields = detail if isinstance(detail, dict) else {}
        code, kind = str(fields.get("code") or ""), str(fields.get("type"))
        self.message = str(fields.get("message") or fields.get("detail") or detail or "no reason was given")
        # An error inside a stream has no HTTP status of its own.
        self.status = status or (
            int(code) if code.isdecimal() else _STATUSES.get(code) or _STATUSES.get(kind)
        )
        if code and not code.isdecimal():
            self.message = f"{self.message.rstrip('.')} ({code})"

    def error(self, key: str | None) -> TaskError:
        # Some servers quote the key that they refuse. A very short one is a placeholder, and may be a word.
        message = self.message.replace(key, "[key]") if key and len(key) >= 8 else self.message
        return model_fault(self.status, message[:2000])

    def pause(self, retries: int) -> float:
        """Seconds to wait after this many retries."""
        for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                return max(0.0, float(self._headers[header]) * unit)
        return FIRST_PAUSE * 2.0**retries * random.uniform(0.75, 1)
