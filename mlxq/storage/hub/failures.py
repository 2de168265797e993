"""Turning the Hub client's errors into one line with the cause and the remedy."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import constants, errors

from mlxq.runtime import HubError, MlxqError, cause_text

Result = TypeVar("Result")

_SLOWEST_BYTES_A_SECOND = 50_000
CONFLICTS = (409, 412)
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
CHANGED = "the repo has changed since the upload was planned, so nothing was uploaded"


class RequestFailed(HubError):
    """A possibly temporary failure. Unlike a refusal by mlxq, the same upload is worth retrying."""


def status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def beneath(error: BaseException | None) -> BaseException | None:
    """Return the underlying error. The client wraps those of a download and of a large upload."""
    wrappers = errors.LocalEntryNotFoundError, RuntimeError, RequestFailed
    while error and error.__cause__ and type(error) in wrappers:
        error = error.__cause__
    return error


def _servers_reason(error: BaseException) -> str:
    return cause_text(getattr(error, "server_message", None) or "")


def cause_and_remedy(error: BaseException, repo_id: str) -> tuple[str, str]:
    """Describe an error of the Hub client. The remedy may be empty."""
    error = beneath(error) or error
    status = status_of(error)
    if isinstance(error, errors.GatedRepoError):
        return "it is gated", f"accept its terms at https://huggingface.co/{repo_id}, and {LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision", ""
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"the repo was not found ({status})",
            f"check the name, or if it is private, {LOG_IN}",
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and it is not in the cache", ""
    if status is None:
        if isinstance(error, ValueError) or getattr(error, "errno", None):
            return cause_text(error), ""
        return f"the connection to the Hub failed ({cause_text(error)})", "check the network"
    if status in CONFLICTS:
        return CHANGED, ""
    reason = _servers_reason(error)
    reply = f"({status}: {reason})" if reason else f"({status})"
    if status >= 500:
        return f"the Hub had a server error {reply}", "try again later"
    # A 403 has many causes, such as a full quota, and the server's reason names the right one.
    needs_token = "" if reason else "use a token with permission for this repo"
    known = {
        401: (f"the Hub rejected the token {reply}", LOG_IN),
        403: (f"the Hub denied access {reply}", needs_token),
        404: (f"the Hub answered not found {reply}", "check the name"),
        429: (f"the Hub is limiting requests {reply}", "try again later"),
    }
    return known.get(status, (f"the Hub refused {reply}", ""))


def in_time(request: Callable[[], Result], patience: float = 3, sent_bytes: int = 0) -> Result:
    """Make a request with a timeout, for calls where the Hub client has none.

    Args:
        patience: The timeout, as a multiple of the client's download timeout.
        sent_bytes: The size of the request. A larger request gets more time.
    """
    seconds = patience * constants.HF_HUB_DOWNLOAD_TIMEOUT + sent_bytes / _SLOWEST_BYTES_A_SECOND
    outcome: Future[Result] = Future()

    def make_request() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    # Use a daemon thread, so that a hung request does not keep the process alive.
    threading.Thread(target=make_request, name="mlxq-hub", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"it timed out after {seconds:.0f} s")
    return outcome.result()


@contextmanager
def hub_request(action: str, repo_id: str, afterwards: str = "") -> Iterator[None]:
    """Convert any error from the Hub client into one line: "cannot ACTION REPO: the cause"."""
    try:
        yield
    except MlxqError:
        raise
    except Exception as error:  # The client also raises the errors of its HTTP library and of Xet.
        cause = "; ".join(filter(None, cause_and_remedy(error, repo_id)))
        raise RequestFailed(f"cannot {action} {repo_id}: {cause}{afterwards}") from error
