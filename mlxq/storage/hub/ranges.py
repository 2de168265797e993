"""Fetching byte ranges of a repo's files, using the Hub client's session.

The Hub limits requests to `/resolve/`, but not those to the signed URL that it redirects to. So
each file is resolved once, and again when its URL has expired.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from mlxq.runtime import HubError, Progress
from mlxq.storage.hub.failures import hub_request
from mlxq.storage.hub.retrying import Retries, may_pass

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 8
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, order=True)
class ByteRange:
    file: str
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


@dataclass(eq=False)
class _Location:
    """The result of resolving a file once."""

    url: str


def concurrently(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Make several requests at a time. After a failure or Ctrl-C, do not wait for the others."""
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_on_hub(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]


class RemoteFiles:
    """The files of a repo at one commit. Any thread can read them."""

    def __init__(self, repo_id: str, commit: str, progress: Progress) -> None:
        self._repo_id = repo_id
        self._commit = commit
        self._retries = Retries(repo_id, progress)
        self._locations: dict[str, _Location] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._cancellations = 0

    def cancel(self) -> None:
        """Make the reads that are in progress end at their next chunk or try."""
        self._cancellations += 1

    def _bad_reply(self, name: str, problem: str) -> HubError:
        return HubError(f"cannot read part of {name} in {self._repo_id}: {problem}")

    def _check_commit(self, name: str, served: str | None) -> None:
        if served not in (None, self._commit):
            raise self._bad_reply(name, f"the reply is from commit {served}, not {self._commit}")

    def _url(self, name: str) -> str:
        return hf_hub_url(self._repo_id, name, revision=self._commit)

    def _location(self, name: str, expired: _Location | None = None) -> _Location:
        with self._locks[name]:
            if self._locations.get(name, expired) is expired:
                # By default, the client asks for Xet's description of the file instead.
                found = get_hf_file_metadata(self._url(name), headers={"Accept": "*/*"})
                self._check_commit(name, found.commit_hash)
                self._locations[name] = _Location(found.location)
            return self._locations[name]

    def _send(self, location: _Location, wanted: ByteRange) -> httpx2.Response:
        headers = build_hf_headers(token=None if _is_on_hub(location.url) else False)
        headers["Range"] = f"bytes={wanted.start}-{wanted.stop - 1}"
        headers["Accept-Encoding"] = "identity"
        session = get_session()
        timeout = 3 * constants.HF_HUB_DOWNLOAD_TIMEOUT
        request = session.build_request("GET", location.url, headers=headers, timeout=timeout)
        response = session.send(request, stream=True)
        try:
            hf_raise_for_status(response)
        except BaseException:
            response.close()
            raise
        return response

    @contextmanager
    def _reply(self, wanted: ByteRange) -> Iterator[httpx2.Response]:
        name = wanted.file
        location = self._location(name)
        try:
            response = self._send(location, wanted)
        except HfHubHTTPError as error:
            # Storage services report an expired signature with various statuses.
            if may_pass(error) or location.url == self._url(name):
                raise
            response = self._send(self._location(name, expired=location), wanted)
        try:
            self._check_commit(name, response.headers.get("X-Repo-Commit"))
            stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if response.status_code != 206 and wanted.start:
                raise self._bad_reply(name, "the server does not serve parts of files")
            if stated and int(stated[1]) != wanted.start:
                raise self._bad_reply(name, f"the reply starts at byte {stated[1]}")
            yield response
        finally:
            response.close()

    def fetch(self, wanted: ByteRange, write: Callable[[bytes], object]) -> None:
        """Pass exactly the bytes of a range to `write`, in order. Every ranged read comes here.

        Raises:
            HubError: The requests keep failing, or the reply is not what was asked for.
        """
        position = wanted.start
        cancellations = self._cancellations

        def check_still_wanted() -> None:
            if cancellations != self._cancellations:
                raise CancelledError

        def fetch_some() -> None:
            nonlocal position
            check_still_wanted()
            first = position
            try:
                with self._reply(ByteRange(wanted.file, position, wanted.stop)) as response:
                    for chunk in response.iter_bytes(_CHUNK_BYTES):
                        check_still_wanted()
                        part = chunk[: wanted.stop - position]
                        write(part)
                        position += len(part)
                        if len(part) < len(chunk):  # The server is sending the whole file.
                            break
            except httpx2.TransportError:
                if position == first:
                    raise
            if position == first:
                raise ConnectionError(f"the reply is {wanted.stop - position} bytes short")

        with hub_request(f"read part of {wanted.file} in", self._repo_id):
            while position < wanted.stop:
                self._retries.call(fetch_some)

    def read(self, wanted: ByteRange) -> bytearray:
        data = bytearray()
        self.fetch(wanted, data.extend)
        return data
