import pytest
import torch

from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from tests.data.fixtures import (
    are_samples_equal,
    encode_wav,
    make_dataset,
    make_indexed_words,
    make_premixed_row,
    make_tone,
    make_tone_rows,
    measure_pitch,
)

SHORT = {"segment_seconds": 0.3, "enrollment_seconds": 0.3, "stream_rows": 4}


@pytest.fixture(scope="module")
def pairs():
    cues = {"enrollment": encode_wav(make_tone(500, 0.5)), **make_indexed_words(2)}
    return make_dataset([make_premixed_row(index, seconds=0.5, **cues) for index in range(21)])


def create_stream(data, shards=1, seed=0, **settings):
    return as_samples(data.to_iterable_dataset(shards), DataSettings(**SHORT | settings), seed=seed)


@pytest.mark.parametrize("shards", [1, 4])
def test_a_stream_that_is_sorted_by_speaker_is_mixed(shards):
    data = make_dataset(make_tone_rows(speakers=4, clips=9, seconds=0.4))
    samples = create_stream(data, shards, stream_rows=8)
    first = list(samples)
    assert len(first) == 72 and len({sample["mixture_id"] for sample in first}) == 36
    for sample in first:
        target, enrolled = measure_pitch(sample["target"]), measure_pitch(sample["enrollment"])
        assert (
            target != enrolled
            and target // 500 == enrolled // 500 != measure_pitch(sample["mixture"] - sample["target"]) // 500
        )
    assert all(map(are_samples_equal, first, samples.with_lazy_samples(), strict=True))
    samples.set_epoch(1)
    assert not are_samples_equal(first[0], next(iter(samples)))
    assert len(list(create_stream(data, shards, stream_rows=8, samples_per_epoch=50))) == 50


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_row_comes_once_an_epoch_in_a_seeded_order(pairs):
    def list_ids(samples):
        return [sample["mixture_id"] for sample in samples]

    samples = create_stream(pairs, 3)
    first = list_ids(samples)
    assert sorted(first) == sorted(pairs["mixture_id"]) and first == list_ids(create_stream(pairs, 3))
    assert sorted(
        list_ids(torch.utils.data.DataLoader(samples, batch_size=None, num_workers=2, multiprocessing_context="fork"))
    ) == sorted(first)
    samples.set_epoch(1)
    assert first != list_ids(samples)


def test_a_stream_scores_the_same_samples_as_the_table(pairs):
    settings, cues = DataSettings().for_validation(), ["enrollment", "keywords"]
    doubled = make_dataset([*pairs, *pairs])
    stream, table = (as_samples(data, settings, cues=cues) for data in (doubled.to_iterable_dataset(2), doubled))
    assert all(are_samples_equal(sample, other) for sample, other in zip(stream, table, strict=True))


def test_lazy_samples_are_created_on_access():
    broken = make_dataset([make_premixed_row(0, enrollment=b"not audio")])
    (sample,) = create_stream(broken).with_lazy_samples()
    with pytest.raises(ValueError, match="m0"):
        sample["mixture"]
