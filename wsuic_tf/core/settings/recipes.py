"""Recipes: YAML files that inherit from one another, and KEY=VALUE overrides.

A key is a full path (`im_caption.lr`) or a suffix of one (`lr`), which sets every matching setting.
That rule is why settings are merged as flat paths, not with a library for nested dictionaries.
"""

import difflib
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic
import yaml

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.settings import Recipe, Settings
from wsuic_tf.core.settings.safe_yaml import parse_yaml, read_yaml

type Overrides = Mapping[str, Any] | Iterable[str]
"""Values by key, or `KEY=VALUE` strings."""
type NamedRecipes = dict[str, dict[str, Any]]
"""The content of each recipe in `configs/`, by name."""

_RECIPE_DIRECTORY = Path(str(resources.files("wsuic_tf.configs"))).resolve()
_COMMON_SECTIONS = ("encoder", "captioner", "decoding", "validation")


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by their dotted paths."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _unflatten_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *sections, key = path.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[key] = value
    return tree


def find_setting_paths(key: str, paths: Collection[str]) -> list[str]:
    return [key] if key in paths else [path for path in paths if path.endswith(f".{key}")]


def _build_unknown_key_error(key: str, paths: Collection[str], origin: str) -> UserError:
    names = {*paths, *(path.rpartition(".")[2] for path in paths)}
    children = [path for path in paths if path.startswith(f"{key}.")]
    suggestions = children or difflib.get_close_matches(key, sorted(names), 1)
    hint = f"did you mean {suggestions[0]}?" if suggestions else "see docs/settings.md"
    return UserError(f"unknown config key {key!r} in {origin}; {hint}")


def _apply_layer(settings: dict[str, Any], items: Iterable[tuple[str, Any]], origin: str) -> None:
    """Applies one file, or all the overrides, to the flat `settings`."""
    updates: dict[str, Any] = {}
    for key, value in items:
        if not (paths := find_setting_paths(key, settings)):
            raise _build_unknown_key_error(key, settings, origin)
        for path in paths:
            if isinstance(settings[path], list) and isinstance(value, str):
                updates[path] = [part.strip() for part in value.split(",")]
            else:
                updates[path] = os.fspath(value) if isinstance(value, os.PathLike) else value
    for path, value in updates.items():
        if path.endswith("encoder.name") and value != settings[path]:
            settings[path.removesuffix("name") + "revision"] = None  # It is the old encoder's.
    settings |= updates


def _find_recipe_file(name: str, base_directory: Path) -> Path:
    for path in (_RECIPE_DIRECTORY / f"{name}.yaml", base_directory / expand_path(name)):
        if path.is_file():
            return path.resolve()
    recipe_names = ", ".join(sorted(path.stem for path in _RECIPE_DIRECTORY.glob("*.yaml")))
    raise UserError(f"no recipe or file named {name!r}; the recipes are {recipe_names}")


def read_named_recipes() -> NamedRecipes:
    return {path.stem: read_yaml(path) for path in sorted(_RECIPE_DIRECTORY.glob("*.yaml"))}


def read_recipe_files(
    recipe_class: type[Recipe], name: str | Path | None, recipes: NamedRecipes | None = None
) -> dict[Path, dict[str, Any]]:
    """Returns the content of the recipe's file and of its ancestors, the most basic first.

    A user's file without `inherits` inherits from the method's default recipe. `recipes` replace
    the package's files of the same names.
    """
    method = recipe_class.model_fields["method"].default
    files: dict[Path, dict[str, Any]] = {}
    next_name, base_directory = name or method, Path()
    while next_name:
        path = _find_recipe_file(str(next_name), base_directory)
        if path in files:
            raise UserError(f"{path} inherits from itself")
        is_named = path.parent == _RECIPE_DIRECTORY
        replacement = (recipes or {}).get(path.stem) if is_named else None
        values = dict(replacement) if replacement else read_yaml(path) or {}
        if not isinstance(values, dict) or not isinstance(values.get("inherits") or "", str):
            raise UserError(f"{path} must hold `key: value` lines, and at most one `inherits` name")
        if (other_method := values.get("method", method)) != method:
            other_method = reprlib.repr(other_method).strip("'")
            raise UserError(f"{name} is a recipe for `{other_method} train`, not `{method} train`")
        next_name = values.pop("inherits", None if is_named else method)
        files[path], base_directory = values, path.parent
    return dict(reversed(files.items()))


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Returns the values by key, in the order in which they apply."""
    if isinstance(overrides, Mapping):
        return flatten_settings(overrides)
    values: dict[str, Any] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, not {override!r}")
        values.pop(key.strip(), None)  # A repeated key applies at its last position.
        values[key.strip()] = parse_yaml(text, f"--set={override}")
    return values


def load_recipe[RecipeT: Recipe](
    recipe_class: type[RecipeT],
    name: str | Path | None,
    overrides: Overrides = (),
    recipes: NamedRecipes | None = None,
) -> RecipeT:
    """Returns the recipe `name` (by default, the method's own) with `overrides` applied."""
    settings = flatten_settings(recipe_class().model_dump(mode="json"))
    for path, values in read_recipe_files(recipe_class, name, recipes).items():
        _apply_layer(settings, flatten_settings(values).items(), str(path))
    _apply_layer(settings, parse_overrides(overrides).items(), "--set")
    try:
        return recipe_class.model_validate(_unflatten_settings(settings))
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "recipe"
        value = detail["input"]
        actual = "" if isinstance(value, dict) else f" (got {reprlib.repr(value)})"
        cause = detail["msg"].removeprefix("Value error, ")
        raise UserError(f"bad setting {location}: {cause}{actual}") from error


def format_recipe_yaml(recipe: Recipe, used_sections: Collection[str] | None = None) -> str:
    """With `used_sections`, omits the other sections, except those that every job has."""
    omitted = {
        key
        for key, value in recipe
        if isinstance(value, Settings)
        and used_sections is not None
        and key not in (*used_sections, *_COMMON_SECTIONS)
    }
    values = recipe.model_dump(mode="json", exclude=omitted)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
