"""The `concepts` subcommand, and the same overlays for a job's report."""

import contextlib
import json
import sys
from collections.abc import Generator, Sequence
from pathlib import Path

from wsuic_tf.core.io.arrays import sample_evenly
from wsuic_tf.core.io.console import log, show_progress
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import OutputGuard, expand_path, open_output
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.readers.image_files import ImageFile, escape_file_name, list_images
from wsuic_tf.core.readers.image_names import infer_image_id
from wsuic_tf.core.report.pictures import Card, write_section
from wsuic_tf.recognition.overlay_files import is_overlay_file, name_overlays, write_overlay
from wsuic_tf.recognition.recogniser import Recogniser

_REPORT_IMAGE_SIDE, _REPORT_IMAGE_COUNT = 320, 6
_MAX_ENTRY_BYTES = 2**24


def write_report_overlays(job: Job, stage: str) -> None:
    """Stores the overlays of a few images in the directory of `stage`, for the report."""
    split = job.data.split("val") or job.train_split
    if split.regions is not None:
        return
    recogniser = Recogniser(job.directory, distribution=job.distribution)

    def create_card(index: int) -> Card:
        recognition = recogniser.recognise(split.images[index]["image"])
        overlays = [(overlay, "") for overlay in recognition.draw_overlays(_REPORT_IMAGE_SIDE)]
        return Card(overlays, detail=split.annotations[index]["file_name"])

    indices = sample_evenly(range(len(split)), _REPORT_IMAGE_COUNT)
    write_section(job.get_stage_directory(stage), "concepts", map(create_card, indices))


def find_concepts(
    images: Sequence[str | Path],
    *,
    model: str | Path,
    output: str | Path | None = None,
    overlays: str | Path | None = None,
    overwrite: bool = False,
    precision: str = "auto",
) -> None:
    """Writes a JSON list with an entry for each image, to `output` or else to stdout.

    `overlays` is a directory that receives `<image name>.png`. If an image is skipped or the run
    fails, the finished entries are written before the error is raised.
    """
    if not images:
        raise UserError("give at least one image, directory or text file of image paths")
    sources = list(map(expand_path, images))
    overlay_directory = expand_path(overlays) if overlays else None
    files = _list_inputs(sources, overlay_directory)
    inputs = [model, *filter(Path.is_file, sources), *(file.path for file in files)]
    guard = OutputGuard(inputs, overwrite=overwrite)
    output_path = guard.check_path(output, _is_concepts_file) if output else None
    overlay_paths: list[Path] = []
    if overlay_directory:
        overlay_paths = [overlay_directory / name for name in name_overlays(f.name for f in files)]
        _check_overlay_paths(guard, overlay_directory, overlay_paths, output_path)
    entries = _generate_entries(Recogniser(model, precision), files, overlay_paths)
    with contextlib.closing(entries):
        failure = _write_entries(entries, output_path)
    for path in filter(None, (output_path, overlay_directory)):
        log.info("Wrote %s", path)
    if failure:
        raise failure


def _list_inputs(sources: Sequence[Path], overlay_directory: Path | None) -> list[ImageFile]:
    """Leaves out the earlier run's overlays, which an input directory may contain."""
    files = list_images(sources)
    if not overlay_directory:
        return files
    root, named_paths = overlay_directory.resolve(), set(sources)

    def is_input(file: ImageFile) -> bool:
        is_inside = file.path not in named_paths and file.path.resolve().is_relative_to(root)
        return not (is_inside and file.path.is_file() and is_overlay_file(file.path))

    return list(filter(is_input, files)) or files


def _check_overlay_paths(
    guard: OutputGuard, directory: Path, paths: Sequence[Path], output_path: Path | None
) -> None:
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--overlays={directory} is not a directory; give a directory's name")
    real_output = output_path and output_path.resolve()
    for path in paths:
        guard.check_path(path, is_overlay_file, "--overlays")
        if real_output in path.resolve().parents:
            raise UserError(f"--overlays needs {output_path} as a directory; give another --output")


def _is_concepts_file(path: Path) -> bool:
    """Parses only the first entry, since the file may be large."""
    with path.open("rb") as file:
        text = file.read(_MAX_ENTRY_BYTES).decode("utf-8-sig", "replace").lstrip()
    entry, _ = json.JSONDecoder().raw_decode(text[1:].lstrip())
    required_keys = {"image_id", "file_name", "objects", "instances", "relations"}
    return text.startswith("[") and isinstance(entry, dict) and required_keys <= entry.keys()


def _generate_entries(
    recogniser: Recogniser, files: Sequence[ImageFile], overlay_paths: Sequence[Path]
) -> Generator[str]:
    """Yields each readable image's JSON, then raises UserError if any image was skipped."""
    skipped_count = 0
    outcomes = zip(files, recogniser.outcomes(file.path for file in files), strict=True)
    with show_progress(outcomes, "Finding concepts", len(files), unit="image") as progress_bar:
        for index, (file, outcome) in enumerate(progress_bar):
            if isinstance(outcome, UserError):
                message = escape_file_name(str(outcome))
                if len(files) == 1:
                    raise UserError(message)
                log.warning("skipped %s", message)
                skipped_count += 1
                continue
            if overlay_paths:
                write_overlay(outcome, overlay_paths[index])
            entry = {"image_id": infer_image_id(file.name), "file_name": file.name}
            yield json.dumps(entry | outcome.to_json(), ensure_ascii=False)
    if skipped_count == len(files):
        raise UserError(f"none of the {len(files):,} images could be read")
    if skipped_count:
        raise UserError(
            f"skipped {skipped_count:,} of {len(files):,} images; "
            "repair or remove the files named above"
        )


def _write_entries(entries: Generator[str], path: Path | None) -> BaseException | None:
    """Returns the error that ended `entries` early. One before the first entry is raised."""
    first_entry, failure = next(entries), None
    with open_output(path) if path else contextlib.nullcontext(sys.stdout) as file:
        file.write(f"[\n{first_entry}")
        try:
            for entry in entries:
                file.write(f",\n{entry}")
        except (Exception, KeyboardInterrupt) as error:
            failure = error
        file.write("\n]\n")
    return failure
