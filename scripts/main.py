"""The `wsuic` and `cprc` commands. Each subcommand is one of the scripts in this directory."""

import importlib
import sys

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.scripts import command_line

_SUBCOMMANDS = {
    "demo": "train on synthetic images and caption new ones; needs no data",
    "prepare": "convert images, sentences, captions and labels to a data directory",
    "train": "train a captioner from a data directory, or resume its training",
    "caption": "caption images with a job, an export or a server",
    "concepts": "detect objects, masks and relations in images",
    "evaluate": "score captions against references",
    "export": "write a self-contained model, for TF Serving, a phone or further training",
    "report": "write a job's HTML report",
}


def run_wsuic() -> None:
    summary = "Image captioning without image-caption pairs."
    _run_subcommand("wsuic", summary, script_names={"train": "train_wsuic"})


def run_cprc() -> None:
    summary = "Image captioning from a few captioned images and many uncaptioned ones."
    _run_subcommand("cprc", summary, script_names={"train": "train_cprc", "demo": "demo_cprc"})


@command_line.exit_on_expected_errors()
def _run_subcommand(command: str, summary: str, script_names: dict[str, str]) -> None:
    """Runs the script for `sys.argv[1]`: its namesake, unless `script_names` maps it to another."""
    subcommand, *arguments = sys.argv[1:] or ["--help"]
    if subcommand == "help" and arguments:
        subcommand, arguments = arguments[0], ["--help"]
    if subcommand in ("--help", "-h", "help"):
        print(f"{summary}\n\nUsage: {command} SUBCOMMAND [FLAGS]\n")
        print("\n".join(f"  {name:<10}{purpose}" for name, purpose in _SUBCOMMANDS.items()))
        print(f"\n`{command} SUBCOMMAND --help` lists a subcommand's flags.")
    elif subcommand == "--version":
        from importlib import metadata

        print(command, metadata.version("wsuic-tf"))
    elif subcommand in _SUBCOMMANDS:
        script_name = script_names.get(subcommand, subcommand)
        script = importlib.import_module(f"wsuic_tf.scripts.{script_name}")
        command_line.run_script(script.main, [f"{command} {subcommand}", *arguments])
    else:
        raise UserError(
            f"unknown subcommand {subcommand!r}; expected one of {', '.join(_SUBCOMMANDS)}"
        )
