"""The evaluate subcommand: alignment, output files and flags."""

import csv
import json
import subprocess
import sys

import pytest

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.metrics.evaluation import evaluate
from wsuic_tf.core.readers.image_names import ImageMatcher

NAMES = ["dog.jpg", "men.jpg", "girl.jpg"]
CAPTIONS = ["A dog is running on the grass.", "two men\r\nplay a game", "a girl eats"]
REFERENCES = [
    ["a dog runs on the grass", "a brown dog is running"],
    ["two men play football", "men playing a game on the grass"],
    ["a child eats cake", "a little girl is eating a cake"],
]
CIDER = pytest.approx(2.295573, abs=1e-6)


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, value):
        (tmp_path / name).write_text(value if isinstance(value, str) else json.dumps(value))
        return tmp_path / name

    return write_file


@pytest.fixture
def write_results(write_file):
    def write_results(images=NAMES, captions=CAPTIONS, name="results.json"):
        pairs = zip(images, captions, strict=False)
        return write_file(
            name, [{"image_id": image, "caption": text} for image, text in pairs][::-1]
        )

    return write_results


@pytest.fixture
def references(write_file):
    """In COCO's format, with ids 0 to 2."""
    images = [{"id": index, "file_name": name} for index, name in enumerate(NAMES)]
    annotations = [
        {"image_id": index, "caption": text}
        for index, group in enumerate(REFERENCES)
        for text in group
    ]
    return write_file("references.json", {"images": images, "annotations": annotations})


@pytest.fixture
def karpathy(write_file):
    """The three images as the val split, and two more as the test split."""
    names, groups = [*NAMES, "x.jpg", "y.jpg"], [*REFERENCES, ["a dog"], ["a cake"]]
    images = [
        {"filename": name, "split": split, "sentences": [{"raw": text} for text in group]}
        for name, group, split in zip(names, groups, ["val"] * 3 + ["test"] * 2, strict=True)
    ]
    return write_file("karpathy.json", {"images": images})


@pytest.mark.parametrize("images", [NAMES, [0, 1, 2], ["0", "1", "2"], [f"v/{n}" for n in NAMES]])
def test_results_match_images_by_name_or_id(write_results, references, images):
    assert evaluate(write_results(images), references).scores.overall["CIDEr"] == CIDER


def test_references_may_be_a_token_file(write_results, write_file):
    lines = [
        f"{name}#{index}\t{text}\n"
        for name, group in zip(NAMES, REFERENCES, strict=True)
        for index, text in enumerate(group)
    ]
    assert (
        evaluate(write_results(), write_file("token.txt", "".join(lines))).to_json()["CIDEr"]
        == CIDER
    )


def test_one_whole_split_is_scored_and_part_of_one_is_not(write_results, karpathy):
    assert evaluate(write_results(), karpathy).scores.overall["CIDEr"] == CIDER
    with pytest.raises(UserError, match=r"lacks 1 of the 3 images in the val split .*girl.jpg"):
        evaluate(write_results(NAMES[:2]), karpathy)
    with pytest.raises(UserError, match="cover different images"):
        evaluate(
            write_results(), karpathy, compare=write_results(["x.jpg", "y.jpg"], name="test.json")
        )


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([0, 1], r"lacks 1 of the 3 images .*\(girl.jpg\); pass --common_images"),
        ([0, 1, 7], r"lacks 1 .* and has 1 image with no reference .*\(7\)"),
        ([7, 8, 9], "no image in common: the first has 9, 8, 7, the second dog.jpg"),
        ([0, 1, 1], "more than one caption for image 1"),
        ([0, 1, "men.jpg"], "more than one caption for the image named men.jpg and 1"),
        ([], "holds no captions"),
    ],
)
def test_mismatch_raises_user_error_without_output(
    write_results, references, tmp_path, images, message
):
    with pytest.raises(UserError, match=message):
        evaluate(write_results(images), references, output=tmp_path / "scores.json")
    assert not (tmp_path / "scores.json").exists()


def test_common_images_are_scored_on_request(write_results, references, caplog):
    evaluation = evaluate(write_results([0, 1, 7]), references, common_images=True)
    assert evaluation.image_count == 2
    assert evaluation.scores.per_image["Bleu_1"] == pytest.approx([1, 1])
    assert "left out" in caplog.text


def test_output_never_replaces_an_input_or_a_directory(write_results, references, tmp_path):
    with pytest.raises(UserError, match="is an input"):
        evaluate(write_results(), references, per_image=references, overwrite=True)
    with pytest.raises(UserError, match="is a directory"):
        evaluate(write_results(), references, output=tmp_path)
    with pytest.raises(UserError, match=r"\.csv or \.json"):
        evaluate(write_results(), references, per_image=tmp_path / "scores.xlsx")


@pytest.mark.parametrize(
    ("keyword", "name"), [("output", "s.json"), ("per_image", "s.json"), ("per_image", "s.csv")]
)
def test_only_an_earlier_output_is_replaced_without_overwrite(
    write_results, references, keyword, name
):
    path = write_results(name=name)
    content = path.read_bytes()
    with pytest.raises(UserError, match="--overwrite"):  # Before the missing input is read.
        evaluate(path.with_name("missing.json"), references, **{keyword: path})
    assert path.read_bytes() == content
    results = write_results()
    evaluate(results, references, ["bleu"], compare=results, overwrite=True, **{keyword: path})
    evaluate(results, references, ["cider"], **{keyword: path})
    assert b"CIDEr" in path.read_bytes()


def test_symlink_output_is_written_through(write_results, references, tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "target.json")
    evaluate(write_results(), references, output=tmp_path / "link.json")
    assert json.loads((tmp_path / "target.json").read_text())["CIDEr"] == CIDER


def test_column_flags_select_columns(write_file):
    rows = [{"key": n, "a": "x", "b": text} for n, text in zip(NAMES, CAPTIONS, strict=True)]
    results = write_file("results.json", rows)
    rows = [{"key": n, "a": texts, "b": "x"} for n, texts in zip(NAMES, REFERENCES, strict=True)]
    references = write_file("references.json", rows)
    columns = {"image_column": "key", "results_column": "b", "text_column": "a"}
    assert evaluate(results, references, **columns).scores.overall["CIDEr"] == CIDER
    for keyword in columns:
        with pytest.raises(UserError, match=f"--{keyword}=typo"):
            evaluate(results, references, **columns | {keyword: "typo"})


def test_results_with_one_file_name_are_matched_by_id(write_file, monkeypatch):
    score_name, calls = ImageMatcher._score_name, []
    monkeypatch.setattr(
        ImageMatcher, "_score_name", lambda *args: calls.append(None) or score_name(*args)
    )
    rows = [{"image_id": i, "file_name": "image.jpg", "caption": f"dog {i}"} for i in range(3000)]
    evaluation = evaluate(write_file("a.json", rows[::-1]), write_file("b.json", rows), ["rouge"])
    assert (evaluation.image_count, evaluation.scores.overall) == (3000, {"ROUGE_L": 1})
    assert len(calls) <= len(rows)


def test_unspaced_results_match_segmented_references(write_file, caplog):
    results = write_file("results.json", {"a.jpg": "小狗在花园里追一个球"})
    references = write_file("references.json", {"a.jpg": ["小狗 在 花园 里 追 一个 球"]})
    evaluation = evaluate(results, references, ["rouge"])
    assert evaluation.scores.overall == {"ROUGE_L": 1}
    assert "1 image, scored by character" in str(evaluation)
    assert "not split into words in the same way" in caplog.text
    assert evaluate(results, references, ["rouge"], tokenize="words").to_json() == {"ROUGE_L": 0}
    assert "use --tokenize=characters" in caplog.text
    with pytest.raises(UserError, match="--tokenize=letters is invalid"):
        evaluate(results, references, tokenize="letters")


@pytest.mark.parametrize(
    ("results", "references", "expected_bleu_4"),
    [
        ("start-end-markers/results.json", "references.json", 1),
        ("unspaced-chinese/results.json", "captions.txt", 0),
        ("unspaced-results-spaced-references/results.json", "references.json", 1),
        ("vizwiz-flags/results.json", "val.json", 0),
        ("results-prediction-column/results.csv", "references.json", 0),
    ],
)
def test_shared_cases(shared_data, results, references, expected_bleu_4):
    path = shared_data.parent / "cases" / results
    overall = evaluate(path, path.with_name(references)).scores.overall
    assert overall["Bleu_4"] == pytest.approx(expected_bleu_4, abs=5e-4)
    assert overall["ROUGE_L"] == pytest.approx(expected_bleu_4, abs=0.3)


def test_empty_image_id_raises_user_error(write_results, references):
    with pytest.raises(UserError, match="image_id of entry 2 is empty"):
        evaluate(write_results(["dog", "", "girl"]), references)


def test_an_unavailable_metric_is_named_and_not_written(
    write_results, references, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", str(tmp_path))
    evaluation = evaluate(
        write_results(), references, ["cider", "meteor"], tmp_path / "scores.json"
    )
    assert "METEOR was not computed: it needs Java" in str(evaluation)
    assert json.loads((tmp_path / "scores.json").read_text()) == {"CIDEr": CIDER}
    with pytest.raises(UserError, match="METEOR was not computed"):
        evaluate(write_results(), references, ["meteor"])


def test_per_image_scores(write_results, references, tmp_path):
    evaluate(write_results(), references, ["cider"], per_image=tmp_path / "each.json")
    assert json.loads((tmp_path / "each.json").read_text())[2] == {
        "image_id": 2,
        "file_name": "girl.jpg",
        "caption": "a girl eats",
        "CIDEr": pytest.approx(0.851275, abs=1e-6),
    }


@pytest.mark.parametrize(
    ("captions", "prefix"),
    [
        (["=SUM(A1:A2)", "-a dog", "@home"], "'"),
        (["1/2", "3 March", "1e5"], "'"),
        (["TRUE", "#N/A", "10:30 pm"], "'"),
        (['кот, "tom"', "2 markers", "march"], ""),
    ],
)
def test_captions_stay_text_in_a_spreadsheet(write_results, references, tmp_path, captions, prefix):
    evaluate(write_results(captions=captions), references, per_image=tmp_path / "each.csv")
    with open(tmp_path / "each.csv", encoding="utf-8-sig", newline="") as file:
        cells = [row["caption"] for row in csv.DictReader(file)]
    assert cells == [prefix + caption for caption in captions]


def test_comparison(write_results, references):
    constant = write_results(captions=["nothing"] * 3, name="constant.json")
    evaluation = evaluate(write_results(), references, ["cider"], compare=constant)
    # With three images, drawing the worst or the best three times has a chance of 3.7%.
    interval = pytest.approx((0.851275, 3.066067), abs=1e-6)
    expected = {"compared": 0, "difference": CIDER, "interval": interval}
    assert evaluation.to_json() == {"CIDEr": CIDER, "comparison": {"CIDEr": expected}}
    assert str(evaluation).endswith("CIDEr-D +229.56  [+85.13, +306.61]  higher")


def test_the_command_scores_without_tensorflow(write_results, references, tmp_path):
    code = (
        "import sys; from wsuic_tf.scripts import main; main.run_wsuic(); "
        "assert 'tensorflow' not in sys.modules"
    )
    flags = [
        f"--results={write_results()}",
        f"--references={references}",
        f"--output={tmp_path}/s.json",
    ]
    process = subprocess.run(
        [sys.executable, "-c", code, "evaluate", *flags], capture_output=True, text=True, check=True
    )
    assert process.stdout.splitlines() == [
        "Scores x100   BLEU-1  BLEU-2  BLEU-3  BLEU-4  ROUGE-L  CIDEr-D",
        "results.json   100.0    81.6    60.6     0.0     67.2    229.6",
        "3 images",
        "Captions of results.json: 100.0% distinct, 0.0% repeat a content word, "
        "mean length 5.0 words",
    ]
    assert process.stderr.startswith("warning: CIDEr-D is meaningless on only 3 images")
    assert json.loads((tmp_path / "s.json").read_text())["CIDEr"] == CIDER
