"""Help, messages and one-line errors, at the command line."""

import errno
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from absl import flags

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.scripts import command_line

SCRIPTS = Path(command_line.__file__).parent
HELPER_MODULES = {"main", "command_line", "training_flags", "caption_flags"}
SUBCOMMAND_SCRIPTS = sorted({path.stem for path in SCRIPTS.glob("[a-z]*.py")} - HELPER_MODULES)


def run_python(code, *arguments, **options):
    # The test process has silenced TensorFlow already; a user's shell has not.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    command = [sys.executable, "-c", code, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, env=environment, text=True, timeout=300, **options)


def run_command(name, *arguments, **options):
    return run_python(
        f"from wsuic_tf.scripts import main; main.run_{name}()", *arguments, **options
    )


@pytest.fixture
def run(monkeypatch):
    """command_line.run, with its process-wide settings restored afterwards."""
    monkeypatch.setattr(os, "environ", os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"})
    monkeypatch.setattr(flags, "FLAGS", flags.FlagValues())
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", log.propagate)
    yield lambda main, *arguments: command_line.run_script(main, ["script", *arguments])
    log.setLevel(logging.NOTSET)


@pytest.mark.parametrize("script", SUBCOMMAND_SCRIPTS)
def test_help_lists_only_our_flags_without_loading_tensorflow(script):
    code = (
        "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__'); "
        "assert 'tensorflow' not in sys.modules"
    )
    process = run_python(code, str(SCRIPTS / f"{script}.py"), "--help")
    assert (process.returncode, process.stderr) == (0, "")
    assert "\nFlags:\n  --" in process.stdout
    assert "logtostderr" not in process.stdout


def test_commands_list_subcommands_and_version():
    assert "  evaluate  score captions" in run_command("wsuic").stdout
    assert run_command("cprc", "--version").stdout.startswith("cprc 0.")
    assert "--references" in run_command("cprc", "help", "evaluate").stdout
    process = run_command("wsuic", "evalute")
    assert process.returncode == 1
    assert process.stderr.startswith("error: unknown subcommand 'evalute'")


def test_flags_and_arguments_parse_in_any_order(run, capsys):
    beam_size = flags.DEFINE_integer("beam_size", 3, "Beams.", flag_values=flags.FLAGS)

    def main(arguments):
        log.info("%s %s", arguments, beam_size.value)
        log.warning("careful")

    run(main, "a.jpg", "--beam_size=5", "--", "--help")
    assert capsys.readouterr() == ("", "['a.jpg', '--help'] 5\nwarning: careful\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "missing --job_dir"),
        (["--job_dir="], "missing --job_dir"),
        (["--jobdir=j"], "Did you mean: job_dir"),
        (["--job_dir"], "Missing value for flag --job_dir"),
        (["--job_dir=my", "job"], "unexpected argument 'job'"),
    ],
)
def test_invalid_flags_print_one_line(run, capsys, arguments, message):
    flags.DEFINE_string("job_dir", None, "A directory.", flag_values=flags.FLAGS)

    def main(arguments):
        command_line.reject_positional_arguments(arguments)
        command_line.require_flags("job_dir")

    with pytest.raises(SystemExit, match="1"):
        run(main, *arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("two\nlines"), 1, "error: two lines"),
        (MemoryError(), 1, "out of memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 1, "out of memory"),
        (tf.errors.ResourceExhaustedError(None, None, "Graph error:\nnode"), 1, "out of memory"),
        (tf.errors.InternalError(None, None, "a\nCUDA_ERROR_OUT_OF_MEMORY"), 1, "out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "no space left"),
        (PermissionError(errno.EACCES, "Permission denied", "/job"), 1, "/job: permission denied"),
        (tf.errors.ResourceExhaustedError(None, None, "a\nb; No space left on device"), 1, "space"),
        (tf.errors.PermissionDeniedError(None, None, "{{x}} /j; Permission denied\na"), 1, ": /j;"),
    ],
)
def test_expected_errors_print_one_line(run, capsys, error, status, message):
    def main(_):
        raise error

    with pytest.raises(SystemExit) as raised:
        run(main)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert raised.value.code == status


def test_home_directory_is_expanded_in_paths_only(run, tmp_path):
    os.environ.update(HOME=str(tmp_path), USERPROFILE=str(tmp_path))
    for name in ("output", "text_column", "config"):
        flags.DEFINE_string(name, None, "A value.", flag_values=flags.FLAGS)
    flags.DEFINE_multi_string("reuse", [], "Values.", flag_values=flags.FLAGS)
    received = []
    values = "--output=~/a", "--text_column=~", "--config=a~/b", "--reuse=~/b", "--reuse=c"
    run(received.extend, *values, "~/d.jpg", "~$copy.jpg")
    assert received == [f"{tmp_path}/d.jpg", "~$copy.jpg"]
    assert flags.FLAGS.flag_values_dict() == {
        "output": f"{tmp_path}/a",
        "text_column": "~",
        "config": "a~/b",
        "reuse": [f"{tmp_path}/b", "c"],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export"], "missing --output"),
        (["export", "--model=a", "--output=b", "--max_images=0"], "max_images"),
        (["export", "--model=a", "--output=b", "--beam_size=0"], "beam_size"),
        (["caption", "--model=a"], "give either images"),
        (["concepts", "--model=a"], "missing IMAGE_OR_DIRECTORY"),
        (["train", "--data_dir=absent", "--job_dir=j"], "not a prepared data directory"),
    ],
)
def test_usage_error_does_not_import_tensorflow(arguments, message):
    code = "import sys; sys.modules['tensorflow'] = None\n"
    process = run_python(f"{code}from wsuic_tf.scripts import main; main.run_wsuic()", *arguments)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and message in line


def test_unexpected_error_keeps_traceback(run):
    with pytest.raises(ZeroDivisionError):
        run(lambda _: 1 / 0)


@pytest.mark.parametrize("arguments", [["--help"], ["evaluate", "--help"]])
def test_broken_pipe_prints_one_line(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    process = run_command("wsuic", *arguments, stdout=writer)
    os.close(writer)
    assert process.returncode == 141
    assert process.stderr == "error: the output was closed before everything was written\n"


def test_tensorflow_startup_messages_are_suppressed():
    code = """
from wsuic_tf.scripts import command_line
def main(_):
    import tensorflow as tf
    tf.distribute.MirroredStrategy(["CPU:0"])
    print(sum(int(number) for number in tf.data.Dataset.range(4)))
    tf.get_logger().error("real trouble")
command_line.run_script(main)
"""
    process = run_python(code)
    assert (process.stdout, process.stderr) == ("6\n", "ERROR:tensorflow:real trouble\n")
