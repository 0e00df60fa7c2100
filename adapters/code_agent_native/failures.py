"""What a server said went wrong, and when to ask it again."""

import json
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from code_agent.adapter import TaskError
from code_agent.adapter.support import LONGEST_PAUSE, MAX_RETRIES, model_fault

FIRST_PAUSE = 0.5

_STATUSES = {
    429: re.compile("rate_limit_(exceeded|error)"),
    401: re.compile("authentication_error|invalid_api_key"),
    402: re.compile("billing_error"),
    403: re.compile("permission_error"),
    404: re.compile("model_not_found|not_found_error"),
    413: re.compile("request_too_large"),
    400: re.compile("invalid_(prompt|request_error)|data_residency_mismatch|image|_policy"),
}
"""An error inside a stream has no HTTP status, only one of these codes or types."""


class Failure(Exception):
    """One attempt failed. `detail` is the server's error, in any of the shapes that servers give it."""

    def __init__(
        self, detail: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        self._headers = headers or {}
        if isinstance(detail, str):
            with suppress(ValueError, RecursionError):
                detail = json.loads(detail)
        if isinstance(detail, list) and detail:
            detail = detail[0]
        if isinstance(detail, dict):
            detail = detail.get("error") or detail
        self.fields = fields = detail if isinstance(detail, dict) else {}
        code, kind = str(fields.get("code") or ""), str(fields.get("type"))
        self.message = str(fields.get("message") or fields.get("detail") or detail or "no reason was given")
        self.status = status or _status(code) or _status(kind)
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
        if re.search(r"input token count.{0,40} exceeds", self.message):
            self.message = f"{self.message.rstrip('.')} (the context window)"

    def error(self, key: str | None) -> TaskError:
        # Some servers quote the key that they refuse. A very short one is a placeholder, and may be a word.
        message = self.message.replace(key, "[key]") if key and len(key) >= 8 else self.message
        return model_fault(self.status, message[:2000])

    def pause(self, retries: int) -> float | None:
        """Seconds to wait after this many retries, or None if the request must not be sent again."""
        told = self._headers.get("x-should-retry")
        if retries == MAX_RETRIES or not (told == "true" or (told != "false" and self.error(None).retryable)):
            return None
        if (wait := self._named_wait()) is not None:
            return wait if wait <= LONGEST_PAUSE else None
        return FIRST_PAUSE * 2.0**retries * random.uniform(0.75, 1)

    def _named_wait(self) -> float | None:
        for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                return max(0.0, float(self._headers[header]) * unit)
        with suppress(KeyError, ValueError, OverflowError):
            # A date that has passed shows only that the clocks differ.
            if (date := parsedate_tz(self._headers["retry-after"])) and (
                wait := mktime_tz(date) - time.time()
            ) > 0:
                return wait
        return self._wait


def _status(code: str) -> int | None:
    if code.isdecimal():
        return int(code) if len(code) < 10 else None
    return next((status for status, codes in _STATUSES.items() if codes.search(code)), None)
