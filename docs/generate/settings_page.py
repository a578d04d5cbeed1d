"""The tables of docs/settings.md: one for each settings class, with the fields that it declares."""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import griffe
from pydantic_core import to_jsonable_python

from cprc_tf.settings import CprcRecipe
from docs.generate.tables import format_table
from wsuic_tf.core.settings import Recipe, Settings
from wsuic_tf.core.settings.recipes import load_recipe
from wsuic_tf.settings import WsuicRecipe

_BOUND_FORMATS = {
    "exclusiveMinimum": "> {:g}",
    "minimum": "≥ {:g}",
    "exclusiveMaximum": "< {:.10g}",
    "maximum": "≤ {:g}",
    "multipleOf": "a multiple of {:g}",
}


class _Section(NamedTuple):
    """A group of settings in a method's default recipe. The recipe's own `path` is empty."""

    method: str
    path: str
    settings: Settings


def render_settings(modules: griffe.ModulesCollection) -> Iterator[str]:
    """Yields Markdown blocks. Raises ValueError for a class or setting without a docstring."""
    sections_by_class: dict[type[Settings], list[_Section]] = defaultdict(list)
    for recipe_class in (WsuicRecipe, CprcRecipe):
        recipe = load_recipe(recipe_class, None)
        method = recipe_class.model_fields["method"].default
        for section in _walk_sections(_Section(method, "", recipe)):
            for base in reversed(type(section.settings).__mro__):
                if issubclass(base, Settings) and base is not Settings:
                    sections_by_class[base].append(section)
    # The classes that both methods use come first.
    for settings_class, sections in sorted(
        sections_by_class.items(),
        key=lambda item: len({section.method for section in item[1]}),
        reverse=True,
    ):
        yield from _render_class(modules, settings_class, sections)


def _walk_sections(section: _Section) -> Iterator[_Section]:
    yield section
    for key, value in section.settings:
        if isinstance(value, Settings):
            path = f"{section.path}.{key}".lstrip(".")
            yield from _walk_sections(_Section(section.method, path, value))


def _render_class(
    modules: griffe.ModulesCollection, settings_class: type[Settings], sections: list[_Section]
) -> Iterator[str]:
    if not settings_class.__doc__:
        raise ValueError(
            f"{settings_class.__name__} needs a docstring, whose first line is a title"
        )
    title, _, details = inspect.cleandoc(settings_class.__doc__).partition("\n")
    yield f"## {title.removesuffix('.')}"
    yield details.strip()
    is_recipe = issubclass(settings_class, Recipe)
    yield "Top-level keys." if is_recipe else _format_section_paths(sections)
    schemas = settings_class.model_json_schema()["properties"]
    rows = []
    for key in inspect.get_annotations(settings_class):
        default = settings_class.model_fields[key].default
        description = _find_description(modules, settings_class, key)
        if isinstance(default, Settings):
            if description:
                changes = default.model_dump(exclude_defaults=True)
                rows.append((f"`{key}`", "section", _format_value(changes), "", description))
        elif description:
            types, values = (
                _format_type(schemas[key]),
                _format_values(settings_class, key, sections),
            )
            rows.append((f"`{key}`", types, _format_value(default), values, description))
        else:
            raise ValueError(f"{settings_class.__name__}.{key} needs an attribute docstring")
    yield format_table(("Key", "Type", "Default", "Recipe", "Meaning"), rows)


def _format_section_paths(sections: list[_Section]) -> str:
    paths_by_method = defaultdict(list)
    for section in sections:
        paths_by_method[section.method].append(f"`{section.path}`")
    lists = {method: ", ".join(paths) for method, paths in paths_by_method.items()}
    if len(distinct_lists := set(lists.values())) == 1:
        return f"In {distinct_lists.pop()} ({', '.join(lists)})."
    return f"In {'; '.join(f'{paths} ({method})' for method, paths in lists.items())}."


def _find_description(
    modules: griffe.ModulesCollection, settings_class: type[Settings], key: str
) -> str | None:
    """The docstring of `key` in the nearest class that has one."""
    for base in settings_class.__mro__:
        if issubclass(base, Settings):
            attribute = modules[f"{base.__module__}.{base.__name__}"].members.get(key)
            if attribute and attribute.docstring:
                return attribute.docstring.value
    return None


def _format_type(schema: dict[str, Any]) -> str:
    """Describes a JSON schema."""
    if "anyOf" in schema:
        return ", or ".join(map(_format_type, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_format_value, schema.get("enum") or [schema["const"]]))
    if "prefixItems" in schema:
        return f"[{', '.join(map(_format_type, schema['prefixItems']))}]"
    if "items" in schema:
        return f"list of {_format_type(schema['items'])}"
    bounds = (text.format(schema[name]) for name, text in _BOUND_FORMATS.items() if name in schema)
    return f"{schema['type']} {', '.join(bounds)}".strip()


def _format_value(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(to_jsonable_python(value))}`"


def _format_values(settings_class: type[Settings], key: str, sections: list[_Section]) -> str:
    """Each default recipe's value of `key`, where that differs from the class's default."""
    values_by_method = defaultdict(set)
    for section in sections:
        values_by_method[section.method].add(_format_value(getattr(section.settings, key)))
    default = _format_value(settings_class.model_fields[key].default)
    return "; ".join(
        f"{method}: {values.pop() if len(values) == 1 else 'varies'}"
        for method, values in values_by_method.items()
        if values != {default}
    )
