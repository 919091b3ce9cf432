import json

import datasets
import pytest

from hf_tse import InputError
from hf_tse.cli import main
from hf_tse.data import loading
from hf_tse.data.corpora import manifest, write_corpus
from hf_tse.data.loading import list_splits, load_data
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from hf_tse.data.storage import DatasetMetadata
from hf_tse.training.recipe import load_recipe
from hf_tse.training.run import build_trainer
from tests.data.fixtures import encode_wav, make_dataset, make_premixed_row, make_white_noise
from tests.training import runs

LABELS = ["Train", "TEST", "training ", "dev", "test", "Valid"]
EXPECTED = {"train": ["m0", "m2"], "test": ["m1", "m4"], "validation": ["m3", "m5"]}


def write_manifest(directory, labels=LABELS, name="metadata.csv"):
    rows = []
    for index, label in enumerate(labels):
        values = make_premixed_row(index, seconds=0.3, enrollment=encode_wav(make_white_noise(0.3, 50 + index)))
        for role in ("mixture", "target", "enrollment"):
            (directory / f"{role}{index}.wav").write_bytes(values[role])
            values[role] = f"{role}{index}.wav"
        rows.append(values | ({} if label is None else {"Split": label}))
    lines = map(json.dumps, rows)
    if name.endswith(".csv"):
        lines = [",".join([*values, "Split"]), *(",".join(row.values()) for row in rows)]
    (directory / name).write_text("\n".join(lines))
    return directory / name


def make_labeled_rows(labels=LABELS):
    return make_dataset([make_premixed_row(index, seconds=0.1, split=label) for index, label in enumerate(labels)])


def load_ids_by_split(source, streaming=False):
    return {name: [row["mixture_id"] for row in load_data(source, name, streaming)] for name in list_splits(source)}


def write_source(form, directory):
    if form == "parquet":
        make_labeled_rows().to_parquet(directory / "rows.parquet")
    elif form in ("saved", "labels"):
        (make_labeled_rows() if form == "saved" else make_labeled_rows().class_encode_column("split")).save_to_disk(
            directory
        )
    elif form == "directory":
        write_manifest(directory)
    else:
        return write_manifest(directory, name=f"rows.{form}")
    return directory


@pytest.mark.parametrize("form", ["csv", "jsonl", "directory", "parquet", "saved", "labels"])
def test_the_column_gives_the_splits(form, tmp_path):
    (tmp_path / "in").mkdir()
    source = write_source(form, tmp_path / "in")
    assert load_ids_by_split(source) == load_ids_by_split(source, streaming=True) == EXPECTED
    with pytest.raises(InputError, match="extra"):
        load_data(source, "extra")
    write_corpus(manifest(source), tmp_path / "out")
    assert load_ids_by_split(tmp_path / "out") == EXPECTED


@pytest.mark.parametrize(
    ("name", "label", "location"),
    [("a.csv", "", "line 2"), ("a.csv", None, "line 2"), ("a.csv", "N/A", "line 2"), ("a.jsonl", None, "Row 0")],
)
def test_row_without_split_is_invalid(name, label, location, tmp_path):
    source = write_manifest(tmp_path, [label, *LABELS[1:]], name)
    for load in (load_data, list_splits):
        with pytest.raises(InputError, match=f"{location}.*no `split`"):
            load(source)
    with pytest.warns(UserWarning, match="1 left out"):
        write_corpus(manifest(source), tmp_path / "out", skip_bad_rows=True)
    assert load_ids_by_split(tmp_path / "out") == EXPECTED | {"train": ["m2"]}


def test_train_and_evaluate_select_their_splits(tmp_path, tiny_model_directory):
    source = write_manifest(tmp_path)
    recipe = load_recipe(runs.write_recipe(tmp_path / "recipe.yaml", source), {"output_dir": str(tmp_path / "run")})
    trainer = build_trainer(recipe)
    assert [sample["mixture_id"] for sample in trainer.train_dataset] == EXPECTED["train"]
    assert [sample["mixture_id"] for sample in trainer.eval_dataset] == EXPECTED["validation"]
    scores = tmp_path / "scores.csv"
    assert main(["evaluate", str(source), "--model", str(tiny_model_directory), "-o", str(scores)]) == 0
    assert [json.loads(line.split(",")[1]) for line in scores.read_text().splitlines()[1:]] == EXPECTED["test"]


def test_split_column_on_the_hub(monkeypatch):
    def load_dataset(name, streaming=False):
        return {"train": make_labeled_rows().to_iterable_dataset() if streaming else make_labeled_rows()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(loading, "download_metadata", lambda name: DatasetMetadata())
    assert load_ids_by_split("someone/rows") == EXPECTED
    with pytest.raises(InputError, match="without streaming"):
        load_data("someone/rows", streaming=True)


@pytest.mark.filterwarnings("ignore:.*enroll")
@pytest.mark.parametrize("streaming", [False, True])
def test_divided_data_keeps_its_splits_but_never_trains_on_a_mix(streaming, tmp_path):
    mixed, held_out = make_labeled_rows(["train", "test-clean"]), make_labeled_rows(["test", "dev"])
    datasets.DatasetDict(train=mixed, test=held_out).save_to_disk(tmp_path)
    assert list_splits(tmp_path) == ["train", "test"]
    with pytest.raises(InputError, match="mixes held-out rows"):
        list(as_samples(load_data(tmp_path, "train", streaming)))
    assert len(list(as_samples(load_data(tmp_path, "train", streaming), DataSettings().for_validation()))) == 2
    assert len(list(as_samples(load_data(tmp_path, "test", streaming)))) == 2


def test_misspelled_label_is_an_invalid_row(tmp_path):
    source = write_manifest(tmp_path, ["train", "training", "train", "trian", "test"])
    with pytest.raises(InputError, match=r"'m3'.*'trian'. Did you mean 'train'"):
        load_data(source)


def test_rows_of_a_custom_split_are_reported(tmp_path):
    source = write_manifest(tmp_path, ["train", "extra"])
    with pytest.warns(UserWarning, match="requested by name: extra"):
        assert list(load_data(source)["mixture_id"]) == ["m0"]
    assert list(load_data(source, "extra")["mixture_id"]) == ["m1"]


@pytest.mark.parametrize("column", ["set", "Subset", "partition"])
def test_column_aliases(column, tmp_path):
    source = write_manifest(tmp_path)
    source.write_text(source.read_text().replace("Split", column))
    assert load_ids_by_split(source) == EXPECTED
    with pytest.raises(InputError, match=f"`{column}` column mixes held-out rows"):
        as_samples(make_labeled_rows().rename_column("split", column))


@pytest.mark.parametrize("labels", [["clean", "other"], ["cv", "librispeech"], ["train-clean-100", "train-other-500"]])
def test_subset_column_without_held_out_rows_does_not_divide(labels, tmp_path):
    make_labeled_rows(labels).rename_column("split", "subset").save_to_disk(tmp_path)
    assert load_ids_by_split(tmp_path) == {"train": ["m0", "m1"]}


def test_streamed_class_labels_are_checked():
    stream = make_labeled_rows(["train", "test"]).class_encode_column("split").to_iterable_dataset()
    with pytest.raises(InputError, match="mixes held-out rows with others: 'test', 'train'"):
        list(as_samples(stream))
