"""The contents, portability and integrity checks of an export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.core.serving.models import REGION_DIM, write_job
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import make_temporary_path
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.serving import export as export_module
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.export import export
from wsuic_tf.core.serving.graph import TrainedNetworks
from wsuic_tf.core.serving.inference import load
from wsuic_tf.core.serving.inputs import stack_regions

FRESH_PROCESS = """
import json, sys
sys.modules["wsuic_tf"] = sys.modules["huggingface_hub"] = None
import numpy as np, tensorflow as tf
directory, *paths = sys.argv[1:]
images = np.array([open(path, "rb").read() for path in paths], object)
serve = tf.saved_model.load(directory).signatures["serving_default"]
results = [serve(image_bytes=tf.constant(images))["caption"].numpy()]
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    graph = tf.compat.v1.saved_model.load(session, ["serve"], directory)
    signature = graph.signature_def["serving_default"]
    for count in (1, 3, len(images)):
        feeds = {signature.inputs["image_bytes"].name: images[:count]}
        results.append(session.run(signature.outputs["caption"].name, feeds))
print(json.dumps([[text.decode() for text in result] for result in results]))
"""


def read_meta_graph(version):
    (graph,) = SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs
    return graph


def assert_portable(version):
    graph = read_meta_graph(version).graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    assert not [node.op for node in nodes if "PyFunc" in node.op or "Cudnn" in node.op]
    assert not [node.name for node in nodes if "GPU" in node.device]
    assert not [item for item in [*nodes, *functions] if item.attr["_XlaMustCompile"].b]
    assert not [node.name for node in nodes if node.attr["T"].type == tf.bfloat16]


def test_moved_export_runs_in_fresh_process_and_session(image_export, photos, captions):
    command = [sys.executable, "-c", FRESH_PROCESS, image_export / "1", *photos]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == [captions, captions[:1], captions[:3], captions]
    assert {"собака", "कुत्ता", "狗"} <= set(" ".join(captions).split())


def test_signature_and_ops(image_export):
    signature = read_meta_graph(image_export / "1").signature_def["serving_default"]
    specs = {
        name: (tf.as_dtype(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim])
        for name, tensor in [*signature.inputs.items(), *signature.outputs.items()]
    }
    assert specs == {
        "image_bytes": (tf.string, [-1]),
        "caption": (tf.string, [-1]),
        "score": (tf.float32, [-1]),
        "confidence": (tf.float32, [-1]),
        "model_version": (tf.string, [-1]),
    }
    assert_portable(image_export / "1")


def test_weights_are_stored_once(image_export, job):
    model = CaptionModel.load(job / "model", "float32")
    module = export_module.build_module(TrainedNetworks.load_encoder_for(model, "float32"))
    stored = tf.train.list_variables(str(image_export / "1" / "variables" / "variables"))
    sizes = [np.prod(shape) for name, shape in stored if name.endswith("VARIABLE_VALUE")]
    assert sum(sizes) == sum(np.prod(variable.shape) for variable in module.variables)
    functions = read_meta_graph(image_export / "1").graph_def.library.function
    constants = (node.attr["value"].tensor for item in functions for node in item.node_def)
    assert max(tensor.ByteSize() for tensor in constants if tensor.dtype == tf.float32) < 200


def test_loaded_export_accepts_any_beam_size(loaded_export, model, photos, captions):
    assert loaded_export.caption(photos) == captions
    assert (
        loaded_export.caption(photos, beam_size=1) == model.caption(photos, beam_size=1) != captions
    )


def test_request_limits(image_export, region_export, photos):
    serve = tf.saved_model.load(str(image_export / "1")).signatures["serving_default"]
    for count in (0, 17):
        with pytest.raises(tf.errors.InvalidArgumentError, match="takes 1 to 16 images"):
            serve(image_bytes=tf.constant([photos[0].read_bytes()] * count, tf.string))
    serve = tf.saved_model.load(str(region_export / "1")).signatures["serving_default"]
    for count, value, message in [(0, 1, "regions"), (1025, 1, "regions"), (2, np.nan, "finite")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            serve(features=tf.fill([1, count, REGION_DIM], float(value)))
    assert np.isfinite(serve(features=tf.zeros([1, 2, REGION_DIM]))["score"]).all()


# The fixtures hold the other two architectures.
@pytest.mark.parametrize("architecture", ["att2in", "updown", "transformer"])
def test_each_architecture_exports_with_its_beam_size(tmp_path, architecture, regions):
    job = write_job(tmp_path, architecture)
    version = export(job, tmp_path / "export", beam_size=2)
    assert_portable(version)
    serve = tf.saved_model.load(str(version)).signatures["serving_default"]
    served = serve(features=tf.constant(stack_regions(regions)))["caption"].numpy()
    assert [text.decode() for text in served] == load(job, "float32").caption(regions, 2)


def test_export_adds_next_version_atomically_and_keeps_other_files(
    tmp_path, region_job, region_export, monkeypatch
):
    base = shutil.copytree(region_export, tmp_path / "export")
    (base / "1").rename(base / "9")
    original_status = (base / "9" / "saved_model.pb").stat()
    leftover = make_temporary_path(base / "10")  # Left by a killed export.
    leftover.mkdir()
    (leftover / "junk").touch()
    user_files = [base / name for name in (".lock", ".10.partial", ".10.replaced", "notes.txt")]
    for path in user_files:
        path.write_text("user data")
    write_warmup, visible_versions = export_module.write_warmup, []

    def write_warmup_and_list_versions(*arguments):
        write_warmup(*arguments)
        visible_versions.extend(path.name for path in base.glob("[0-9]*"))

    monkeypatch.setattr(export_module, "write_warmup", write_warmup_and_list_versions)
    assert export(region_job, base, beam_size=5) == base / "10"
    assert visible_versions == ["9"]
    assert sorted(path.name for path in base.glob("[0-9]*")) == ["10", "9"]
    assert not list(base.rglob("junk"))
    assert (base / "9" / "saved_model.pb").stat().st_mtime_ns == original_status.st_mtime_ns
    assert (load(base).manifest.beam_size, load(base / "9").manifest.beam_size) == (5, 3)
    assert [path.read_text() for path in user_files] == ["user data"] * 4
    assert_portable(base / "10")


def test_invalid_arguments_write_nothing(tmp_path, job, image_export):
    output = tmp_path / "export"
    for arguments, options, message in [
        ((tmp_path, output), {}, "no trained model"),
        ((tmp_path / "absent", output), {}, "no directory"),
        ((image_export, output), {}, "already an export"),
        ((job, image_export / "1"), {}, "cannot hold versions"),
        ((job, job / "model"), {}, "cannot hold versions"),
        ((job, output), {"beam_size": 0}, "beam_size=0"),
        ((job, output), {"max_images": 0}, "at least 1"),
    ]:
        with pytest.raises(UserError, match=message):
            export(*arguments, **options)
    assert not list(tmp_path.iterdir())


def test_precision_mismatch_raises_user_error(image_export):
    with pytest.raises(UserError, match="exported in float32"):
        load(image_export, "bfloat16")


def test_newer_format_version_raises_user_error(tmp_path, region_export):
    version = shutil.copytree(region_export / "1", tmp_path / "copy")
    (version / layout.MANIFEST_FILE).write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer release"):
        load(version)


def flip_middle_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "corrupt", [flip_middle_bit, lambda path: path.write_text(""), Path.unlink]
)
@pytest.mark.parametrize(
    "name",
    [
        layout.GRAPH_FILE,
        layout.MANIFEST_FILE,
        "variables/variables.index",
        layout.VARIABLES_DATA_FILE,
    ],
)
def test_corrupt_export_error_names_file(tmp_path, region_export, name, corrupt):
    base = shutil.copytree(region_export, tmp_path / "copy")
    corrupt(base / "1" / name)
    with pytest.raises(UserError) as raised:
        load(base)
    assert str(base / "1" / name) in str(raised.value) and "\n" not in str(raised.value)


def test_altered_manifest_value_is_detected(tmp_path, region_export):
    path = shutil.copytree(region_export / "1", tmp_path / "copy") / layout.MANIFEST_FILE
    path.write_text(path.read_text().replace('"beam_size": 3', '"beam_size": 2'))
    with pytest.raises(UserError, match=r"wsuic\.json is corrupt"):
        load(tmp_path / "copy")


def test_job_model_takes_precedence_over_export_inside_job(tmp_path, region_export):
    job = write_job(shutil.copytree(region_export, tmp_path / "job"), "lstm")
    assert load(job).captioner.config.architecture == "lstm"
    assert load(job / "1").manifest.architecture == "aoanet"


def test_bfloat16_export_matches_bfloat16_job(tmp_path, job, photos):
    version = export(job, tmp_path, precision="bfloat16")
    serve = tf.saved_model.load(str(version)).signatures["serving_default"]
    served = serve(image_bytes=tf.constant([photo.read_bytes() for photo in photos]))
    assert served["score"].dtype == tf.float32
    assert [text.decode() for text in served["caption"].numpy()] == load(job, "bfloat16").caption(
        photos
    )
