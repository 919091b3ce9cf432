import json

import pytest

from hf_tse import InputError
from hf_tse.data.corpora import Corpus, Entry, write_corpus
from hf_tse.data.loading import load_data
from tests.data.fixtures import make_tone_rows


@pytest.fixture
def prepared(tmp_path):
    entry = Entry("all", lambda: make_tone_rows(speakers=2, clips=2, seconds=0.1))
    write_corpus(Corpus(["speaker_id", "audio"], {"train": [entry]}), tmp_path / "data")
    return tmp_path / "data"


def test_missing_format_version_means_one_and_a_newer_one_is_rejected(prepared):
    path = prepared / "hf_tse.json"
    assert json.loads(path.read_text())["format_version"] == 1
    path.write_text('{"format_version": 2}')
    for source in (prepared, prepared / "train"):
        with pytest.raises(InputError, match=r"format version 2.*Upgrade hf_tse"):
            load_data(source)
    path.unlink()
    assert len(load_data(prepared)) == 4


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("size", [0, 5000, -8])
def test_truncated_arrow_file_is_named(prepared, size, streaming):
    (path,) = prepared.glob("train/*.arrow")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match=f"{path.name}' is truncated"):
        load_data(prepared, streaming=streaming)


def test_missing_arrow_file_and_truncated_parquet_file_are_named(prepared, tmp_path):
    load_data(prepared).to_parquet(path := tmp_path / "rows.parquet")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"rows\.parquet' is truncated"):
        load_data(path)
    (path,) = prepared.glob("train/*.arrow")
    path.unlink()
    with pytest.raises(InputError, match=f"incomplete.*{path.name}"):
        load_data(prepared)
