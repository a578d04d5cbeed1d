"""Shared by all scripts: flag parsing, help, logging configuration and one-line errors."""

import atexit
import contextlib
import errno
import gc
import logging
import os
import re
import shutil
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import flags
from absl import logging as absl_logging
from tqdm import tqdm

from wsuic_tf.core.distribution.hardware import enable_onednn
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.native_stderr import silence_import

type MainFunction = Callable[[list[str]], None]

_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
# Flags whose values are free text. In any other flag, a value that starts with `~` is a path.
_NON_PATH_FLAG_SUFFIXES = ("_column", "_words")
# TensorFlow logs a missing GPU as an error, so only its fatal messages are shown; its other
# failures are raised as exceptions. A value that is already in the environment takes precedence.
_QUIET_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_VERBOSITY": "error",
}
_GC_THRESHOLD = 50_000
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, a signal that Windows does not define.
_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT)
# TensorFlow raises its own classes for file errors, and quotes `strerror` in them.
_FILE_ERROR_CODES = (*_DISK_FULL_CODES, errno.EACCES, errno.EROFS, errno.EFBIG)
# The messages of TensorFlow's allocators, XLA, CUDA, C++, the kernel and Python's threads.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"^ResourceExhaustedError|\bOOM when|out[ _]of[ _]memory|ALLOC_FAILED|bad_alloc|MemoryError"
    r"|(cannot|failed to) allocate|can't start new thread",
    re.IGNORECASE,
)

_required_flag_names: list[str] = []


def define_required(name: str, help_text: str) -> flags.FlagHolder[str]:
    """Defines a string flag that `run` refuses to start without, so its value is never None."""
    _required_flag_names.append(name)
    return flags.DEFINE_string(name, "", f"{help_text} Required.")


def define_overwrite() -> flags.FlagHolder[bool]:
    """Defines the flag for `OutputGuard(overwrite=...)`."""
    return flags.DEFINE_bool(
        "overwrite",
        False,
        "Replace an existing file that is not an earlier output. An input is never replaced.",
    )


def define_precision(*other_choices: str) -> flags.FlagHolder[str]:
    return flags.DEFINE_enum(
        "precision",
        "auto",
        ["auto", "float32", "bfloat16", "float16", *other_choices],
        "Compute dtype of the networks; auto is bfloat16 where the hardware supports it.",
    )


def require_flags(*names: str) -> None:
    """Raises UserError unless each named flag has a value."""
    missing = [f"--{name}" for name in names if flags.FLAGS[name].value in (None, "", [])]
    if missing:
        raise UserError(f"missing {' and '.join(missing)}; --help describes the flags")


def reject_positional_arguments(arguments: Sequence[str]) -> None:
    """Raises UserError if a script that takes only flags was given anything else."""
    if arguments:
        raise UserError(
            f"unexpected argument {arguments[0]!r}; write flags as --name=value, "
            "and quote a value that contains spaces"
        )


def run_script(main: MainFunction, argv: Sequence[str] | None = None) -> None:
    """Parses `argv` (sys.argv by default) and calls `main` with the positional arguments."""
    argv = list(sys.argv if argv is None else argv)
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    enable_onednn()
    # TensorFlow's import and tracing create millions of long-lived objects. Scanning them for
    # cycles, during the run and again at exit, would add over a second to every command.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    with exit_on_expected_errors():
        if _HELP_FLAGS.intersection(argv[1 : argv.index("--") if "--" in argv else None]):
            print(_format_help(main))
        else:
            arguments = _parse_flags(argv)
            require_flags(*(name for name in _required_flag_names if name in flags.FLAGS))
            _configure_logging()
            main(arguments)


@contextlib.contextmanager
def exit_on_expected_errors() -> Iterator[None]:
    """Exits with one line on stderr for any failure that is not a bug."""
    try:
        yield
        sys.stdout.flush()
    except UserError as error:
        _exit_with_error(str(error))
    except KeyboardInterrupt as interruption:  # Its message, if any, says what was saved.
        saved_state = str(interruption) or "finished work is kept"
        _exit_with_error(f"interrupted; {saved_state}", 128 + signal.SIGINT)
    except BrokenPipeError:
        _exit_with_error("the output was closed before everything was written", _BROKEN_PIPE_STATUS)
    except Exception as error:
        cause = _describe_system_error(error)
        if cause is None:
            raise
        _exit_with_error(cause)


def _exit_with_error(message: str, status: int = 1) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:  # Python would flush again at exit, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    raise SystemExit(status)


def _parse_flags(argv: list[str]) -> list[str]:
    try:
        arguments = flags.FLAGS(argv)[1:]
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip(' .')} (see --help)") from None
    for flag in _list_script_flags():
        if flag.present and not flag.name.endswith(_NON_PATH_FLAG_SUFFIXES):
            flag.value = _expand_home(flag.value)
    return _expand_home(arguments)


def _expand_home(value: Any) -> Any:
    """Expands a leading `~` in a string or a list of them, which a shell does not do after `=`."""
    if isinstance(value, list):
        return list(map(_expand_home, value))
    return os.path.expanduser(value) if isinstance(value, str) else value


def _list_script_flags() -> list[flags.Flag[Any]]:
    """The flags in order of definition, without absl's own."""
    return [
        flags.FLAGS[name]
        for name in flags.FLAGS
        if not str(flags.FLAGS.find_module_defining_flag(name)).startswith("absl.")
    ]


def _format_help(main: MainFunction) -> str:
    """The script's docstring, then the flags that scripts define."""
    width = min(shutil.get_terminal_size().columns, 100)
    lines = [(sys.modules[main.__module__].__doc__ or "").strip(), "", "Flags:"]
    for flag in _list_script_flags():
        text = " ".join(flag.help.split())
        if flag.default not in (None, "", []):
            text += f" (default: {str(flag.default_as_str).strip("'")})"
        lines.append(f"  --{flag.name}")
        lines += textwrap.wrap(text, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


class _ConsoleHandler(logging.Handler):
    """Writes above any progress bar, and prefixes warnings and errors with their level."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _configure_logging() -> None:
    log.handlers = [_ConsoleHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == _QUIET_ENVIRONMENT["TF_CPP_MIN_LOG_LEVEL"]:
        silence_import("tensorflow")  # It announces oneDNN before it reads the log level.
        for logger in (logging.getLogger("tensorflow"), absl_logging.get_absl_logger()):
            # A filter, because TensorFlow sets its own level when imported.
            logger.addFilter(lambda record: record.levelno >= logging.ERROR)


def _describe_system_error(error: Exception) -> str | None:
    """One line for a memory or file system failure; None for an error that may be a bug."""
    if isinstance(error, OSError) and error.errno in _DISK_FULL_CODES:
        return _describe_full_disk(error.filename)
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        return f"{error.filename}: {error.strerror.lower()}"
    # Naming TensorFlow's error classes here would import it, so its errors are matched as text.
    text = f"{type(error).__name__}: {error}"
    for code in _FILE_ERROR_CODES:
        if os.strerror(code) in text:
            if code in _DISK_FULL_CODES:
                return _describe_full_disk(None)
            line = next(line for line in str(error).splitlines() if os.strerror(code) in line)
            return line.rpartition("}} ")[2]
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(text):
        return (
            "out of memory; lower batch_size, beam_size or the model's size, "
            "or stop other processes"
        )
    return None


def _describe_full_disk(path: str | Path | None) -> str:
    location = f" while writing {path}" if path else ""
    return f"no space left on the disk{location}; free some and run the same command again"
