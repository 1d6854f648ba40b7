"""Fetches a GGUF file from the Hugging Face hub, as OWNER/REPO/FILE.gguf or OWNER/REPO:TYPE."""

import re
from pathlib import Path

from huggingface_hub import (
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    scan_cache_dir,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from partywall.engine.checkpoint import explained
from partywall.engine.download_progress import download_bar
from partywall.engine.gguf.description import description_of, write_description
from partywall.engine.gguf.file_header import parse_header
from partywall.engine.gguf.split_files import PART, names_of_parts
from partywall.engine.gguf.typed_metadata import GgufMetadata
from partywall.errors import SetupError

_SECONDS_TO_ANSWER = 60
_MOST_NAMED = 30


def describe_from_the_hub(repo: str, wanted: str, revision: str | None) -> Path:
    """`wanted` is a file's name, or a type such as Q4_K_M. This downloads the weights too."""
    with explained(repo, revision):
        name = wanted if wanted.lower().endswith(".gguf") else _of_type(repo, wanted, revision)
    source = f"{repo}/{name}"
    later = names_of_parts(name)[1:]
    with explained(repo, revision, name):
        if not isinstance(try_to_load_from_cache(repo, name, revision=revision), str):
            _refuse_early(repo, name, revision)
        first = _download(repo, name, revision)
    commit = first.parents[name.count("/")].name  # as the hub's cache names the folder
    for part in later:
        with explained(repo, commit, part):
            _download(repo, part, commit)
    return write_description(first, source, commit)


def _of_type(repo: str, wanted: str, revision: str | None) -> str:
    names = [name for name in _listing(repo, revision) if _starts_a_model(name)]
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    matches = [name for name in names if ending.search(PART.sub(".gguf", name))]
    if len(matches) == 1:
        return matches[0]
    if not names:
        raise SetupError(f"{repo} has no GGUF files")
    problem = f"several {wanted} files" if matches else f"no {wanted} file"
    choices = ", ".join(sorted(matches or names)[:_MOST_NAMED])
    raise SetupError(f"{repo} has {problem}; give {repo}/FILE, with one of {choices}")


def _starts_a_model(name: str) -> bool:
    is_later_part = (part := PART.search(name)) and int(part[1]) != 1
    is_vision_tower = "mmproj" in name.lower()
    return name.lower().endswith(".gguf") and not (is_later_part or is_vision_tower)


def _listing(repo: str, revision: str | None) -> list[str]:
    try:
        return list_repo_files(repo, revision=revision)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:  # the client lets its transport's errors through
        if cached := _cached_listing(repo, revision or "main"):
            return cached
        raise


def _cached_listing(repo: str, revision: str) -> list[str]:
    try:
        repos = scan_cache_dir().repos
    except errors.CacheNotFound:
        return []
    return [
        file.file_path.relative_to(snapshot.snapshot_path).as_posix()
        for cached in repos
        if (cached.repo_type, cached.repo_id) == ("model", repo)
        for snapshot in cached.revisions
        if revision in (*snapshot.refs, snapshot.commit_hash)
        for file in snapshot.files
    ]


def _refuse_early(repo: str, name: str, revision: str | None) -> None:
    """Reads only the header, so that a model that cannot be served costs no long download."""
    source = f"{repo}/{name}"
    url = hf_hub_url(repo, name, revision=revision)
    with get_session().stream(
        "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=_SECONDS_TO_ANSWER
    ) as response:
        hf_raise_for_status(response)
        header = parse_header(response.iter_bytes(), source)
    description_of(GgufMetadata(source, header.metadata), [], [])


def _download(repo: str, name: str, revision: str | None) -> Path:
    bar = download_bar(f"{repo}/{name}", enabled=True, of_one_file=True)
    return Path(hf_hub_download(repo, name, revision=revision, tqdm_class=bar))
