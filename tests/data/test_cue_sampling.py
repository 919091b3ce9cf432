"""A plug-in's time-aligned cue is cropped with the audio."""

from types import SimpleNamespace

import numpy as np
import pytest

from hf_tse import CuePreparer
from hf_tse.data import cue_selection
from hf_tse.data.corpora import manifest, write_corpus
from hf_tse.data.loading import load_data
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from tests.data.corpus_fixtures import write_audio
from tests.data.fixtures import RATE, encode_wav, find_offset, make_dataset, make_white_noise

FRAME_RATE = 64
FRAME_LENGTH = RATE // FRAME_RATE
# Frame `n` holds `n + 1` in each of its two channels.
FRAMES = np.arange(1.0, 2 * FRAME_RATE + 1)[:, None].repeat(2, 1)


class EEGPreparer(CuePreparer):
    arguments = ("eeg",)
    frame_rates = {"eeg": FRAME_RATE}


@pytest.fixture(autouse=True)
def register_plugin(monkeypatch):
    monkeypatch.setattr(cue_selection, "CUES", {"eeg": SimpleNamespace(preparer_class=EEGPreparer)})


def assert_aligned(sample, seed):
    offset = find_offset(make_white_noise(2, seed), sample["target"])
    is_active = sample["target"][FRAME_LENGTH // 2 :: FRAME_LENGTH] != 0
    expected = np.where(is_active, offset / FRAME_LENGTH + 1 + np.arange(FRAME_RATE // 2), 0)
    assert np.array_equal(sample["eeg"], expected[:, None].repeat(2, 1))
    return offset


@pytest.mark.parametrize("prepared", [False, True])
def test_plugin_file_is_cropped_in_premixed_rows(tmp_path, prepared):
    source = write_audio(tmp_path / "source/a.wav", make_white_noise(2, 0)).parent
    np.save(source / "eeg.npy", FRAMES)
    (source / "metadata.csv").write_text("mixture,target,eeg_file_name\n" + "a.wav,a.wav,eeg.npy\n" * 4)
    if prepared:
        write_corpus(manifest(source), source := tmp_path / "prepared")
    samples = as_samples(load_data(source), DataSettings(segment_seconds=0.5), cues=["eeg"])
    assert len({assert_aligned(sample, 0) for sample in samples}) > 2


def test_plugin_array_is_cropped_and_delayed_in_dynamic_mixing():
    rows = [{"audio": encode_wav(make_white_noise(2, seed)), "speaker_id": seed, "eeg": FRAMES} for seed in range(3)]
    samples = as_samples(make_dataset(rows), DataSettings(segment_seconds=0.5, overlap_ratio=(0, 0)), cues=["eeg"])
    assert len({assert_aligned(sample, int(sample["speaker_id"])) for sample in samples}) > 2
    assert {bool(sample["eeg"][0].any()) for sample in samples} == {False, True}
