"""Reads the ways of naming a model on the hub: an id with a tag and a revision, or a URL."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from huggingface_hub.constants import DEFAULT_REVISION

from outsize.checkpoint.gguf.file_selection import is_gguf
from outsize.errors import InputError

_REPO = re.compile(
    r"(?!.*(--|\.\.))"  # The hub forbids these anywhere.
    r"(\w[\w.-]{0,95}/)?"  # The owner.
    r"\w([\w.-]{0,94}\w)?",  # The repository.
    re.ASCII,
)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+=-]{0,99}(/\w[\w.+=-]{0,99}){0,4}")
"""A revision is also a path in the cache, so it must stay inside `refs/`."""
_ID = re.compile(r"(?P<repo>[^:@]*)(:(?P<tag>[^@]*))?(@(?P<revision>[^:]*)(:(?P<late_tag>.*))?)?")
_URL_PREFIX = re.compile(r"^(https://)?(huggingface\.co|hf\.co)/")
_URL_PATH = re.compile(
    r"(?P<repo>[^/:@]+/[^/:@]+)"
    r"(/(?P<view>tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(/(?P<path>.+))?"
)


@dataclass(frozen=True)
class HubAddress:
    """A repository, a revision of it, and a tag that chooses among its GGUFs or is empty."""

    repo: str
    revision: str = DEFAULT_REVISION
    tag: str = ""

    @classmethod
    def parse(cls, text: str) -> "HubAddress | None":
        """Return the parts of `text`, or None if it is neither a hub id nor a model's URL."""
        is_url = _URL_PREFIX.match(text) is not None
        text = _URL_PREFIX.sub("", text)
        if is_url:
            text = text.partition("?")[0]
        text = text.rstrip("/")
        url = _URL_PATH.fullmatch(text) if is_url else None
        address = cls._from_url(url) if url else cls._from_id(text)
        if address is None or not _REPO.fullmatch(address.repo):
            return None
        if is_gguf(address.repo) and "/" not in address.repo:  # It is a local file that is missing.
            return None
        if not _REVISION.fullmatch(address.revision):
            raise InputError(
                f"{address.revision!r} is not the name of a branch, a tag or a commit. "
                f"Give one after the @, as in {address.repo}@main."
            )
        return address

    @classmethod
    def _from_id(cls, text: str) -> "HubAddress | None":
        match = _ID.fullmatch(text)
        if match is None or (match["tag"] and match["late_tag"]):
            return None
        revision = DEFAULT_REVISION if match["revision"] is None else match["revision"]
        return cls(match["repo"], revision, match["tag"] or match["late_tag"] or "")

    @classmethod
    def _from_url(cls, match: re.Match[str]) -> "HubAddress | None":
        """Read the URL of a repository, of a GGUF in it, or of a folder of GGUFs."""
        path = unquote(match["path"] or "")
        if path and not is_gguf(path) and match["view"] != "tree":
            return None
        return cls(match["repo"], unquote(match["revision"] or DEFAULT_REVISION), path)

    @property
    def name(self) -> str:
        """The repository and any revision, as in `org/name@v1`."""
        return self.repo if self.revision == DEFAULT_REVISION else f"{self.repo}@{self.revision}"

    @property
    def tagged_name(self) -> str:
        """The name with any tag, as in `org/name@v1:Q4_K_M`."""
        return f"{self.name}:{self.tag}" if self.tag else self.name
