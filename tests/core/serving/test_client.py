"""The REST and gRPC clients, against a fake TF Serving."""

import base64
import datetime
import email.utils
import json
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from PIL import Image
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tests.core.serving.servers import FakeModelServer, Servable, reserve_port, serve_http
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.serving import layout, remote
from wsuic_tf.core.serving.captioning import caption_images
from wsuic_tf.core.serving.client import connect
from wsuic_tf.core.serving.export import export
from wsuic_tf.core.serving.remote import ServerAddress

both_protocols = pytest.mark.parametrize("scheme", ["http", "grpc"])


@pytest.fixture(scope="module")
def fake_server(image_export, region_export):
    return FakeModelServer({"captioner": image_export, "regions": region_export})


@pytest.fixture(scope="module")
def server(fake_server):
    with fake_server.serve() as ports:
        yield ports


@pytest.fixture(autouse=True)
def delays(monkeypatch, fake_server):
    """The client's backoff delays, recorded instead of slept."""
    recorded = []
    monkeypatch.setattr(remote, "sleep", recorded.append)
    fake_server.failures.clear()
    return recorded


@both_protocols
def test_served_image_captions_match_local(server, scheme, photos, captions):
    assert connect(server.format_url(scheme)).caption(photos) == captions
    pinned = connect(server.format_url(scheme, "/v1/models/captioner/versions/1"))
    assert pinned.caption(photos[3]) == captions[3]


@both_protocols
def test_served_region_captions_match_local(server, scheme, region_model, regions):
    served = connect(server.format_url(scheme, "/v1/models/regions"))
    assert served.caption(regions) == [region_model.caption(item) for item in regions]


@both_protocols
def test_rejected_image_does_not_fail_its_batch(server, scheme, photos, captions, truncated_jpeg):
    images = [photos[0], truncated_jpeg, photos[1], Image.new("1", (1001, 1000)), photos[2]]
    outcomes = list(connect(server.format_url(scheme)).outcomes(images))
    assert outcomes[::2] == captions[:3]
    assert str(outcomes[1]).startswith(f"{truncated_jpeg}: damaged image")
    assert str(outcomes[3]).startswith("the image has more than 1,000,000 pixels")


def test_concurrent_clients_get_their_own_outcomes(server, photos, captions, truncated_jpeg):
    def request_outcome(image):
        return next(connect(server.format_url("http")).outcomes([image]))

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(
            pool.map(
                request_outcome, [item for photo in photos for item in (photo, truncated_jpeg)]
            )
        )
    assert outcomes[::2] == captions
    assert all(isinstance(outcome, UserError) for outcome in outcomes[1::2])


def test_rest_request_without_client(server, photos, captions):
    body = json.dumps({"instances": [{"b64": base64.b64encode(photos[0].read_bytes()).decode()}]})
    url = server.format_url("http", "/v1/models/captioner:predict")
    with urllib.request.urlopen(url, body.encode(), timeout=30) as response:
        (prediction,) = json.load(response)["predictions"]
    assert prediction["caption"] == captions[0]
    assert -100 < prediction["score"] < 0


@both_protocols
def test_server_continues_the_rows_of_its_job(
    server, scheme, run_caption, photos, captions, tmp_path
):
    output = tmp_path / "rows.jsonl"
    run_caption(*photos[:2], output=output)
    caption_images(photos[:4], server=server.format_url(scheme), output=output)
    rows = list(map(json.loads, output.read_bytes().splitlines()))
    assert [row["caption"] for row in rows] == captions[:4]
    for options, message in [({"max_length": 3}, "is fixed"), ({"embeddings": True}, "no embed")]:
        with pytest.raises(UserError, match=message):
            caption_images(photos, server=server.format_url(scheme), output=output, **options)


def test_model_switch_on_server_stops_the_run(fake_server, photos, tmp_path):
    versions = iter(["m1-0", "m1-0", "m2-0"])

    def handle_request(path, body):
        status, response = fake_server.handle_http(path, body)
        for prediction in response["predictions"] if body and (version := next(versions)) else ():
            prediction["model_version"] = version
        return status, response

    with serve_http(handle_request) as port, pytest.raises(UserError, match="m1-0 to m2-0"):
        caption_images(photos, server=f"127.0.0.1:{port}", output=tmp_path / "rows.jsonl")
    assert len((tmp_path / "rows.jsonl").read_bytes().splitlines()) == 8


def test_rest_client_does_not_import_tensorflow(server, photos, captions):
    program = "import sys; sys.modules['tensorflow'] = None\n"
    program += "from wsuic_tf.scripts.main import run_wsuic; run_wsuic()"
    flags = ["caption", f"--server={server.format_url('http')}", photos[0].parent]
    process = subprocess.run(
        [sys.executable, "-c", program, *flags], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.splitlines() == [
        f"{p}\t{c}" for p, c in zip(photos, captions, strict=True)
    ]


@both_protocols
@pytest.mark.parametrize("path", ["/v1/models/other", "/v1/models/captioner/versions/9"])
def test_unknown_model_or_version_raises_user_error(server, scheme, path):
    with pytest.raises(UserError, match=f"{path} is not served"):
        connect(server.format_url(scheme, path))


@both_protocols
def test_refused_connection_raises_user_error(scheme, delays):
    with reserve_port() as port, pytest.raises(UserError, match=r"cannot reach .*refused"):
        connect(f"{scheme}://127.0.0.1:{port}")
    assert not delays


def test_swapped_ports_raise_user_error(server):
    for url in (f"http://127.0.0.1:{server.grpc}", f"grpc://127.0.0.1:{server.http}"):
        with pytest.raises(UserError, match="grpc:// for its gRPC port"):
            connect(url)


@both_protocols
def test_timeout_raises_user_error(fake_server, scheme):
    with fake_server.serve() as ports:
        fake_server.responsive.clear()
        try:
            with pytest.raises(UserError, match=r"did not respond within 0\.2 s"):
                connect(ports.format_url(scheme), timeout=0.2)
        finally:
            fake_server.responsive.set()


@pytest.mark.parametrize(
    ("status", "response", "message"),
    [
        (200, b"<html>", "does not respond like TF Serving"),
        (200, {"metadata": []}, "does not respond like TF Serving"),
        (502, b"<html>", "failed: HTTP 502 Bad Gateway"),
        (500, {"error": "out of order"}, "failed: out of order"),
    ],
)
def test_unexpected_response_raises_user_error(status, response, message):
    with serve_http(lambda *_: (status, response)) as port, pytest.raises(UserError, match=message):
        connect(f"127.0.0.1:{port}")


def test_response_with_too_few_captions_is_rejected(fake_server, photos):
    def handle_request(path, body):
        return (
            (200, {"predictions": [{"caption": "a"}]})
            if body
            else fake_server.handle_http(path, body)
        )

    with serve_http(handle_request) as port, pytest.raises(UserError, match="does not respond"):
        connect(f"127.0.0.1:{port}").caption(photos[:2])


@both_protocols
def test_transient_failures_are_retried_with_backoff(
    server, fake_server, scheme, delays, photos, captions
):
    fake_server.failures.extend([503, None, None, 429, 503, 504])
    assert connect(server.format_url(scheme)).caption(photos) == captions
    for delay, limit in zip(delays, [0.5, 0.5, 1, 2], strict=True):
        assert 0.75 * limit <= delay <= limit


@both_protocols
@pytest.mark.parametrize(("status", "retry_count"), [(503, 6), (500, 0)])
def test_failed_run_keeps_partial_results(
    server, fake_server, scheme, status, retry_count, delays, photos, captions, tmp_path
):
    output = tmp_path / "results.json"
    fake_server.failures.extend([None, None, *[status] * 20])
    for _ in range(2):  # The second run gets no caption, and must not replace the file.
        with pytest.raises(UserError, match="injected failure"):
            caption_images(photos, server=server.format_url(scheme), output=output)
        assert [result["caption"] for result in json.loads(output.read_bytes())] == captions[:8]
        fake_server.failures.appendleft(None)
    assert len(delays) == 2 * retry_count


def test_retry_after_header_sets_minimum_delay(fake_server, delays):
    date = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=100)
    values = ["7", email.utils.format_datetime(date, usegmt=True), "invalid", "3600"]

    def handle_request(*_):
        return 429, b"", ("Retry-After", values.pop(0))

    with serve_http(handle_request) as port, pytest.raises(UserError, match="again in 3600 s"):
        connect(f"127.0.0.1:{port}")
    assert delays[0] == 7 and 16 < delays[1] <= 100 and 1.5 <= delays[2] <= 2


def test_dropped_connection_is_retried(fake_server, delays, photos, captions):
    def handle_request(path, body):
        if body and not delays:
            raise ConnectionResetError
        return fake_server.handle_http(path, body)

    with serve_http(handle_request) as port:
        assert connect(f"127.0.0.1:{port}").caption(photos[0]) == captions[0]
    assert len(delays) == 1


def test_parse_url():
    for url, expected in {
        "host:8501/": "http://host:8501/v1/models/captioner",
        "grpc://host": "grpc://host:8500/v1/models/captioner",
        "https://host/ml/v1/models/m:predict": "https://host/ml/v1/models/m",
        "grpcs://[::1]:9/v1/models/m/labels/stable": "grpcs://[::1]:9/v1/models/m/labels/stable",
    }.items():
        assert str(ServerAddress.parse_url(url)) == expected
    for url in ("", "ftp://host", "file:///v1/models/m", "host:port", "http://host/predict"):
        with pytest.raises(UserError, match="write it like"):
            ServerAddress.parse_url(url)


def test_warmup_file_holds_one_valid_request(image_export):
    (response,) = Servable(image_export).warmups
    assert len(response.outputs["caption"].string_val) == 1


def test_export_with_extreme_limits_passes_warmup(job, tmp_path):
    export(job, tmp_path, max_images=3_000_000_000, max_pixels=1000)
    (response,) = Servable(tmp_path).warmups
    assert len(response.outputs["caption"].string_val) == 1


def test_serving_configuration_matches_client_and_export():
    directory = Path(__file__).parents[3] / "configs" / "serving"
    models = text_format.Parse((directory / "models.config").read_text(), ModelServerConfig())
    batching = (directory / "batching.config").read_text()  # Its proto is not in the pip package.
    (service,) = yaml.safe_load((directory / "compose.yaml").read_text())["services"].values()
    (model,) = models.model_config_list.config
    assert model.name == layout.MODEL_NAME
    assert service["volumes"][0].endswith(f":{model.base_path}:ro")
    assert (
        int(re.search(r"max_batch_size { value: (\d+)", batching)[1]) <= layout.MAX_REQUEST_IMAGES
    )
    assert not [flag for flag in service["command"] if "batching" in flag]
    flags = dict(flag.removeprefix("--").split("=") for flag in service["command"])
    assert int(flags["rest_api_timeout_in_ms"]) >= 1000 * layout.TIMEOUT_SECONDS
    assert flags["allow_version_labels_for_unavailable_models"] == "true"
    request_count = int(flags["rest_api_num_threads"]) - 1 + int(flags["grpc_max_threads"])
    assert 0.74 * request_count + 2 <= int(service["mem_limit"].removesuffix("g"))
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
