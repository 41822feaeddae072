"""Repositories on the Hugging Face Hub. A name resolves once to a commit, and every file comes from that commit."""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from vla_rl.contracts import Download, InputError, RunError
from vla_rl.storage import write_text

__all__ = ["Repository", "open_repository", "split_reference"]

T = TypeVar("T")

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?")
"""OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit."""

DEADLINE_S = 8.0  # for the first answer: some networks drop a request and never refuse it
WAITS_S = (0.5, 1.0, 2.0, 4.0, 8.0)  # before each retry

_COMMIT = re.compile(r"[0-9a-f]{40}")
_QUICK_RETRIES = 2  # where the cache can stand in, or the machine may be offline
_LONGEST_WAIT_S = 300.0  # the Hub counts requests in windows of five minutes

_log = logging.getLogger("vla_rl")
_opened: dict[tuple[Path, str], "Repository"] = {}


@dataclass(frozen=True)
class Repository:
    """One commit's files. `folder` holds those that have been downloaded."""

    name: str
    kind: str  # "model" or "dataset"
    commit: str
    sizes: Mapping[str, int]  # in bytes, by relative path
    gated: bool = False
    unreachable: Exception | None = None  # why the Hub cannot be reached, if only the cache can serve
    cache: Path | None = None  # None: the client's own
    _headers: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)

    @property
    def pinned(self) -> str:
        return f"{self.name}@{self.commit}"

    @property
    def folder(self) -> Path:
        return _storage(self.name, self.kind, self.cache) / "snapshots" / self.commit

    def missing(self, patterns: Sequence[str] | None = None) -> list[str]:
        """Return the files that match a pattern (None: all) and are not downloaded yet."""
        wanted = (file for file in self.sizes if patterns is None or any(fnmatch(file, each) for each in patterns))
        return [file for file in wanted if not (self.folder / file).is_file()]

    def downloads(self, what: str, patterns: Sequence[str] | None = None) -> tuple[Download, ...]:
        """Return what `fetch` would download, described to people as `what`."""
        sizes = [self.sizes[file] for file in self.missing(patterns)]
        return (Download(what, self.name, sum(sizes), self.gated),) if sizes else ()

    def fetch(self, patterns: Sequence[str] | None = None, advice: str = "") -> Path:
        """Download the files that match a pattern (None: all), and return `folder`. `advice` ends any error."""
        for file in self.missing(patterns):
            self.fetch_file(file, advice)
        return self.folder

    def fetch_file(self, file: str, advice: str = "") -> Path:
        """Download `file` if the repository has it, and return its local path either way."""
        from huggingface_hub import hf_hub_download

        if file in self.sizes and not (self.folder / file).is_file():
            # The client retries and resumes a download by itself.
            where: dict[str, Any] = {"repo_type": self.kind, "revision": self.commit, "cache_dir": self.cache}
            self._get(file, lambda: hf_hub_download(self.name, file, **where), advice)
        return self.folder / file

    def tensor_types(self, file: str, advice: str = "") -> dict[str, str]:
        """Return the dtype of each tensor in a safetensors `file`. Only its header is transferred."""
        from huggingface_hub import HfApi

        def read() -> Any:
            return HfApi().parse_safetensors_file_metadata(self.name, file, repo_type=self.kind, revision=self.commit)

        if file not in self._headers:
            header = self._get(file, lambda: _retried(read), advice)
            self._headers[file] = {name: tensor.dtype for name, tensor in header.tensors.items()}
        return self._headers[file]

    def _get(self, file: str, request: Callable[[], T], advice: str) -> T:
        try:
            if self.unreachable is not None:
                raise self.unreachable
            return request()
        except Exception as error:  # the client raises errors of several libraries
            raise InputError(
                f"{file} of {self.name} is not downloaded, and the Hugging Face Hub did not provide it. "
                f"{explain(error, self.name, self.kind)} {advice}".strip()
            ) from error


def open_repository(
    reference: str, advice: str = "", kind: str = "model", tags: Sequence[str] = (), other_cache: Path | None = None
) -> Repository:
    """Resolve `reference` to one commit. If the Hub does not answer, the cached commit is used.

    Args:
        reference: OWNER/NAME or OWNER/NAME@REVISION.
        advice: a sentence that ends any error.
        kind: "model" or "dataset".
        tags: revisions to try before `main`, if `reference` names none.
        other_cache: another library's cache, which is used if it has the repository already.
    """
    name, typed = split_reference(reference)
    cache = other_cache if other_cache and _storage(name, kind, other_cache).is_dir() else None
    revisions = [typed] if typed else [*tags, "main"]
    storage, revision = _storage(name, kind, cache), " ".join(revisions)
    if (storage, revision) not in _opened:
        try:
            found = _resolve(name, revisions, kind, cache)
        except Exception as error:
            raise InputError(
                f"'{reference}' is not a folder here, and the Hugging Face Hub did not provide it. "
                f"{explain(error, name, kind)} {advice}".strip()
            ) from error
        _opened[storage, revision] = _opened.setdefault((storage, found.commit), found)
    return _opened[storage, revision]


def forget_repositories() -> None:
    """Let names resolve anew. A later command in the same process should see what has been pushed since."""
    _opened.clear()


def split_reference(reference: str) -> tuple[str, str | None]:
    """Return the name, and the revision or None. Text that is no `HUB_NAME` is returned whole as the name."""
    match = HUB_NAME.fullmatch(reference)
    return (match["name"], match["revision"]) if match else (reference, None)


def is_pinned(reference: object) -> bool:
    """Return whether `reference` is OWNER/NAME@COMMIT."""
    return isinstance(reference, str) and bool(_COMMIT.fullmatch(split_reference(reference)[1] or ""))


def explain(error: BaseException, name: str, kind: str = "model") -> str:
    """Return sentences on why a request about the repository `name` failed, and what to do."""
    from huggingface_hub import constants, errors

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{constants.REPO_TYPES_URL_PREFIXES.get(kind, '')}{name}"
        return f"It is gated: accept its terms at {page}, and run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"It shows no {kind} of that name. Check the spelling; if it is private, run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no such revision. After the @, give one of its branches, tags or commits."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it to download."
    status = _status(error)
    if status in (401, 403):
        return f"Access was refused ({status}). Check the name, and run `hf auth login` with a token that may read it."
    if status == 404:  # a mirror does not say which is missing
        return "It was not found (404). Check the name and the revision."
    if status == 429:
        return "It limits this machine's requests (429). Run `hf auth login` for a higher limit, or try again later."
    if status is not None:
        return f"It answered with the error {status}. Try again later."
    cause = next(iter(str(error).splitlines()), type(error).__name__)[:160]
    return f"The request failed ({cause}). Check the connection and the free disk space."


def _resolve(name: str, revisions: Sequence[str], kind: str, cache: Path | None) -> Repository:
    from huggingface_hub import is_offline_mode

    storage = _storage(name, kind, cache)
    revision = next((each for each in revisions if (storage / "refs" / each).is_file()), revisions[-1])
    reference = storage / "refs" / revision
    known = reference.read_text().strip() if reference.is_file() else revision
    listed = _cached_listing(name, known, kind, cache)
    try:
        answered, info = _first_existing(name, revisions, kind, patient=listed is None)
        sizes = _retried(lambda: _listing(name, info.sha, kind, cache))
    except Exception as error:
        folder = storage / "snapshots" / known
        if not folder.is_dir():
            raise
        if known != revision and not is_offline_mode():
            _log.warning("The cached commit %s of %s is used. %s", known[:12], name, explain(error, name, kind))
        if listed is None:  # an older client has filled the cache, or someone by hand
            files = (path for path in folder.rglob("*") if path.is_file())
            listed = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
        return Repository(name, kind, known, listed, unreachable=error if _status(error) is None else None, cache=cache)
    if (answered, info.sha) != (revision, known):
        with suppress(OSError, RunError):  # a shared cache may be read-only, or another process writing the same
            write_text(storage / "refs" / answered, info.sha)  # as the client does, so that the name works offline
    return Repository(name, kind, info.sha, sizes, bool(info.gated), cache=cache)


def _first_existing(name: str, revisions: Sequence[str], kind: str, patient: bool) -> tuple[str, Any]:
    """Return the first of `revisions` that exists, and the Hub's information on it."""
    from huggingface_hub import HfApi

    def ask() -> Any:
        return HfApi().repo_info(name, repo_type=kind, revision=revisions[0], timeout=2 * DEADLINE_S)

    try:
        return revisions[0], _retried(lambda: _within_deadline(ask), patient)
    except Exception as error:
        if _status(error) != 404 or len(revisions) == 1:
            raise
    return _first_existing(name, revisions[1:], kind, patient)


def _listing(name: str, commit: str, kind: str, cache: Path | None) -> dict[str, int]:
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        # It fetches no file, but keeps the listing in the cache. Offline, that tells absent from not downloaded.
        snapshot_download(name, repo_type=kind, revision=commit, allow_patterns=[], cache_dir=cache)
    if (listed := _cached_listing(name, commit, kind, cache)) is not None:
        return listed
    # The client keeps none in a read-only cache, nor of a gated repository to which it has no access.
    entries = HfApi().list_repo_tree(name, repo_type=kind, revision=commit, recursive=True)
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


def _cached_listing(name: str, commit: str, kind: str, cache: Path | None) -> dict[str, int] | None:
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        files = get_cached_repo_tree(name, repo_type=kind, revision=commit, cache_dir=cache)
        return {file.path: file.size for file in files}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _storage(name: str, kind: str, cache: Path | None) -> Path:
    """The repository's folder in the client's cache."""
    from huggingface_hub import constants

    return Path(cache or constants.HF_HUB_CACHE).expanduser().resolve() / f"{kind}s--{name.replace('/', '--')}"


def _retried(request: Callable[[], T], patient: bool = True) -> T:
    """Return the result of `request`, retried after a passing failure. Unless `patient`, it gives up early."""
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:
            if (wait := _wait_after(error, attempt, patient)) is None:
                raise
        if wait > max(WAITS_S):
            print(f"The Hugging Face Hub limits this machine's requests. Waiting {wait:.0f} s.", file=sys.stderr)
        time.sleep(wait)
        attempt += 1


def _wait_after(error: Any, attempt: int, patient: bool) -> float | None:
    """Return the seconds to wait before the next attempt, or None to give up."""
    from huggingface_hub.utils import parse_ratelimit_headers

    status = _status(error)
    if status is None:
        # The client's major versions use different HTTP libraries, which name this class alike.
        dropped = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        return WAITS_S[attempt] if dropped and attempt < _QUICK_RETRIES else None
    if (status < 500 and status not in (408, 429)) or attempt >= (len(WAITS_S) if patient else _QUICK_RETRIES):
        return None
    headers, asked = error.response.headers, 0
    if status == 429 and patient:
        limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        if limit is not None:
            asked = limit.reset_in_seconds
        elif after.isdecimal():
            asked = int(after)
    return max(WAITS_S[attempt], min(asked, _LONGEST_WAIT_S))


def _status(error: BaseException) -> int | None:
    """The HTTP status, if the Hub answered at all."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _within_deadline(request: Callable[[], T]) -> T:
    """Run `request` for at most `DEADLINE_S`. The client's own timeout does not cover the DNS look-up."""
    results: list[T] = []
    failures: list[Exception] = []

    def run() -> None:
        try:
            results.append(request())
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(DEADLINE_S)
    if results:
        return results[0]
    raise failures[0] if failures else TimeoutError(f"no answer in {DEADLINE_S:g} s")
