"""The `caption` subcommand: images or a split in; lines, results files or sidecars out."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Generator, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from wsuic_tf.core.io.console import log, show_progress
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import OutputGuard, PathLike, expand_path, open_output
from wsuic_tf.core.io.threads import DECODING_THREADS, map_with_prefetch
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.jobs.model_location import BUILTIN_MODEL, resolve_model_path
from wsuic_tf.core.readers.image_files import escape_file_name
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.client import connect
from wsuic_tf.core.serving.image_inputs import (
    InputImage,
    InputImages,
    compute_image_checksum,
    find_stored_file,
    list_files,
    open_split,
)
from wsuic_tf.core.serving.loading import load
from wsuic_tf.core.serving.predictor import Outcome, Prediction, Predictor
from wsuic_tf.core.serving.remote import reject_options
from wsuic_tf.core.serving.results import ResultsWriter, is_results_file
from wsuic_tf.core.serving.row_file import RowFile
from wsuic_tf.core.serving.row_formats import create_row_format
from wsuic_tf.core.serving.rows import RowBuilder, build_result
from wsuic_tf.core.serving.sidecars import SidecarWriter

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".npz", ".gz", ".zip")
_RESUMABLE_MESSAGE = "finished captions are kept, and the same command continues"


def caption_images(
    images: PathLike | Iterable[PathLike] = (),
    *,
    model: PathLike | None = None,
    server: str | None = None,
    data_dir: PathLike | None = None,
    split: str | None = None,
    output: PathLike | None = None,
    sidecars: bool = False,
    embeddings: bool = False,
    overwrite: bool = False,
    beam_size: int | None = None,
    num_captions: int | None = None,
    max_length: int | None = None,
    banned_words: str | Iterable[str] | None = None,
    raw_text: bool = False,
    precision: str = "auto",
    timeout: float = layout.TIMEOUT_SECONDS,
) -> None:
    """Captions files, directories and text lists, or a split of `data_dir` (by default `val`).

    The arguments are the flags of `wsuic caption`, which docs/captioning.md describes. If an image
    is skipped or the run fails, the finished captions are written before the error is raised.
    """
    paths = list(map(expand_path, [images] if isinstance(images, str | os.PathLike) else images))
    options = CaptionOptions.create(
        beam_size=beam_size,
        num_captions=num_captions,
        max_length=max_length,
        banned_words=banned_words,
        raw_text=raw_text,
    )
    _validate_sources(paths, data_dir, split, model, server, precision)
    _validate_outputs(output, embeddings, sidecars, data_dir)
    if server:
        reject_options(options)
    run: _CaptionRun | None = None
    try:
        model_path = None if server else resolve_model_path(model or BUILTIN_MODEL)
        predictor = load(model_path, precision) if model_path else connect(str(server), timeout)
        if embeddings and not predictor.has_embeddings:
            raise UserError(
                f"{server or model} returns no embeddings; give --model a job or a new export"
            )
        reads_regions = predictor.region_dim is not None
        if data_dir:
            inputs = open_split(expand_path(data_dir), split or "val", reads_regions)
        else:
            inputs = list_files(paths, reads_regions)
        predictor.prepare_run(inputs.image_count)
        read_paths = [model_path, data_dir, *filter(Path.is_file, paths), *inputs.paths]
        run = _CaptionRun(predictor, options, inputs, sidecars)
        if output:
            run.write_output(expand_path(output), read_paths, embeddings, overwrite)
        else:
            run.print_lines()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(run.saved_state if run else "nothing was written") from None


def _validate_sources(
    paths: Sequence[Path],
    data_dir: PathLike | None,
    split: str | None,
    model: PathLike | None,
    server: str | None,
    precision: str,
) -> None:
    if model and server:
        raise UserError("give either --model or --server, not both")
    if bool(paths) == bool(data_dir) or (split and not data_dir):
        raise UserError("give either images and directories, or --data_dir with --split")
    if server and precision != "auto":
        raise UserError("a server's precision is fixed; choose it with `export --precision`")
    if missing_paths := [path for path in paths if not path.exists()]:
        raise UserError(f"{missing_paths[0]} does not exist")


def _validate_outputs(
    output: PathLike | None, embeddings: bool, sidecars: bool, data_dir: PathLike | None
) -> None:
    if output and Path(output).suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"--output={output} has an unsupported format; use .csv, .jsonl or .json")
    if embeddings and not output:
        raise UserError("--embeddings requires --output, such as --output=captions.jsonl")
    if sidecars and data_dir:
        raise UserError("--sidecars requires image files; give their directory, not --data_dir")


class _ImageResult(NamedTuple):
    image: InputImage
    image_checksum: str
    outcome: Outcome


class _CaptionRun:
    """Captions the images that its outputs lack. Sidecars accompany any other output."""

    def __init__(
        self, predictor: Predictor, options: CaptionOptions, inputs: InputImages, sidecars: bool
    ) -> None:
        self._predictor, self._options, self._inputs = predictor, options, inputs
        self.saved_state = "nothing was written"
        """What an interruption at this moment would leave."""
        self._model_version: str | None = None
        """Known only if an output records it."""
        self._sidecars: SidecarWriter | None = None
        if sidecars:
            for path in inputs.paths:
                if (stored_file := find_stored_file(path)) not in (path, None):
                    raise UserError(f"--sidecars cannot write into {stored_file}; extract it first")
            self._model_version = predictor.describe_outputs(options).model_version
            self._sidecars = SidecarWriter(self._model_version)

    def print_lines(self) -> None:
        pending = None
        if self._sidecars:
            images = zip(self._inputs.iterate_images(), self._inputs.paths, strict=True)
            pending = {image.path for image, path in images if self._sidecars.needs_caption(path)}
        self.saved_state = _RESUMABLE_MESSAGE if self._sidecars else "no file was written"
        # On a terminal, the printed lines show the progress.
        for image, _, outcome in self._generate_results(pending, (), not sys.stdout.isatty()):
            if isinstance(outcome, Prediction):
                captions = outcome.captions or [outcome.caption]
                print(_escape_control_characters(image.label), *captions, sep="\t")

    def write_output(
        self, path: Path, read_paths: Iterable[PathLike | None], embeddings: bool, overwrite: bool
    ) -> None:
        guard = OutputGuard(read_paths, overwrite=overwrite)
        if (row_format := create_row_format(path)) is None:
            self._write_results(guard.check_path(path, is_results_file), embeddings)
            return
        guard.check_path(path, row_format.has_own_header)
        description = self._predictor.describe_outputs(self._options)
        self._model_version, builder = (
            description.model_version,
            RowBuilder(description, embeddings),
        )
        row_file = RowFile(path, row_format, builder)
        with row_file.lock_file():
            try:
                self._write_rows(row_file, builder, overwrite)
            finally:
                if row_file.is_resumable:
                    self.saved_state = _RESUMABLE_MESSAGE

    def _write_rows(self, row_file: RowFile, builder: RowBuilder, overwrite: bool) -> None:
        pending, errors = row_file.plan_run(self._inputs.iterate_images(), overwrite)
        if kept_count := self._inputs.image_count - len(pending):
            counts = f"{kept_count:,} of the {self._inputs.image_count:,}"
            log.info("%s already has rows for %s images", row_file.path, counts)
        if self._sidecars:
            images = zip(self._inputs.iterate_images(), self._inputs.paths, strict=True)
            paths = {image.path: path for image, path in images}
            for row in row_file.read_rows():
                if row.get("caption") and (path := paths.pop(str(row.get("path")), None)):
                    checksum = str(row.get("image_checksum") or "")
                    self._sidecars.write_sidecar(path, checksum, str(row["caption"]))
        with contextlib.closing(self._generate_results(pending, errors)) as results:
            for image, checksum, outcome in results:
                named_image = image._replace(file_name=pending[image.path])
                row_file.write_row(builder.build_row(named_image, checksum, outcome))
        log.info("Wrote %s captions to %s", f"{len(pending):,}", row_file.path)

    def _write_results(self, path: Path, embeddings: bool) -> None:
        """After a failure, keeps the finished captions; with none, leaves `path` unchanged."""
        failure: BaseException | None = None
        if self._sidecars:
            self.saved_state = f"finished sidecars are kept, and {path} was not written"
        with contextlib.closing(self._generate_results()) as results, open_output(path) as file:
            writer = ResultsWriter(file)
            try:
                for image, _, outcome in results:
                    if isinstance(outcome, Prediction):
                        writer.write_result(build_result(image, outcome, embeddings))
            except (Exception, KeyboardInterrupt) as error:
                if not writer.result_count:
                    raise
                failure = error
            writer.finish()
        self.saved_state = (
            f"{path} has {writer.result_count:,} of {self._inputs.image_count:,} captions, and "
            "the same command starts again; a .jsonl or .csv --output would continue"
        )
        log.info("Wrote %s captions to %s", f"{writer.result_count:,}", path)
        if failure:
            raise failure

    def _generate_results(
        self,
        pending: Collection[str] | None = None,
        known_errors: Sequence[str] = (),
        updates_progress: bool = True,
    ) -> Generator[_ImageResult]:
        """Captions the images whose path is `pending`, by default all, and writes their sidecars.

        At the end, raises UserError if any image failed, in this run or in `known_errors`.
        """
        image_count, skipped_count = self._inputs.image_count, 0

        def report_error(message: str) -> None:
            if image_count == 1:
                raise UserError(_escape_control_characters(message))
            log.warning("skipped %s", _escape_control_characters(message))

        for message in known_errors:
            report_error(message)
            skipped_count += 1
        done = 0 if pending is None else image_count - len(pending)
        with show_progress(None, "Captioning", image_count, done, "image") as progress_bar:
            for result in self._predict_images(pending):
                image, checksum, outcome = result
                if updates_progress:
                    progress_bar.update()
                yield result
                if isinstance(outcome, UserError):
                    message = escape_file_name(str(outcome))
                    report_error(message if image.label in message else f"{image.label}: {message}")
                    skipped_count += 1
                    progress_bar.clear()  # Logging redraws it, and it would stay during its delay.
                elif self._sidecars and isinstance(image.source, Path):
                    self._sidecars.write_sidecar(image.source, checksum, outcome.caption)
        if self._sidecars:
            self._sidecars.write_log()
        if skipped_count == image_count:
            raise UserError(f"none of the {image_count:,} images could be captioned")
        if skipped_count:
            raise UserError(
                f"skipped {skipped_count:,} of {image_count:,} images; "
                "repair or remove the files named above"
            )

    def _predict_images(self, pending: Collection[str] | None) -> Generator[_ImageResult]:
        def add_checksum(image: InputImage) -> tuple[InputImage, str]:
            """Precedes the model's read, so that a change between the two is detected later."""
            return image, compute_image_checksum(image.source) if self._model_version else ""

        images = (i for i in self._inputs.iterate_images() if pending is None or i.path in pending)
        entries = map_with_prefetch(
            add_checksum, images, DECODING_THREADS, self._predictor.batch_size
        )
        lagging_entries, leading_entries = itertools.tee(entries)
        sources = (image.source for image, _ in leading_entries)
        outcomes = self._predictor.predict(sources, **self._options.get_changes())
        for outcome, (image, checksum) in zip(outcomes, lagging_entries, strict=True):
            served_version = outcome.served_version if isinstance(outcome, Prediction) else None
            if self._model_version and served_version not in (None, self._model_version):
                raise UserError(
                    f"the server switched from model {self._model_version} to {served_version}; "
                    "add /versions/N to --server to continue with the first"
                )
            yield _ImageResult(image, checksum, outcome)


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub(
        lambda match: match[0].encode("unicode_escape").decode(), text
    )
