"""Runs `wsuic` and `cprc` commands, each in its own process, since absl's flags are global.

The processes are forked from a server that has already imported TensorFlow and the package, which
saves several CPU seconds each.
"""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from importlib import metadata
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])
_TIMEOUT_SECONDS = 600


class CommandProcess:
    """A context manager that starts `command`, and kills it on exit if it is still running."""

    def __init__(self, command, directory=".", environment=None, file_size_limit=None):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = command, Path(directory).absolute(), environment or {}, file_size_limit
        self._process = _CONTEXT.Process(target=_run_command, args=(self._output.name, *arguments))

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._output.close()

    def is_running(self):
        return self._process.is_alive()

    def send_signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    def read_output(self):
        """Returns stdout and stderr together, including what native code wrote."""
        return Path(self._output.name).read_text()

    def wait_for_exit(self):
        """Returns the exit status and the output."""
        self._process.join(_TIMEOUT_SECONDS)
        return self._process.exitcode, self.read_output()


def run_subcommand(command, directory=".", **options):
    with CommandProcess(command, directory, **options) as process:
        return process.wait_for_exit()


def _run_command(output_path, command, directory, environment, file_size_limit):
    with open(output_path, "a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.chdir(directory)
    os.environ |= environment
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    sys.argv = list(command)
    (entry_point,) = metadata.entry_points(group="console_scripts", name=command[0])
    entry_point.load()()
