"""Row files that a later run continues, and sidecars."""

import csv
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image

import wsuic_tf
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.caption_rows import is_unedited_row
from wsuic_tf.core.readers.captions import read_captions
from wsuic_tf.core.readers.records import read_records
from wsuic_tf.core.serving import inference, sidecars
from wsuic_tf.core.serving.predictor import OutputDescription, Prediction, Predictor

both_formats = pytest.mark.parametrize("output", [Path("rows.csv"), Path("rows.jsonl")], ids=str)


class FakePredictor(Predictor):
    """Captions a one-pixel image with its grey level."""

    batch_size = 2

    def __init__(self):
        super().__init__(region_dim=None)
        self.fingerprint, self.template = "a" * 12, "Café {}, grey."
        self.levels, self.interrupting_level = [], None

    def resolve_options(self, options):
        return options

    def describe_outputs(self, options):
        return OutputDescription(options.format_model_version(self.fingerprint), False)

    def _read_source(self, source):
        super()._read_source(source)
        return Image.open(source).getpixel((0, 0))

    def _predict_batch(self, batch, options):
        if self.interrupting_level in batch:
            raise KeyboardInterrupt
        self.levels += batch
        return [Prediction(self.template.format(level)) for level in batch]


def write_image(path, level):
    Path(path).parent.mkdir(exist_ok=True)
    Image.new("L", (1, 1), level).save(path, "PNG")


@pytest.fixture
def predictor(monkeypatch, tmp_path):
    """Also changes to a directory with photos/0.png to photos/4.png."""
    monkeypatch.chdir(tmp_path)
    for level in range(5):
        write_image(f"photos/{level}.png", level)
    fake = FakePredictor()
    monkeypatch.setattr(inference, "load", lambda *_: fake)
    return fake


@pytest.fixture
def caption(predictor):
    """Runs the subcommand, and returns the levels of the images that the model was given."""

    def run_subcommand(images="photos", **options):
        predictor.levels = []
        wsuic_tf.caption(images, model="job", **options)
        return predictor.levels

    return run_subcommand


def read_rows(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        is_csv = path.suffix == ".csv"
        return list(csv.DictReader(file, delimiter=delimiter) if is_csv else map(json.loads, file))


def save_rows(path, rows, delimiter=","):
    """Saves as spreadsheets do: minimal quoting, no byte order mark and no final newline."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    path.write_bytes(path.read_bytes().rstrip())


def read_texts(path):
    return {str(image): text for image, text, _ in read_captions(path)}


@both_formats
def test_rows_hold_captions_and_errors(caption, output):
    Path("photos/bad.jpg").write_text("no image")
    for expected_levels in ([0, 1, 2, 3, 4], []):
        with pytest.raises(UserError, match="skipped 1 of 6"):
            caption(output=output)
        first, *_, last = rows = read_rows(output)
        assert len(rows) == 6 and inference.load().levels == expected_levels
    assert (first["path"], first["caption"]) == (os.path.abspath("photos/0.png"), "Café 0, grey.")
    assert first["tags"] in ("café, grey", ["café", "grey"]) and not first["error"]
    assert last["error"].startswith("not an image") and not last["caption"]
    assert read_texts(output) == {f"{n}.png": f"Café {n}, grey." for n in range(5)}
    write_image("photos/bad.jpg", 9)
    assert caption(output=output) == [9] and len(read_rows(output)) == 6
    assert sorted(os.listdir()) == ["photos", output.name]


@both_formats
def test_interrupted_run_continues_to_the_same_file(caption, predictor, output):
    caption(output=f"whole{output.suffix}")
    for level, message in [(0, "nothing was written"), (2, "the same command continues")]:
        predictor.interrupting_level = level
        with pytest.raises(KeyboardInterrupt, match=message):
            caption(output=output)
    predictor.interrupting_level = None
    assert caption(output=output) == [2, 3, 4]
    assert output.read_bytes() == Path(f"whole{output.suffix}").read_bytes()


@both_formats
def test_last_row_is_repaired_after_truncation_at_any_byte(caption, output):
    images = ["photos/0.png", "photos/1.png"]
    caption(images, output=output)
    content = output.read_bytes()
    last_row = content.splitlines(keepends=True)[-1]
    start = len(content) - len(last_row)
    # Within a cell's ASCII text, all offsets are equivalent.
    for index in (i for i in range(len(last_row)) if not last_row[max(i - 1, 0) : i + 1].isalnum()):
        output.write_bytes(content[: start + index])
        assert caption(images, output=output) == [1] * (index < len(last_row.rstrip()))
        assert output.read_bytes() == content


@both_formats
def test_only_new_and_changed_images_are_captioned(caption, output):
    caption(output=output)
    status = os.stat("photos/1.png")
    write_image("photos/1.png", 11)
    os.utime("photos/1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime("photos/2.png", (0, 0))
    write_image("photos/5.png", 5)
    assert caption(output=output) == [11, 5]
    assert len(read_rows(output)) == 6 and read_texts(output)["1.png"] == "Café 11, grey."
    Path("photos").rename("moved")
    assert caption("moved", output=output) == []
    assert [Path(row["path"]).parent.name for row in read_rows(output)] == ["moved"] * 6
    write_image("other/0.png", 0)
    assert caption("other", output=output) == [0]
    assert len({row["file_name"] for row in read_rows(output)}) == 7


@both_formats
def test_different_model_or_options_never_append(caption, predictor, output):
    caption(output=output)
    content = output.read_bytes()
    write_image("photos/5.png", 5)
    with pytest.raises(UserError, match="other decoding options"):
        caption(output=output, banned_words="dog")
    predictor.fingerprint = "b" * 12
    with pytest.raises(UserError, match="another model"):
        caption(output=output)
    assert output.read_bytes() == content
    assert len(caption(output=output, overwrite=True)) == len(read_rows(output)) == 6
    assert caption(output=output, overwrite=True) == []
    output.write_text("image,caption\n0.png,mine\n")
    with pytest.raises(UserError, match="--overwrite"):
        caption(output=output)


@pytest.mark.parametrize(
    ("output", "delimiter"), [(Path("a.csv"), ","), (Path("a.csv"), ";"), (Path("a.jsonl"), "")]
)
def test_edits_survive_continuing_and_are_detected(caption, output, delimiter):
    caption(output=output)
    rows = [row | {"note": ""} for row in reversed(read_rows(output))]
    rows[4]["caption"], rows[3]["note"], rows[2]["tags"] = 'My "own",\ntext', "007", "mine"
    save_rows(output, rows, delimiter)
    for level in (0, 1, 2, 3, 5):
        write_image(f"photos/{level}.png", 10 + level)
    assert caption(output=output) == [13, 15]
    assert read_rows(output, delimiter)[:4] == [rows[0], *rows[2:]]
    edited = [str(r.image) for r in read_records(output) if not is_unedited_row(r.fields)]
    assert edited == ["0.png"] and read_texts(output)["0.png"] == 'My "own", text'


@pytest.mark.parametrize(
    ("damage", "message"),
    [(b'"Caf\xe9 1, grey."', "not UTF-8"), (b'"a "b" c"', "line 3"), (b"a, b", "line 3: more")],
)
def test_invalid_edit_is_reported_and_kept(caption, damage, message):
    caption(output=(output := Path("rows.csv")))
    output.write_bytes(content := output.read_bytes().replace('"Café 1, grey."'.encode(), damage))
    with pytest.raises(UserError, match=message):
        caption(output=output)
    assert output.read_bytes() == content


def test_csv_text_stays_text_for_spreadsheets_and_readers(caption, predictor):
    predictor.template = "={}+1"
    Path("photos/0.png").rename("photos/@0.png")
    caption(output=(output := Path("rows.csv")))
    assert output.read_bytes().startswith(b"\xef\xbb\xbf")
    assert [read_rows(output)[-1][name] for name in ("file_name", "caption")] == [
        "'@0.png",
        "'=0+1",
    ]
    assert read_texts(output)["@0.png"] == "=0+1"
    assert all(is_unedited_row(record.fields) for record in read_records(output))
    assert caption(output=output) == []


def test_second_writer_is_refused(caption, predictor, monkeypatch):
    monkeypatch.setattr(predictor, "_predict_batch", lambda *_, **__: caption(output="rows.csv"))
    with pytest.raises(UserError, match="another process is writing"):
        caption(output="rows.csv")


@both_formats
def test_evaluate_and_prepare_read_rows_of_a_real_model(
    run_caption, photos, captions, tmp_path, output
):
    directory, output = shutil.copytree(photos[0].parent, tmp_path / "photos"), tmp_path / output
    (directory / "bad.jpg").touch()
    options = {"output": output, "num_captions": 3}
    with pytest.raises(UserError, match="skipped 1 of 14"):
        run_caption(directory, embeddings=True, **options)
    with pytest.raises(UserError, match="written with --embeddings"):
        run_caption(directory, **options)
    embedding = read_rows(output)[0]["embedding"]
    assert len(json.loads(embedding) if output.suffix == ".csv" else embedding) == 32
    references = tmp_path / "references.json"
    references.write_text(json.dumps({p.name: [c] for p, c in zip(photos, captions, strict=True)}))
    assert wsuic_tf.evaluate(output, references, ["rouge"]).scores.overall[
        "ROUGE_L"
    ] == pytest.approx(1)
    with pytest.raises(UserError, match="has no corrections"):
        wsuic_tf.prepare(tmp_path / "data", directory, captions=output)


def read_sidecars(directory="photos"):
    return {path.name: path.read_text("utf-8") for path in Path(directory).glob("*.txt")}


def test_sidecars_replace_only_own_unedited_files(caption, predictor):
    Path("photos/0.txt").write_text("mine")
    write_image("photos/4.jpg", 44)
    assert caption(sidecars=True) == [1, 2, 3, 44, 4]
    assert caption(sidecars=True) == []
    Path("photos/1.txt").write_text("edited")
    Path("photos").rename("moved")
    write_image("moved/2.png", 12)
    assert caption("moved", sidecars=True) == [12]
    predictor.fingerprint, predictor.template = "b" * 12, "new {}"
    caption("moved", sidecars=True, overwrite=True, output="out.json")
    assert read_sidecars("moved") == {
        "0.txt": "mine",
        "1.txt": "edited",
        "2.txt": "new 12",
        "3.txt": "new 3",
        "4.txt": "new 44",
        "4.png.txt": "new 4",
    }


def test_interrupted_sidecar_replacement_stays_replaceable(caption, predictor, monkeypatch):
    caption(sidecars=True)
    predictor.fingerprint, predictor.template = "b" * 12, "new {}"

    def interrupt_write(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="continues"):
        patch.setattr(sidecars, "write_atomically", interrupt_write)
        caption(sidecars=True)
    with open(Path("photos", sidecars.JOURNAL_FILE), "a") as journal:
        journal.write('\n{"sidecar_na')
    caption(sidecars=True)
    assert read_sidecars() == {f"{n}.txt": f"new {n}" for n in range(5)}


def test_sidecars_are_written_from_existing_rows(caption):
    caption(output=(output := Path("rows.csv")))
    output.write_bytes(output.read_bytes().replace("Café 1".encode(), b"Edited"))
    assert caption(output=output, sidecars=True) == []
    assert len(read_sidecars()) == 5 and read_sidecars()["1.txt"] == "Edited, grey."


def test_unsupported_combination_raises_user_error(caption):
    with tarfile.open("shard.tar", "w") as archive:
        archive.add("photos")
    for options, message in [
        ({"images": "shard.tar", "sidecars": True}, "extract it first"),
        ({"images": (), "data_dir": "data", "sidecars": True}, "requires image files"),
        ({"embeddings": True}, "requires --output"),
        ({"output": "rows.xlsx"}, "unsupported format"),
    ]:
        with pytest.raises(UserError, match=message):
            caption(**options)
