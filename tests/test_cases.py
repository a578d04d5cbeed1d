"""Inputs modelled on public data sets and bug reports, each with the result in its `case.md`."""

import shutil

import numpy as np
import pytest

import wsuic_tf
from wsuic_tf import UserError

DOG = "A brown dog runs over the lawn."
BENCH = "Two children sit on a red bench."
BICYCLE = "A woman rides a bicycle by the river."
CAPTIONS = {"a.jpg": [DOG], "b.jpg": [BENCH], "c.jpg": [BICYCLE]}


@pytest.fixture
def enter_case(shared_data, tmp_path, monkeypatch):
    """Makes a copy of a case the working directory."""

    def copy_and_enter(name):
        shutil.copytree(shared_data.parent / "cases" / name, tmp_path / name)
        (tmp_path / name).chmod(0o755)
        monkeypatch.chdir(tmp_path / name)

    return copy_and_enter


def prepare(images="photos", **options):
    return wsuic_tf.prepare("data", images, **options)


def compute_scores(results, references):
    return wsuic_tf.evaluate(results, references).scores.overall


def get_captions(dataset, split="train"):
    return {row["file_name"]: list(row["captions"]) for row in dataset.split(split).annotations}


def get_sentences(dataset):
    return [row["text"] for row in dataset.sentences]


def get_objects(dataset):
    return {
        row["file_name"]: {dataset.objects.names[i] for i in np.flatnonzero(row["objects"])}
        for row in dataset.split("train").annotations
    }


@pytest.mark.parametrize(
    ("case", "images", "captions"),
    [
        ("label-studio-exports", "photos", "min.json"),
        ("label-studio-exports", "photos", "full.json"),
        ("parquet-and-tar", "photos", "metadata.parquet"),
        ("parquet-and-tar", "shard.tar", "shard.tar"),
        ("sidecar-caption-suffix", "photos", "photos"),
        ("textcaps-data-list", "photos", "captions.json"),
        ("token-file-language-tag", "photos", "captions.txt"),
        ("vizwiz-flags", "photos", "val.json"),
    ],
)
def test_each_image_gets_its_caption(enter_case, case, images, captions):
    enter_case(case)
    assert get_captions(prepare(images, captions=captions)) == CAPTIONS
    assert get_sentences(prepare(images, sentences=captions)) == [DOG, BENCH, BICYCLE]


def test_empty_image_id_is_named(enter_case):
    enter_case("empty-image-id")
    with pytest.raises(UserError, match="the image_id of entry 2 is empty"):
        compute_scores("results.json", "references.json")


def test_split_directories_are_held_out(enter_case):
    enter_case("imagefolder-split-folders")
    dataset = prepare(captions="photos")
    captions = [list(get_captions(dataset, split).values()) for split in ("train", "val", "test")]
    assert captions == [[[DOG]], [[BENCH]], [[BICYCLE]]]


def test_label_studio_task_number_is_not_the_image(enter_case):
    enter_case("label-studio-id-as-image")
    expected = {f"{number}.jpg": [f"This describes photo {number}."] for number in (1, 2, 3)}
    assert get_captions(prepare(captions="export.json")) == expected


@pytest.mark.parametrize("objects", ["prob.csv", "wide_json.json"])
def test_negative_labels_are_not_positives(enter_case, objects):
    enter_case("negative-labels")
    assert get_objects(prepare(sentences="sentences.txt", objects=objects))["a.jpg"] == {"dog"}


def test_prediction_column_is_scored(enter_case):
    enter_case("results-prediction-column")
    scores = compute_scores("results.csv", "references.json")
    assert scores["Bleu_4"] == pytest.approx(0, abs=1e-6) and scores["Bleu_1"] > 0.1


def test_test_split_is_held_out_beside_blank_splits(enter_case):
    enter_case("split-spellings")
    dataset = prepare(captions="captions.csv")
    assert get_captions(dataset) == {"a.jpg": ["A dog runs."], "b.jpg": ["A cat sits."]}
    assert get_captions(dataset, "test") == {"c.jpg": ["A bus waits."]}


def test_start_and_end_markers_are_dropped(enter_case):
    enter_case("start-end-markers")
    dataset = prepare(captions="captions.csv")
    tokens = dataset.split("train").annotations[0]["tokens"][0]
    assert dataset.vocabulary.decode(tokens) == "a brown dog runs over the lawn"
    assert not [word for word in dataset.vocabulary.words[4:] if not word.isalpha()]
    assert compute_scores("results.json", "references.json")["Bleu_4"] == pytest.approx(1)


def test_stray_quote_is_rejected_by_line(enter_case):
    enter_case("stray-quotes")
    with pytest.raises(UserError, match="line 2: a double quote"):
        prepare(captions="open.tsv")


@pytest.mark.parametrize(
    ("case", "sentences", "column", "expected"),
    [
        ("table-as-sentences", "reports.csv", "findings", [DOG, BENCH, BICYCLE]),
        ("table-as-sentences", "regions.txt", "column6", [DOG, BENCH, BICYCLE]),
        (
            "unknown-columns",
            "other_header.csv",
            "content",
            ["A dog runs across a field.", "Two people, waiting."],
        ),
        ("unknown-columns", "pandas.csv", "0", ["A dog runs.", "Two people, waiting."]),
    ],
)
def test_table_needs_its_text_column(enter_case, case, sentences, column, expected):
    enter_case(case)
    with pytest.raises(UserError, match=f"'{column}'.*--text_column"):
        prepare(sentences=sentences)
    assert get_sentences(prepare(sentences=sentences, text_column=column)) == expected


def test_misspelt_column_is_rejected(enter_case):
    enter_case("start-end-markers")
    with pytest.raises(UserError, match="--text_column=captoin"):
        prepare(captions="captions.csv", text_column="captoin")
    with pytest.raises(UserError, match="--results_column=captoin"):
        wsuic_tf.evaluate("captions.csv", "references.json", results_column="captoin")


def test_unspaced_chinese_is_split_by_character(enter_case):
    enter_case("unspaced-chinese")
    assert {len(word) for word in prepare(captions="captions.txt").vocabulary.words[4:]} == {1}
    # The results share only a full stop with their references.
    assert compute_scores("results.json", "captions.txt")["Bleu_1"] < 0.15


def test_spacing_of_chinese_does_not_change_the_score(enter_case):
    enter_case("unspaced-results-spaced-references")
    assert compute_scores("results.json", "references.json")["Bleu_4"] == pytest.approx(1)


def test_vizwiz_canned_captions_are_not_references(enter_case, caplog):
    enter_case("vizwiz-flags")
    assert compute_scores("results.json", "val.json")["Bleu_4"] == pytest.approx(0, abs=1e-6)
    assert "6 captions marked is_rejected or is_precanned" in caplog.text


def test_yolo_directory_labels_three_images(enter_case):
    enter_case("yolo-label-folder")
    objects = get_objects(prepare(sentences="sentences.txt", objects="labels"))
    assert objects == {"a.jpg": {"dog"}, "b.jpg": {"bench"}, "c.jpg": {"bicycle"}}
