"""A training command that is killed, interrupted or out of disk resumes to the same weights."""

import signal
import time

import cprc_tf
from tests.subcommands import CommandProcess, run_subcommand
from tests.tiny_jobs import assert_same_weights, build_tiny_overrides, format_flags


def test_resumed_weights_match_uninterrupted_run(tmp_path, scene_data, tiny_resnet):
    settings = {"architecture": "lstm", "max_steps": 100, "save_checkpoint_steps": 10}
    overrides = build_tiny_overrides("cprc", tiny_resnet, use_self_critical=False, **settings)
    job, cache = tmp_path / "job", tmp_path / "cache"
    command = ["cprc", "train", "--config=supervised"]
    command += [f"--data_dir={scene_data}", f"--job_dir={job}", f"--cache_dir={cache}"]
    command += format_flags(overrides)
    checkpoint = job / "cross_entropy" / "checkpoint.safetensors"

    def run_until(signal_number, condition):
        with CommandProcess(command) as process:
            while not condition():
                assert process.is_running(), process.read_output()
                time.sleep(0.002)
            process.send_signal(signal_number)
            return process.wait_for_exit()[1]

    run_until(signal.SIGKILL, cache.exists)
    run_until(signal.SIGKILL, checkpoint.exists)
    saved_bytes = checkpoint.read_bytes()

    status, log = run_subcommand(command, file_size_limit=len(saved_bytes) // 2)
    assert status == 1 and "Traceback" not in log
    assert "file too large" in log.splitlines()[-1].lower()
    assert checkpoint.read_bytes() == saved_bytes

    log = run_until(signal.SIGINT, lambda: checkpoint.read_bytes() != saved_bytes)
    assert "resuming at step" in log and log.endswith("error: interrupted; finished work is kept\n")

    cprc_tf.train(scene_data, job, "supervised", overrides, cache_dir=cache)
    cprc_tf.train(scene_data, tmp_path / "uninterrupted", "supervised", overrides)
    assert_same_weights(checkpoint.parent, tmp_path / "uninterrupted" / "cross_entropy")
