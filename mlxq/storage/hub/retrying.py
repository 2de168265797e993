"""The policy for trying a request to the Hub again.

The Hub client gives up after 23 seconds, which is too soon for a transfer that takes a day.
"""

import time
from collections.abc import Callable
from typing import TypeVar

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers

from mlxq.runtime import Progress
from mlxq.runtime.wording import time_text
from mlxq.storage.hub.failures import beneath, cause_and_remedy, status_of

Result = TypeVar("Result")

# The total time to wait between the tries of one request. It spans three windows of the rate limit.
_PATIENCE_SECONDS = 15 * 60
_LONGEST_PAUSE = 30
_PASSING_STATUSES = (408, 429)


def may_pass(error: BaseException) -> bool:
    """Whether the same request could succeed later."""
    error = beneath(error) or error
    if status := status_of(error):
        return status in _PASSING_STATUSES or status >= 500
    return isinstance(error, httpx2.TransportError | TimeoutError | ConnectionError)


def _requested_pause(error: BaseException) -> int:
    """Return the seconds that the server has asked us to wait, or 0."""
    headers = getattr(getattr(beneath(error), "response", None), "headers", {})
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1
    after = headers.get("Retry-After", "")
    return int(after) if after.isdigit() else 0


class Retries:
    """Repeats the requests to one repo, and reports each outage once for all threads."""

    def __init__(self, repo_id: str, progress: Progress) -> None:
        self._repo_id = repo_id
        self._progress = progress
        self._is_waiting = False

    def call(self, request: Callable[[], Result]) -> Result:
        """Return the result of the first try that succeeds, or raise the last error."""
        waited = 0.0
        while True:
            try:
                result = request()
            except Exception as error:
                if not may_pass(error) or waited >= _PATIENCE_SECONDS:
                    raise
                self._report(error)
                pause = max(min(waited + 1, _LONGEST_PAUSE), _requested_pause(error))
                pause = min(pause, _PATIENCE_SECONDS)
                time.sleep(pause)
                waited += pause
            else:
                self._is_waiting = False
                return result

    def _report(self, error: BaseException) -> None:
        if not self._is_waiting:
            self._is_waiting = True
            cause, _ = cause_and_remedy(error, self._repo_id)
            self._progress.waiting(
                f"Waiting for {self._repo_id}, since {cause}. Trying again for up to "
                f"{time_text(_PATIENCE_SECONDS)}."
            )
