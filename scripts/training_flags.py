"""The flags that `wsuic train` and `cprc train` share."""

from typing import Any

from absl import flags

from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.settings.recipes import find_setting_paths, flatten_settings, load_recipe
from wsuic_tf.scripts import command_line

# The settings that Feng et al.'s scripts have as flags.
_SHORTCUTS = (
    "batch_size",
    "max_steps",
    "emb_dim",
    "mem_dim",
    "keep_prob",
    "beam_size",
    "gen_lr",
    "dis_lr",
    "w_obj",
    "w_mse",
)


def _find_shortcut_paths(recipe_class: type[Recipe]) -> dict[str, list[str]]:
    settings = flatten_settings(recipe_class().model_dump())
    return {key: paths for key in _SHORTCUTS if (paths := find_setting_paths(key, settings))}


def define_flags(recipe_class: type[Recipe], recipe_names: str) -> None:
    command_line.define_required("data_dir", "The directory that prepare wrote.")
    command_line.define_required("job_dir", "The job directory; the same command resumes it.")
    flags.DEFINE_string("config", None, f"A recipe ({recipe_names}) or a YAML file.")
    flags.DEFINE_multi_string("set", [], "KEY=VALUE: changes a setting. May be repeated.")
    flags.DEFINE_list("stages", [], "Run only these stages.")
    flags.DEFINE_string("cache_dir", None, "The feature cache; by default inside --data_dir.")
    flags.DEFINE_bool(
        "overwrite", False, "Retrain damaged stages and those made from other data or settings."
    )
    flags.DEFINE_multi_string(
        "reuse", [], "A job directory to copy identical finished stages from."
    )
    flags.DEFINE_string(
        "init_from",
        None,
        "A job, a model, hf://USER/REPO or `builtin` to start from. With corrections in the data, "
        "only those are learned.",
    )
    command_line.define_precision()
    for key, paths in _find_shortcut_paths(recipe_class).items():
        flags.DEFINE_string(key, None, f"Sets {', '.join(paths)}.")


def parse_train_options(recipe_class: type[Recipe], arguments: list[str]) -> dict[str, Any]:
    """Returns the arguments of `train`. Validates the inputs before TensorFlow is imported."""
    command_line.reject_positional_arguments(arguments)
    values = flags.FLAGS.flag_values_dict()
    shortcuts = [
        f"{key}={values[key]}"
        for key in _find_shortcut_paths(recipe_class)
        if values[key] is not None
    ]
    overrides = [*shortcuts, *values["set"]]
    load_recipe(recipe_class, values["config"], overrides)
    from wsuic_tf.core.data.dataset import Dataset  # Deferred, to keep --help fast.

    Dataset.open(values["data_dir"])
    names = ("data_dir", "job_dir", "config", "stages", "cache_dir", "overwrite", "reuse")
    return {name: values[name] for name in (*names, "init_from", "precision")} | {
        "overrides": overrides
    }
