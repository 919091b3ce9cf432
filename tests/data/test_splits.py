import datasets
import pytest

from hf_tse import InputError
from hf_tse.data.corpora import manifest, write_corpus
from hf_tse.data.loading import load_data
from hf_tse.data.splits import find_splits
from hf_tse.training.recipe import Recipe
from tests.data.corpus_fixtures import write_audio
from tests.data.fixtures import make_dataset, make_white_noise


def find_split_names(directory, *files):
    for file in files:
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        (directory / file).touch()
    return {name: [path.name for path in paths] for name, paths in find_splits(directory).parts.items()}


def test_uppercase_split_directories_are_not_speakers(tmp_path):
    assert find_split_names(tmp_path, "TRAIN/al/1.wav", "Test/bo/1.wav") == {"train": ["TRAIN"], "test": ["Test"]}


def test_val_and_dev_beside_speakers_are_speakers(tmp_path):
    assert find_split_names(tmp_path, "Val/1.wav", "Dev/1.wav", "Bo/1.wav") == {"train": [tmp_path.name]}


def test_test_shards_stay_out_of_training(tmp_path):
    found = find_split_names(tmp_path, "0.parquet", "train_1.parquet", "test_clean.parquet", "my_dev.parquet")
    assert found == {
        "train": ["0.parquet", "train_1.parquet"],
        "test": ["test_clean.parquet"],
        "validation": ["my_dev.parquet"],
    }


def test_nested_splits_are_rejected(tmp_path):
    with pytest.raises(InputError, match="several splits"):
        find_split_names(tmp_path, "train/train-100/al/1.wav", "train/train-360/bo/1.wav")


def test_the_training_data_never_serves_for_validation(tmp_path):
    find_split_names(tmp_path, "dev/al/1.wav")
    assert Recipe(train_data=str(tmp_path)).load_eval_data() is None
    find_split_names(tmp_path, "train/bo/1.wav")
    assert Recipe(train_data=str(tmp_path), train_split="dev").load_eval_data() is None
    assert Recipe(train_data=str(tmp_path)).load_eval_data()[0]["speaker_id"] == "al"


def load_speakers(source, *arguments, **options):
    return list(load_data(source, *arguments, **options)["speaker_id"])


@pytest.mark.parametrize(
    ("train", "test"),
    [("training", "testing"), ("trainset", "testset"), ("train set", "Test Set"), ("tr", "tt"), ("train_data", "test")],
)
def test_split_directory_aliases(tmp_path, train, test):
    find_split_names(tmp_path, f"{train}/al/1.wav", f"{test}/bo/1.wav")
    assert (load_speakers(tmp_path), load_speakers(tmp_path, "test")) == (["al"], ["bo"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["speech_train/al/1.wav", "speech_test/bo/1.wav"], "Name one of its splits: speech_test, speech_train"),
        (["Testing/al/1.wav", "Bo/1.wav"], "'Testing' looks like a split"),
        (["al/train/1.wav", "al/test/2.wav"], "splits test, train inside its speaker directories"),
        (["train/al/1.wav", "training/bo/1.wav"], "the same split"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        find_split_names(tmp_path, *files)
        load_data(tmp_path)


@pytest.mark.parametrize(
    "speakers", [["ab", "tr"], ["Dev Patel", "Val Kilmer"], ["test01", "test02"], ["Tess", "Tristan"]]
)
def test_speaker_names_that_resemble_splits(tmp_path, speakers):
    find_split_names(tmp_path, *(f"{speaker}/1.wav" for speaker in speakers))
    assert load_speakers(tmp_path) == speakers


def test_manifests_named_after_splits(tmp_path):
    find_split_names(tmp_path, "clips/1.wav", "dev.csv")
    for name, speaker in (("train.tsv", "al"), ("Test.tsv", "bo")):
        (tmp_path / name).write_text(f"client_id\tpath\n{speaker}\t1.wav\n")
    assert (load_speakers(tmp_path), load_speakers(tmp_path, "test")) == (["al"], ["bo"])
    (tmp_path / "train.tsv").unlink()
    with pytest.raises(InputError, match=r"Test\.tsv, but no such file for train"):
        load_data(tmp_path)
    find_split_names(tmp_path, "train/cy/1.wav")
    assert (load_speakers(tmp_path), load_speakers(tmp_path, "test")) == (["cy"], ["bo"])


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("layout", ["train/al", "al"])
def test_only_split_is_not_substituted_for_another(tmp_path, layout, prepared):
    source = tmp_path / "source"
    for index in range(2):
        write_audio(source / layout / f"{index}.wav", make_white_noise(0.1, index))
    if prepared:
        write_corpus(manifest(source), source := tmp_path / "prepared")
    assert load_speakers(source) == load_speakers(source, "train") == ["al", "al"]
    for options in ({"split": "test"}, {"default_split": "test"}, {"split": "tset"}, {"default_split": "tset"}):
        if layout == "al" and "test" in options.values():
            assert load_speakers(source, **options) == ["al", "al"]
        else:
            with pytest.raises(InputError, match=r"no split 't(es|se)t'"):
                load_data(source, **options)


def test_library_default_split_name_serves_unless_another_is_requested(tmp_path):
    datasets.DatasetDict(train=make_dataset([{"speaker_id": "al"}])).save_to_disk(tmp_path)
    assert load_speakers(tmp_path, default_split="test") == ["al"]
    with pytest.raises(InputError, match="no split 'test'"):
        load_data(tmp_path, "test")
