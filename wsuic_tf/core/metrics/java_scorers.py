"""METEOR and SPICE, through pycocoevalcap's Java programs."""

import contextlib
import io
import os
import re
import shutil
import socket
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsuic_tf.core.io.console import log

type Words = Sequence[str]

_DOWNLOAD_TIMEOUT_SECONDS = 10
# METEOR prints numbers with a decimal point, but parses them in the JVM's locale.
_LOCALE_OPTIONS = (
    "-Duser.language=en -Duser.country=US -Duser.language.format=en -Duser.country.format=US "
    "-Dfile.encoding=UTF-8"
)
_JVM_NOTICE = re.compile("(NOTE: )?Picked up ")
_MEMORY_ERROR = re.compile("OutOfMemoryError|reserve enough space|insufficient memory")


class UnavailableError(Exception):
    """A metric cannot be computed here. The message is the reason."""


def compute_meteor(
    candidates: Sequence[Words], references: Sequence[Sequence[Words]]
) -> tuple[float, np.ndarray]:
    """METEOR 1.5 of the whole set, which pools counts, and of each image.

    pycocoevalcap's wrapper accepts no JVM options and hides errors, so only its JAR file is used.
    """
    from pycocoevalcap.meteor import meteor

    _require_java()
    jar_path = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
    # _JAVA_OPTIONS overrides the command line, so ours must follow any that the user has set.
    java_options = f"{os.environ.get('_JAVA_OPTIONS', '')} {_LOCALE_OPTIONS}"
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as error_log:
        process = subprocess.Popen(
            ["java", "-Xmx2G", "-jar", jar_path, "-", "-", "-stdio", "-l", "en", "-norm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=error_log,
            env={**os.environ, "_JAVA_OPTIONS": java_options},
            encoding="utf-8",
            errors="replace",
        )
        replies: list[str] = []
        try:
            return _run_meteor_protocol(process, candidates, references, replies)
        except (OSError, ValueError) as error:
            # The JVM reports start-up failures on stdout and exceptions on stderr.
            output = "".join(replies[-1:]) + process.communicate()[0]
            error_log.seek(0)
            reason = _describe_failure(process.returncode, error_log.read() + output)
            raise UnavailableError(reason) from error
        finally:
            if process.returncode is None:
                process.kill()
                process.communicate()


def _run_meteor_protocol(
    process: subprocess.Popen[str],
    candidates: Sequence[Words],
    references: Sequence[Sequence[Words]],
    replies: list[str],
) -> tuple[float, np.ndarray]:
    """Appends each reply line to `replies`. Raises ValueError at one that is not numeric."""

    def send_request(fields: Sequence[str], reply_count: int) -> list[str]:
        assert process.stdin is not None
        assert process.stdout is not None
        print(*fields, sep=" ||| ", file=process.stdin, flush=True)
        for _ in range(reply_count):
            replies.append(process.stdout.readline())
            float(replies[-1].partition(" ")[0])
        return [reply.strip() for reply in replies[-reply_count:]]

    statistics = []
    for candidate, group in zip(candidates, references, strict=True):
        statistics += send_request(["SCORE", *map(" ".join, [*group, candidate])], 1)
    *per_image, overall = map(float, send_request(["EVAL", *statistics], len(candidates) + 1))
    return overall, np.array(per_image)


def _describe_failure(exit_status: int, output: str) -> str:
    """Quotes Java's first message, and mentions memory only if Java does."""
    lines = (line.strip() for line in output.splitlines() if not _JVM_NOTICE.match(line))
    message = next(filter(None, lines), "no message")
    reason = f"Java exited with status {exit_status} ({message[:200]})"
    return f"{reason}; it needs 2 GB of free memory" if _MEMORY_ERROR.search(output) else reason


def compute_spice(
    candidates: Sequence[Words], references: Sequence[Sequence[Words]]
) -> tuple[float, np.ndarray]:
    """SPICE of the whole set and of each image."""
    from pycocoevalcap.spice.spice import Spice

    _require_java()
    log.info("Starting SPICE, which downloads Stanford CoreNLP the first time")
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)  # The download sets no timeout itself.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            scorer = Spice()
    except (OSError, zipfile.BadZipFile) as error:
        raise UnavailableError(f"Stanford CoreNLP could not be downloaded ({error})") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    try:
        overall, per_image = scorer.compute_score(*_build_coco_inputs(candidates, references))
    except subprocess.CalledProcessError as error:
        raise UnavailableError(
            f"Java exited with status {error.returncode}; its messages are above"
        ) from error
    except OSError as error:
        raise UnavailableError(f"it needs write access to pycocoevalcap ({error})") from error
    return float(overall), np.array([scores["All"]["f"] for scores in per_image])


def _require_java() -> None:
    if shutil.which("java") is None:
        raise UnavailableError("it needs Java, and there is no `java` on PATH")


def _build_coco_inputs(
    candidates: Sequence[Words], references: Sequence[Sequence[Words]]
) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    return (
        {image: [" ".join(words) for words in group] for image, group in enumerate(references)},
        {image: [" ".join(words)] for image, words in enumerate(candidates)},
    )
