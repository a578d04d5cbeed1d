"""`load(...).caption` and the `caption` subcommand."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.core.serving.models import REGION_DIM
from tests.tiny_encoders import write_resnet
from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.core.encoders.loading import load_encoder
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.pixels.decoding import decode_image
from wsuic_tf.core.serving.inference import load
from wsuic_tf.core.serving.predictor import Prediction


def read_captions(path):
    return [result["caption"] for result in json.loads(path.read_bytes())]


def test_captions_match_validation_decoding(job, photos, captions):
    trained = CaptionModel.load(job / "model", "float32")
    pixels = np.stack([decode_image(photo.read_bytes(), 64) for photo in photos])
    tokens, _ = trained.decode(load_encoder(trained.encoder, "float32")(pixels))
    assert [trained.vocabulary.decode(row) for row in tokens.numpy()] == captions


def test_batches_preserve_order_with_bounded_prefetch(model, photos, captions):
    assert model.caption(photos * 3) == captions * 3
    assert model.caption([]) == []
    remaining = iter(photos * 100)
    assert next(model.outcomes(remaining)) == captions[0]
    assert len(photos) * 100 - len(list(remaining)) <= 2 * model.batch_size


def test_all_source_types_give_same_caption(model, photos, captions, tmp_path):
    path = photos[2]  # Stored upside down.
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    Image.fromarray(pixels).save(tmp_path / "photo.webp", lossless=True)
    forms = [str(path), path.read_bytes(), Image.open(path), tmp_path / "photo.webp"]
    forms += [pixels, pixels / 255, pixels.astype(float), pixels.astype(np.uint16) * 257]
    assert [model.caption(form) for form in forms] == [captions[2]] * len(forms)
    assert model.caption(np.stack([pixels] * 2)) == [captions[2]] * 2
    assert model.caption(np.array([str(path)])) == [captions[2]]
    modes = model.caption([Image.open(photo) for photo in photos[10:]])
    assert modes == captions[10:]


def test_invalid_image_error_includes_index(model, photos, truncated_jpeg):
    for image, message in [
        (truncated_jpeg, "truncated photo.jpg: damaged"),
        (Image.open(truncated_jpeg), "is truncated"),
        ("absent.jpg", "absent.jpg: No such file"),
        (b"text", "not an image"),
        (None, "not NoneType"),
        (np.zeros((3, 8, 8), np.uint8), r"not \[3, 8, 8\]"),
        (np.full((8, 8, 3), -1.0), "do not normalise"),
        (np.full((8, 8, 3), np.nan), "do not normalise"),
    ]:
        with pytest.raises(UserError, match=rf"images\[1\]: .*{message}"):
            model.caption([photos[0], image])


def test_unreadable_files_are_skipped_and_fail_the_run(
    run_caption, photos, captions, truncated_jpeg, caplog, capsys
):
    directory = truncated_jpeg.parent
    shutil.copy(photos[0], directory / "a.jpg")
    (directory / "b.jpg").write_text("no image")
    shutil.copy(photos[1], directory / "two\nlines\tфото.JPG")
    with pytest.raises(UserError, match="skipped 2 of 4 images"):
        run_caption(directory)
    assert capsys.readouterr().out.splitlines() == [
        f"{directory}/a.jpg\t{captions[0]}",
        f"{directory}/two\\nlines\\tфото.JPG\t{captions[1]}",
    ]
    first_warning, second_warning = caplog.messages
    assert "b.jpg: not an image" in first_warning
    assert f"{truncated_jpeg}: damaged" in second_warning
    with pytest.raises(UserError, match="skipped 2 of 4 images"):
        run_caption(directory, output=directory / "out.json")
    assert read_captions(directory / "out.json") == captions[:2]


def test_interrupted_run_keeps_partial_results(run_caption, model, photos, tmp_path, monkeypatch):
    def generate_outcomes(*_, **__):
        yield Prediction("first")
        raise KeyboardInterrupt

    monkeypatch.setattr(model, "predict", generate_outcomes)
    with pytest.raises(KeyboardInterrupt, match="1 of 13 captions, and the same command starts"):
        run_caption(*photos, output=tmp_path / "out.json")
    assert read_captions(tmp_path / "out.json") == ["first"]


def test_inputs_are_never_overwritten(run_caption, job, photos, captions, tmp_path):
    for name in ("photos", "shards"):
        (tmp_path / name).mkdir()
    photo = Path(shutil.copy(photos[0], tmp_path / "photos"))
    path_list, shard = tmp_path / "list.txt", tmp_path / "shards" / "0.tar"
    path_list.write_text(str(photo))
    with tarfile.open(shard, "w") as archive:
        archive.add(photo, "nested/a.jpg")
    assert run_caption(shard.parent) == [(f"{shard}/nested/a.jpg", captions[0])]
    for source, output in [
        (photo, photo),
        (photo.parent, photo),
        (path_list, photo),
        (path_list, path_list),
        (shard.parent, shard),
        (photo, job / "model" / "model.json"),
    ]:
        content = output.read_bytes()
        with pytest.raises(UserError, match="input"):
            run_caption(source, output=output, overwrite=True)
        assert output.read_bytes() == content


RESULT_LINE = '{"image_id": 1, "file_name": "1.jpg", "caption": "a dog"}'


@pytest.mark.parametrize(
    "content",
    [
        b"\xff\xd8\xff\xe0",
        f"[{RESULT_LINE}]".encode(),
        f"[\n{RESULT_LINE},\n{RESULT_LINE}\n]\n".encode(),
        json.dumps([json.loads(RESULT_LINE)], indent=1).encode(),
    ],
)
def test_only_earlier_results_are_replaced_without_overwrite(
    run_caption, photos, captions, tmp_path, content
):
    output = tmp_path / "out.json"
    output.write_bytes(content)
    with pytest.raises(UserError, match="--overwrite"):
        run_caption(photos[0], output=output)
    assert output.read_bytes() == content
    run_caption(*photos[:2], output=output, overwrite=True)
    run_caption(photos[1], output=output)
    assert read_captions(output) == [captions[1]]


def test_home_directory_is_expanded(run_caption, photos, captions, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    shutil.copy(photos[0], tmp_path / "a.jpg")
    run_caption("~/a.jpg", output="~/out.json")
    assert read_captions(tmp_path / "out.json") == [captions[0]]


def read_without_confidence(path):
    results = json.loads(path.read_bytes())
    assert all(0 <= entry.pop("confidence") <= 1 for entry in results)
    return results


def test_path_list_gives_coco_results(run_caption, photos, captions, tmp_path):
    (tmp_path / "list.txt").write_text(f"{photos[4]}\n{photos[1]}\n")
    assert run_caption(tmp_path / "list.txt", output=tmp_path / "out.json") == []
    assert read_without_confidence(tmp_path / "out.json") == [
        {"image_id": "04.jpg", "file_name": "04.jpg", "caption": captions[4]},
        {"image_id": "01.jpg", "file_name": "01.jpg", "caption": captions[1]},
    ]


def test_split_results_keep_coco_ids(
    run_caption, photos, captions, regions, region_model, tmp_path
):
    for directory in ("train", "val", "features"):
        (tmp_path / directory).mkdir()
    for photo, feat, directory in zip(photos, regions, ["train"] * 2 + ["val"] * 2, strict=False):
        shutil.copy(photo, tmp_path / directory)
        np.savez(tmp_path / "features" / photo.stem, feat=feat)
    references = {
        "images": [{"id": 40 + n, "file_name": photos[n].name} for n in (2, 3)],
        "annotations": [{"id": n, "image_id": 40 + n, "caption": "a dog"} for n in (2, 3)],
    }
    (tmp_path / "val.json").write_text(json.dumps(references))
    (tmp_path / "sentences.txt").write_text("a dog runs\n" * 9)
    data = tmp_path / "data"
    prepare(
        data,
        tmp_path / "train",
        sentences=tmp_path / "sentences.txt",
        val_images=tmp_path / "val",
        val_captions=tmp_path / "val.json",
        features=tmp_path / "features",
    )
    run_caption(data_dir=data, split="val", output=tmp_path / "out.json")
    assert read_without_confidence(tmp_path / "out.json") == [
        {"image_id": 40 + n, "file_name": photos[n].name, "caption": captions[n]} for n in (2, 3)
    ]
    with pytest.raises(UserError, match="no test split"):
        run_caption(data_dir=data, split="test")

    expected = [region_model.caption(item) for item in regions]
    assert len(set(expected)) > 1
    assert [text for _, text in run_caption(model="regions", data_dir=data)] == expected[2:]
    assert [text for _, text in run_caption(tmp_path / "features", model="regions")] == expected


def test_region_model_rejects_invalid_inputs(run_caption, region_model, photos):
    with pytest.raises(UserError, match="reads region features"):
        run_caption(photos[0].parent, model="regions")
    for source, message in [
        (photos[0], "reads region features"),
        (np.ones((2, 5)), "12 values, not 5"),
        (np.full((2, REGION_DIM), np.inf), "finite"),
    ]:
        with pytest.raises(UserError, match=message):
            region_model.caption(source)


def test_invalid_arguments_write_no_results(run_caption, photos, truncated_jpeg, tmp_path):
    (tmp_path / "empty.jpg").touch()
    for images, options, message in [
        ([], {}, "either images"),
        ([photos[0]], {"split": "val"}, "either images"),
        ([photos[0]], {"server": "http://127.0.0.1:1"}, "either --model"),
        ([photos[0]], {"beam_size": 0}, "beam_size=0"),
        ([tmp_path / "absent.jpg"], {}, "absent.jpg does not exist"),
        ([truncated_jpeg], {}, "truncated photo.jpg: damaged"),
        ([tmp_path], {}, "none of the 2 images"),
    ]:
        with pytest.raises(UserError, match=message):
            run_caption(*images, output=tmp_path / "out.json", **options)
    assert not list(tmp_path.glob("out.json")) + list(tmp_path.glob(".*"))


def test_moved_job_loads_unless_encoder_changed(job, photos, captions, tmp_path):
    with pytest.raises(UserError, match="no trained model"):
        load(tmp_path)
    moved = shutil.copytree(job, tmp_path / "moved")
    assert load(moved, "float32").caption(photos[0]) == captions[0]
    write_resnet(moved / "model" / "encoder", seed=5)
    with pytest.raises(UserError, match="differs from the one this model was trained with"):
        load(moved)
