import io
import shutil
from pathlib import Path

import pytest

from hf_tse import InputError
from hf_tse.data.corpora import manifest, write_corpus
from hf_tse.data.loading import load_data
from hf_tse.media.sources import SourceFile, restore_stored_files
from tests.data.fixtures import make_premixed_row

pytestmark = pytest.mark.filterwarnings("ignore:.*enroll")


def write_source(directory, columns, *rows):
    directory.mkdir()
    row = make_premixed_row(0, seconds=0.1)
    files = {
        "m.wav": row["mixture"],
        "t.wav": row["target"],
        "cue.bin": b"\0\xff",
        "30.txt": b"30",
        "k.txt": b"hi you\n",
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)
    (directory / "metadata.csv").write_text(
        "\n".join([f"mixture,target,{columns}", *(f"m.wav,t.wav,{row}" for row in rows)])
    )
    return directory


def test_prepared_dataset_embeds_cue_files_without_local_paths(tmp_path):
    columns = "custom_file_name,direction_file_name,keywords_file_name"
    source = write_source(tmp_path / "private", columns, "cue.bin,30.txt,k.txt", ",,")
    write_corpus(manifest(source), tmp_path / "first")
    shutil.rmtree(source)
    assert not any(b"private" in file.read_bytes() for file in (tmp_path / "first").rglob("*.*"))
    # As the Hub would hold it, and prepared once more.
    load_data(tmp_path / "first").to_parquet(tmp_path / "rows.parquet")
    write_corpus(manifest(tmp_path / "rows.parquet"), tmp_path / "second")
    present, absent = load_data(tmp_path / "second")
    assert absent["custom"] is None and present["keywords"] == "hi you" and 30 in present["direction"][0]
    with restore_stored_files(present) as restored:
        copy = Path(restored["custom"])
        assert (copy.name, copy.read_bytes()) == ("cue.bin", b"\0\xff")
        assert restored["mixture"] == present["mixture"]
    assert not copy.parent.exists()


def test_a_cue_is_either_values_or_files(tmp_path):
    with pytest.raises(InputError, match="both `custom` and `custom_file_name`"):
        manifest(write_source(tmp_path / "source", "custom,custom_file_name", "1,", ",cue.bin"))


def test_large_file_object_is_copied_until_released(monkeypatch):
    monkeypatch.setattr("hf_tse.media.sources._MAX_BUFFERED_BYTES", 4)
    source = SourceFile(io.BytesIO(b"0123456789"), "It")
    assert (path := source.content).read_bytes() == b"0123456789"
    del source
    assert not path.parent.exists()


def test_stored_name_cannot_escape_temporary_directory(tmp_path):
    with restore_stored_files({"custom": {"file_name": str(tmp_path / "cue.txt"), "content": b"1"}}) as restored:
        assert Path(restored["custom"]).read_text() == "1" and not (tmp_path / "cue.txt").exists()
    with (
        pytest.raises(InputError, match="no usable name"),
        restore_stored_files({"custom": {"file_name": "..", "content": b""}}),
    ):
        pass
