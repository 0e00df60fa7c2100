"""What a server said went wrong, and when to ask it again."""

import json
import random
import re
from collections.abc import Mapping
from contextlib import suppress

from code_agent.errors import TaskError
from code_agent.faults import model_fault

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60
"""A server that asks for a longer wait than this many seconds is not waited for."""

_STATUSES = {
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "authentication_error": 401,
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
        if isinstance(detail, str):
            with suppress(ValueError):
                detail = json.loads(detail)
        if isinstance(detail, list) and detail:
            detail = detail[0]
        if isinstance(detail, dict):
            detail = detail.get("error") or detail
        self.fields = fields = detail if isinstance(detail, dict) else {}
        code, kind = str(fields.get("code") or ""), str(fields.get("type"))
        self.message = str(fields.get("message") or fields.get("detail") or detail or "no reason was given")
        # An error inside a stream has no HTTP status of its own.
        self.status = status or (
            int(code) if code.isdecimal() else _STATUSES.get(code) or _STATUSES.get(kind)
        )
        if code and not code.isdecimal():
            self.message = f"{self.message.rstrip('.')} ({code})"
        if status and 300 <= status < 400 and (place := self._headers.get("location")):
            self.message = f"the server redirects to {place}; if that is right, change the base URL"
        self._wait: float | None = None
        self._read_googles_details(str(fields.get("details")))

    def _read_googles_details(self, details: str) -> None:
        if "API_KEY_INVALID" in details:  # sent as a 400
            self.status = 401
        if self.status == 429 and "PerMinute" in details and "PerDay" not in details:
            self.message = (
                "the limit on requests or tokens in a minute was reached"  # worded as a spent quota
            )
        if delay := re.search(r"'retryDelay': '(\d+(\.\d+)?)s'", details):
            self._wait = float(delay[1])
        if re.search(r"input token count.* exceeds", self.message):
            self.message = f"{self.message.rstrip('.')} (the context window)"

    def error(self, key: str | None) -> TaskError:
        # Some servers quote the key that they refuse. A very short one is a placeholder, and may be a word.
        message = self.message.replace(key, "[key]") if key and len(key) >= 8 else self.message
        return model_fault(self.status, message[:2000])

    def pause(self, retries: int) -> float:
        """Seconds to wait after this many retries."""
        for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                return max(0.0, float(self._headers[header]) * unit)
        if self._wait is not None:
            return self._wait
        return FIRST_PAUSE * 2.0**retries * random.uniform(0.75, 1)
