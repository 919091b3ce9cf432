"""The card of a prepared dataset, and its upload to the Hub."""

from collections import Counter

import datasets
from huggingface_hub import DatasetCard, DatasetCardData, HfApi

from ...utils.files import as_path
from ..schema import get_row_kind
from ..storage import METADATA_FILE, read_metadata
from .corpus import Corpus, PathLike


def render_card(corpus: Corpus, counts: dict[str, Counter[str]]) -> str:
    """`datasets.load_dataset` finds the splits through the card's metadata."""
    data_files = [{"split": split, "path": f"{split}/*.arrow"} for split in counts]
    metadata = DatasetCardData(
        license=corpus.license or None,
        task_categories=["audio-to-audio"],
        tags=["hf_tse"],
        configs=[{"config_name": "default", "data_files": data_files}],
    )
    sizes = "\n".join(f"| {split} | {count['rows']} |" for split, count in counts.items())
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n"
        f"# {get_row_kind(corpus.columns).capitalize()} rows for target speaker extraction\n\n"
        f"Made by `hf-tse prepare`. {corpus.credit}\n\n| Split | Rows |\n|---|---|\n{sizes}\n"
    )


def push_corpus(directory: PathLike, repo_id: str, private: bool = True) -> str:
    """Upload the output of `write_corpus` as Parquet, and return its URL.

    Args:
        private: For a new repository. Voices are personal data, and most corpora may not be redistributed.
    """
    directory, api = as_path(directory), HfApi()
    read_metadata(directory)
    datasets.load_from_disk(directory).push_to_hub(repo_id, private=private)
    repo = api.create_repo(repo_id, repo_type="dataset", private=private, exist_ok=True)
    if (path := directory / METADATA_FILE).is_file():
        api.upload_file(path_or_fileobj=path, path_in_repo=METADATA_FILE, repo_id=repo.repo_id, repo_type="dataset")
    card = DatasetCard.load(repo.repo_id, repo_type="dataset")
    if not card.text.strip():
        local_card = DatasetCard.load(directory / "README.md")
        card.text = local_card.text
        for name in ("license", "tags", "task_categories"):
            card.data[name] = local_card.data.get(name)
        card.push_to_hub(repo.repo_id, repo_type="dataset")
    return str(repo)
