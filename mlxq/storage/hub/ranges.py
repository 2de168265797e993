"""Fetching a byte range of a Hub file, using the Hub client's session and retries."""

import re

import httpx2
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from mlxq.runtime import HubError
from mlxq.storage.hub.failures import hub_request

# The client retries failed requests itself, but not a response that is cut off.
_TRIES = 4


class _BadReply(Exception):
    """The server responded with different bytes from those that were requested."""


def _check_reply(response: httpx2.Response, commit: str, offset: int) -> None:
    for step in (*response.history, response):
        served = step.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT, commit)
        if served != commit:
            raise _BadReply(f"the reply is from commit {served}, and not from {commit}")
    if response.status_code != 206:
        if offset:
            raise _BadReply("the server does not serve parts of files")
        return
    stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    if stated and int(stated[1]) != offset:
        raise _BadReply(f"the reply starts at byte {stated[1]}, and not at {offset}")


def _request(url: str, commit: str, offset: int, count: int) -> bytearray:
    headers = build_hf_headers()
    headers["Range"] = f"bytes={offset}-{offset + count - 1}"
    headers["Accept-Encoding"] = "identity"
    timeout = 3 * constants.HF_HUB_DOWNLOAD_TIMEOUT
    data = bytearray()
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        _check_reply(response, commit, offset)
        try:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > count:  # The server has sent the whole file.
                    del data[count:]
                    break
        except httpx2.TransportError:
            pass  # The missing part is requested again.
    return data


def fetch_range(repo_id: str, commit: str, name: str, offset: int, count: int) -> bytearray:
    """Return exactly `count` bytes of a file at the given commit.

    Raises:
        HubError: The requests keep failing, or the reply is short or from another commit.
    """
    url = hf_hub_url(repo_id, name, revision=commit)
    data = bytearray()
    with hub_request(f"read part of {name} in", repo_id):
        try:
            for _ in range(_TRIES):
                data += _request(url, commit, offset + len(data), count - len(data))
                if len(data) == count:
                    return data
            raise _BadReply(f"the replies are short, with {len(data)} of {count} bytes")
        except _BadReply as error:
            raise HubError(f"cannot read part of {name} in {repo_id}: {error}") from None
