"""`save_pretrained` and `push_to_hub` for configs, models, processors and pipelines."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RevisionNotFoundError
from transformers import Pipeline, ProcessorMixin

from ..utils.files import write_files_atomically
from .cards import CARD_NAME, is_user_written, read_card, retarget_card
from .remote_code import REMOTE_CODE_NAME, build_auto_map, write_remote_code
from .validation import FORMAT_VERSION, check_format_version

logger = logging.getLogger(__name__)

_PUSH_OPTIONS = ("commit_message", "commit_description", "private", "token", "revision", "create_pr", "tags")


def create_repository(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Create `repo_id` if it is missing, and return its full id. Voices are personal data, so None means private."""
    return api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id


def push_directory(
    directory: str | os.PathLike,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: str | Sequence[str] | None = None,
) -> CommitInfo:
    """Upload all files of `directory` as one commit, creating the repository and branch. A user-written card stays."""
    api = HfApi(token=token, library_name="hf_tse")
    repo_id = create_repository(api, repo_id, private)
    if revision not in (None, "main") and not str(revision).startswith("refs/pr"):
        try:
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        except HfHubHTTPError as error:
            # A pull request needs no write access; a branch does.
            if not (create_pr and error.response.status_code == 403):
                raise
    files: dict[str, Path | bytes] = {
        path.relative_to(directory).as_posix(): path for path in sorted(Path(directory).rglob("*")) if path.is_file()
    }
    if files.pop(CARD_NAME, None):
        card, existing_card = read_card(directory), _download_card(api, repo_id, revision)
        if not is_user_written(existing_card):
            files[CARD_NAME] = retarget_card(card, repo_id, revision, tags, existing_card)
        elif card != existing_card:
            logger.warning(f"{repo_id} has a user-written {CARD_NAME}, which is not replaced.")
    return api.create_commit(
        repo_id,
        [CommitOperationAdd(name, content) for name, content in files.items()],
        commit_message=commit_message or "Upload with hf_tse",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )


def _download_card(api: HfApi, repo_id: str, revision: str | None) -> bytes:
    with TemporaryDirectory(prefix="hf-tse-") as cache:
        try:
            return Path(api.hf_hub_download(repo_id, CARD_NAME, revision=revision, cache_dir=cache)).read_bytes()
        except RemoteEntryNotFoundError, RevisionNotFoundError:
            return b""


class HubMixin:
    """Precedes the transformers base class, whose methods copy source files and overwrite cards."""

    save_pretrained: Callable[..., Any]

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing. Loading remote code calls this, and later saves would then copy the class's source file."""

    def push_to_hub(self, repo_id: str, *, max_shard_size: Any = None, **options: Any) -> CommitInfo:
        """Save and upload as one commit. A new repository is private unless `private=False`.

        Args:
            max_shard_size: Ignored. A single weights file leaves no stale shards in the repository.
            options: `commit_message`, `commit_description`, `private`, `token`, `revision`, `create_pr` or `tags`.
        """
        with TemporaryDirectory(prefix="hf-tse-") as directory:
            self.save_pretrained(directory)
            return push_directory(directory, repo_id, **options)

    def _begin_save(self, directory: str | os.PathLike, options: dict[str, Any]) -> Callable[[], Any]:
        """Pop the Hub arguments from `options`, and return a function that pushes if they request it."""
        if Path(directory).is_file():
            raise NotADirectoryError(f"Cannot save into {str(directory)!r}: it is a file.")
        repo_id = options.pop("repo_id", Path(directory).absolute().name)
        push_options = {name: options.pop(name) for name in _PUSH_OPTIONS if name in options}
        should_push = options.pop("push_to_hub", False) and options.get("is_main_process", True)
        return lambda: self.push_to_hub(repo_id, **push_options) if should_push else None


class HubProcessor(HubMixin, ProcessorMixin):
    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        check_format_version(processor_dict)
        arguments = {key: value for key, value in processor_dict.items() if key != "format_version"}
        return super().from_dict(arguments, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        # Without its own `auto_map`, a process that has not imported the package finds no processor.
        auto_map = build_auto_map({"AutoProcessor": type(self)})
        return super().to_dict() | {"format_version": FORMAT_VERSION, "auto_map": auto_map}

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> list[str]:
        push = self._begin_save(save_directory, kwargs | {"push_to_hub": push_to_hub})
        with write_files_atomically(save_directory) as staging:
            paths = ProcessorMixin.save_pretrained(self, staging)
            # A model's remote code may import more classes.
            if not Path(save_directory, REMOTE_CODE_NAME).exists():
                write_remote_code(staging, {"AutoProcessor": type(self)})
        push()
        return [str(save_directory / Path(path).relative_to(staging)) for path in paths]


class HubPipeline(HubMixin, Pipeline):
    def save_pretrained(self, save_directory: str | os.PathLike, **kwargs: Any) -> None:
        """Save the model, the processor and a card."""
        push = self._begin_save(save_directory, kwargs)
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)
        push()
