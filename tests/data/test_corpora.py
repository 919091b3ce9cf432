import json
from functools import partial

import av
import datasets
import numpy as np
import pytest

from hf_tse.data.corpora import Corpus, Entry, write_corpus
from hf_tse.data.loading import list_splits, load_data
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from tests.data import corpus_fixtures
from tests.data.corpus_fixtures import (
    MIXTURES,
    UTTERANCES,
    get_utterance_path,
    make_sources,
    make_utterance,
    read_audio,
    run_prepare,
    write_audio,
)
from tests.data.fixtures import (
    RATE,
    are_samples_equal,
    encode_wav,
    find_offset,
    make_tone,
    make_white_noise,
    measure_rms_db,
)

assert_close = partial(np.testing.assert_allclose, atol=2**-14)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return corpus_fixtures.write_librispeech(tmp_path_factory.mktemp("LibriSpeech"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_libri_rows(data, mixtures, mode="min"):
    expected = [(mixture, source_index) for mixture in mixtures for source_index in range(mixture.count("_") + 1)]
    for row, (mixture, source_index) in zip(data, expected, strict=True):
        utterance, sources = mixture.split("_")[source_index], make_sources(mixture, mode)
        assert (row["mixture_id"], row["speaker_id"], row["utterance_id"]) == (mixture, utterance[:2], utterance)
        assert_close(read_audio(row["mixture"]), sources.sum(0))
        assert_close(read_audio(row["target"]), sources[source_index])
        start = read_audio(row["enrollment"])[:1000]
        (enrolled,) = (item for item in UTTERANCES if np.corrcoef(start, make_utterance(item)[:1000])[0, 1] > 0.9)
        assert enrolled != utterance and enrolled[:2] == utterance[:2]


@pytest.mark.parametrize(
    ("mixtures", "mode"), [(MIXTURES, "min"), (MIXTURES, "max"), (["11-7-0001_22-7-0000_33-7-0002"], "min")]
)
def test_librimix_from_lists(speech, tmp_path, out, mixtures, mode):
    lists = corpus_fixtures.write_list(tmp_path / "lists", mixtures)
    assert run_prepare("librimix", speech, out, "--lists", lists, "--mode", mode) == 0
    assert_libri_rows(load_data(out), mixtures, mode)


def test_librimix_from_generated_tree(speech, tmp_path, out):
    corpus_fixtures.write_tree(tmp_path / "Libri2Mix")
    assert run_prepare("librimix", tmp_path / "Libri2Mix", out, "--transcripts", speech) == 0
    assert_libri_rows(load_data(out), MIXTURES)
    assert [text is not None for text in load_data(out)["text"]] == [True, False, False, True, True, False]


def test_librimix_noise_is_repeated_to_fill_the_mixture(speech, tmp_path, out):
    write_audio(tmp_path / "wham/tt/noise.wav", [np.full(RATE * 3 // 4, 0.05), np.zeros(RATE * 3 // 4)])
    lists = corpus_fixtures.write_list(tmp_path / "lists")
    assert run_prepare("librimix", speech, out, "--lists", lists, "--mode", "max", "--wham", tmp_path / "wham") == 0
    assert_close(read_audio(load_data(out)[2]["mixture"]), make_sources(MIXTURES[1], "max").sum(0) + 0.1)


def test_librimix_uses_published_enrollments(speech, tmp_path, out, capsys):
    positions = [
        (mixture, source_index, item) for mixture in MIXTURES for source_index, item in enumerate(mixture.split("_"))
    ]
    others = [next(other for other in positions if other[2][:2] == item[2][:2] and other != item) for item in positions]
    lines = [f"{item[0]} {item[2]} s{other[1] + 1}/{other[0]}" for item, other in zip(positions, others, strict=True)]
    published, lists = tmp_path / "map_mixture2enrollment", corpus_fixtures.write_list(tmp_path / "lists")
    command = ("librimix", speech, out, "--lists", lists, "--enrollment_lists", f"test={published}")
    published.write_text("\n".join([f"{MIXTURES[0]} 11-7-0000 s2/{MIXTURES[0]}", *lines[1:]]))
    assert run_prepare(*command) == 1 and "not an utterance of this speaker" in capsys.readouterr().err
    published.write_text("\n".join([f"{MIXTURES[0]} 11-7-0000 s1/{MIXTURES[0]}", *lines[1:]]))
    assert (
        run_prepare(*command[:2], tmp_path / "redrawn", *command[3:]) == 0
        and "own utterance" in capsys.readouterr().err
    )
    assert_libri_rows(load_data(tmp_path / "redrawn"), MIXTURES)
    published.write_text("\n".join(lines))
    assert run_prepare(*command) == 0
    for row, (mixture, source_index, _) in zip(load_data(out), others, strict=True):
        assert_close(read_audio(row["enrollment"]), make_sources(mixture)[source_index])


def test_prepared_keywords_occur_in_the_mixture(speech, tmp_path, out, capsys):
    command = ("librimix", speech, out, "--lists", corpus_fixtures.write_list(tmp_path / "lists"), "--keywords", 2)
    assert run_prepare(*command) == 1 and "--mode max" in capsys.readouterr().err
    assert run_prepare(*command, "--word_times", speech / "words.ctm") == 0
    for row in load_data(out):
        assert len(row["text"].split()) == len(row["word_times"]) == len(read_audio(row["mixture"])) * 5 / RATE
        assert len(row["keywords"].split()) == 2 and row["keywords"] in row["text"]


def test_prepared_data_survives_parquet_saving_and_streaming(speech, tmp_path, out):
    lists = corpus_fixtures.write_list(corpus_fixtures.write_list(tmp_path / "lists"), subset="dev-clean")
    assert run_prepare("librimix", speech, out, "--lists", lists, "--mode", "max", "--keywords", 2) == 0
    assert list_splits(out) == ["validation", "test"]
    data = datasets.load_from_disk(out)["test"]
    data.to_parquet(tmp_path / "test.parquet")
    data.save_to_disk(tmp_path / "saved")
    create_scoring_samples = partial(as_samples, settings=DataSettings().for_validation())
    expected = list(create_scoring_samples(data))
    assert len(expected) == 6 and {"enrollment", "keywords", "text"} <= set(expected[0])
    for source in (out, tmp_path / "test.parquet", tmp_path / "saved"):
        for streaming in (False, True):
            again = create_scoring_samples(load_data(source, "test", streaming))
            assert all(are_samples_equal(item, other) for item, other in zip(again, expected, strict=True))


def test_invalid_rows_are_listed_and_nothing_is_written(tmp_path, out, capsys):
    split = corpus_fixtures.write_tree(tmp_path / "tree")
    (split / "mix_clean" / f"{MIXTURES[0]}.wav").unlink()
    write_audio(split / "s2" / f"{MIXTURES[2]}.wav", make_white_noise(0.5, 0))
    assert run_prepare("librimix", tmp_path / "tree", out) == 1
    first, second = capsys.readouterr().err.splitlines()[1:3]
    assert MIXTURES[0] in first and "does not exist" in first and MIXTURES[2] in second and "unequal" in second
    assert [item.name for item in tmp_path.iterdir()] == ["tree"]

    assert run_prepare("librimix", tmp_path / "tree", out, "--skip_bad_rows") == 0
    assert set(load_data(out)["mixture_id"]) == {MIXTURES[1]}
    assert (out / "bad_rows.txt").read_text().splitlines() == [first.strip(), second.strip()]
    assert run_prepare("librimix", tmp_path / "tree", out) == 1 and "exists already" in capsys.readouterr().err


def test_librispeech(speech, out):
    assert run_prepare("librispeech", speech, out, "--splits", "dev", "--word_times", speech / "words.ctm") == 0
    data = load_data(out, "validation")
    assert list(data["utterance_id"]) == UTTERANCES and list_splits(out) == ["validation"]
    assert (data[0]["speaker_id"], data[0]["text"], data[0]["word_times"][2]) == ("11", "w0 w1 w2", [0.4, 0.6])
    assert len(list(as_samples(load_data(out, streaming=True), cues=["enrollment", "keywords"]))) == 18


def test_interrupted_prepare_leaves_no_files(out):
    def interrupt():
        raise KeyboardInterrupt

    entries = [Entry("good", lambda: [{"speaker_id": "a", "audio": encode_wav(make_white_noise(0.1, 0))}])] * 20 + [
        Entry("", interrupt)
    ]
    with pytest.raises(KeyboardInterrupt):
        write_corpus(Corpus(["speaker_id", "audio"], {"train": entries}), out)
    assert not list(out.parent.iterdir())


def test_spatial_corpus(speech, tmp_path, out):
    write_audio(tmp_path / "noise/hum.wav", make_tone(3000, 1))
    for directory in (out, tmp_path / "again"):
        options = ("--noise", tmp_path / "noise", "--splits", "test", "--mixtures", "test=2")
        assert run_prepare("spatial", speech, directory, *options) == 0
    data = load_data(out)
    assert list(data) == list(load_data(tmp_path / "again")) and len(data) == 4
    mixture, first, second = (
        read_audio(data[0]["mixture"]),
        read_audio(data[0]["target"]),
        read_audio(data[1]["target"]),
    )
    assert mixture.shape == (4, 4 * RATE) and np.shape(data[0]["mic_positions"]) == (4, 3)
    assert -10 <= measure_rms_db(first) - measure_rms_db(mixture[0] - first) <= 10
    assert 0.69 < np.square(second).sum() / np.square(mixture[0] - first).sum() < 0.99
    sample = as_samples(data, cues=["direction", "mic_positions"])[1]
    np.testing.assert_allclose((sample["direction"] - data[1]["direction"] + 1) % 360, 1)


def write_video(path, samples):
    """Frame `n` is a gray of 20 + 4 `n` in the middle, and white around it."""
    path.parent.mkdir(parents=True)
    with av.open(path, "w") as file:
        video, audio = (
            file.add_stream("mpeg4", 25, {"qmax": "2"}, width=224, height=224),
            file.add_stream("aac", RATE, layout="mono"),
        )
        for index in range(len(samples) * 25 // RATE):
            image = np.full((224, 224), 255, np.uint8)
            image[48:176, 48:176] = 20 + 4 * index
            file.mux(video.encode(av.VideoFrame.from_ndarray(image, "gray")))
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*video.encode(), *audio.encode(frame), *audio.encode()])


@pytest.mark.parametrize("options", [[], ["--crop_lips"]])
def test_voxceleb2mix(tmp_path, out, options):
    write_video(tmp_path / "dev/mp4/id00001/a_b/00001.mp4", make_white_noise(1.6, 0))
    write_video(tmp_path / "dev/mp4/id00002/-c/00002.mp4", make_white_noise(1.2, 1) / 4)
    (tmp_path / "list.csv").write_text("val,train,id00001,a_b/00001,0,train,id00002,-c/00002,-6.0,1.2\r\n")
    assert run_prepare("voxceleb2mix", tmp_path, out, "--lists", tmp_path / "list.csv", *options) == 0
    data = load_data(out, "validation")
    first, second = (read_audio(row["target"]) for row in data)
    assert_close(read_audio(data[0]["mixture"]), first + second)
    assert measure_rms_db(second) - measure_rms_db(first) == pytest.approx(-6, abs=0.3)
    sample = as_samples(data, DataSettings(segment_seconds=0.4), cues=["video", "lips", "face"])[0]
    frames = find_offset(first, sample["target"]) * 25 / RATE + np.arange(10)
    np.testing.assert_allclose(sample["lips"].mean((1, 2)), 20 + 4 * frames, atol=1.9)


def test_kaldi_reads_segments_and_never_runs_commands(tmp_path, out, capsys):
    full = read_audio(write_audio(tmp_path / "my audio/long.wav", make_white_noise(2, 0)))
    directory = tmp_path / "data" / "dev"
    directory.mkdir(parents=True)
    (directory / "wav.scp").write_text(f"long my audio/long.wav\npiped touch {tmp_path / 'ran'} |\n")
    (directory / "segments").write_text("u1 long 0.5 1.0\nu2 long 1.5 -1\nu3 piped 0 1\nu4 long 3 4\n")
    (directory / "utt2spk").write_text("u1 007\nu2 007\nu3 8\nu4 8\nu5 8\n")
    (directory / "text").write_text("u1 HELLO THERE\n")
    assert run_prepare("kaldi", tmp_path / "data", out, "--skip_bad_rows") == 0
    errors = capsys.readouterr().err
    assert all(part in errors for part in ("u3: ", "never run", "u4: Its segment", "u5: It is not in"))
    first, second = load_data(out, "validation")
    assert (first["speaker_id"], first["text"], second["text"]) == ("007", "HELLO THERE", None)
    assert_close(read_audio(first["audio"]), full[RATE // 2 : RATE])
    assert not (tmp_path / "ran").exists()


def test_wesep_lists_of_2024(tmp_path, out):
    split, directory = corpus_fixtures.write_tree(tmp_path), tmp_path / "test"
    directory.mkdir()
    files = [
        " ".join([item, *(str(split / part / f"{item}.wav") for part in ("mix_clean", "s1", "s2"))])
        for item in MIXTURES
    ]
    (directory / "wav.scp").write_text("\n".join(files))
    (directory / "utt2spk").write_text("\n".join(f"{item} {item[:2]} {item[10:12]}" for item in MIXTURES))
    (directory / "spk1.enroll").write_text(f"{MIXTURES[0]} s2/{MIXTURES[2]}.wav\n{MIXTURES[1]} *22-7-0002 22\n")
    (directory / "single.wav.scp").write_text(f"s2/{MIXTURES[2]}.wav {split}/s2/{MIXTURES[2]}.wav")
    assert run_prepare("wesep", directory, out) == 0
    assert_libri_rows(load_data(out), MIXTURES)


def test_wesep_samples_with_cues(speech, tmp_path, out):
    split, cues = corpus_fixtures.write_tree(tmp_path), tmp_path / "data/test/cues"
    cues.mkdir(parents=True)
    lines = []
    for key in MIXTURES:
        sources = {
            item[:2]: [f"{split}/s{source_index}/{key}.wav"] for source_index, item in enumerate(key.split("_"), 1)
        }
        lines.append(
            {"key": key, "spk": list(sources), "mix": {"default": [f"{split}/mix_clean/{key}.wav"]}, "src": sources}
        )
    (cues.parent / "samples.jsonl").write_text("\n".join(map(json.dumps, lines)))
    key, positions = f"{MIXTURES[0]}::11", [{"spk": "11", "azimuth": np.pi / 2, "elevation": 0}]
    (cues / "fixed_enroll.json").write_text(
        json.dumps({key: [{"path": str(speech / get_utterance_path("11-7-0001"))}]})
    )
    (cues / "spatial.json").write_text(json.dumps({key: {"sources": positions}}))
    assert run_prepare("wesep", tmp_path / "data", out) == 0
    data = load_data(out)
    assert_libri_rows(data, MIXTURES)
    assert data[0]["enrollment"]["path"] == "11-7-0001.flac"
    assert (data[0]["direction"], data[1]["direction"]) == ([[0, 90, 0]], None)


def test_prepare_never_replaces_its_source(speech, capsys):
    assert run_prepare("librispeech", speech, speech) == 1 and "one of the inputs" in capsys.readouterr().err


def test_prepare_removes_the_temporary_directory_of_a_dead_process(speech, out):
    write_audio(out.parent / ".hf-tse-dead/contents/a.wav", make_white_noise(0.1, 0))
    assert run_prepare("librispeech", speech, out, "--splits", "dev") == 0
    assert list(out.parent.iterdir()) == [out]
    assert sorted(path.name for path in out.iterdir()) == [
        "README.md",
        "dataset_dict.json",
        "hf_tse.json",
        "validation",
    ]
