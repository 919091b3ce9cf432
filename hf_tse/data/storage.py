"""Datasets in Arrow or Parquet files, and the metadata file of a prepared dataset."""

import glob
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.packaged_modules.arrow.arrow import Arrow
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError

from ..errors import InputError
from ..utils.arrow import disable_decoding
from ..utils.tables import read_json_object

FORMAT_VERSION = 1
METADATA_FILE = "hf_tse.json"
_ARROW_END_MARKER = b"\xff\xff\xff\xff\x00\x00\x00\x00"


@dataclass(frozen=True)
class DatasetMetadata:
    """The contents of `METADATA_FILE`. The defaults describe a dataset without one. For `naming`, see `Splits`."""

    format_version: int = 1
    naming: Literal["explicit", "implicit", "none"] = "implicit"

    def save(self, directory: Path) -> None:
        (directory / METADATA_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n", "utf-8")


def read_metadata(directory: Path) -> DatasetMetadata:
    """Read the metadata of a dataset or of one of its split directories, and reject a newer format."""
    path = (directory.absolute().parent if is_saved_dataset(directory) else directory) / METADATA_FILE
    values = read_json_object(path) if path.is_file() else {}
    if (version := values.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"The dataset {str(path.parent)!r} has format version {version!r}, but this hf_tse reads versions up to "
            f"{FORMAT_VERSION}. Upgrade hf_tse."
        )
    return DatasetMetadata(version, values.get("naming", "implicit"))


def download_metadata(hub_id: str) -> DatasetMetadata:
    try:
        return read_metadata(Path(hf_hub_download(hub_id, METADATA_FILE, repo_type="dataset")).parent)
    except EntryNotFoundError, RepositoryNotFoundError:
        # `datasets` reports a missing repository.
        return DatasetMetadata()


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file()


def list_saved_splits(directory: Path) -> list[str]:
    """Return the splits of a saved `datasets.DatasetDict`, or none for any other directory."""
    path = directory / "dataset_dict.json"
    return read_json_object(path)["splits"] if path.is_file() else []


def open_parquet(files: list[Path], streaming: bool) -> Any:
    for file in files:
        try:
            pq.read_metadata(file)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"The Parquet file {str(file)!r} is truncated or damaged: {error}") from None
    # `load_dataset` would report each call to a server.
    return disable_decoding((datasets.IterableDataset if streaming else datasets.Dataset).from_parquet(_escape(files)))


def open_saved_dataset(directory: Path, streaming: bool) -> Any:
    """Open what `datasets.Dataset.save_to_disk` wrote."""
    files = [directory / entry["filename"] for entry in read_json_object(directory / "state.json")["_data_files"]]
    try:
        for file in files:
            _check_end_marker(file)
        if streaming:
            # The pages of a memory map would count as the process's memory.
            return disable_decoding(Arrow(data_files=_escape(files)).as_streaming_dataset("train"))
        return disable_decoding(datasets.load_from_disk(str(directory)))
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"The dataset {str(directory)!r} is incomplete or damaged: {error}") from None


def _check_end_marker(path: Path) -> None:
    """Arrow reads a file that is truncated between two batches without an error."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_ARROW_END_MARKER), 0))
        if file.read() != _ARROW_END_MARKER:
            raise InputError(f"The Arrow file {str(path)!r} is truncated. Copy or prepare the dataset again.")


def _escape(files: list[Path]) -> list[str]:
    return [glob.escape(str(file.absolute())) for file in files]
