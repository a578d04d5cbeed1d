"""The entries of docs/api.md: a signature and a docstring for each public name."""

import contextlib
from collections.abc import Iterator
from itertools import compress

import griffe

from docs.generate.tables import format_table

# The public names beside those in `wsuic_tf.__all__`, under their headings.
_OTHER_NAMES = {
    "CPRC": ["cprc_tf.train"],
    "Models and results": [
        "wsuic_tf.core.serving.predictor.Predictor",
        "wsuic_tf.core.serving.predictor.CaptionKeywords",
        "wsuic_tf.core.serving.predictor.Prediction",
        "wsuic_tf.core.metrics.evaluation.Evaluation",
        "wsuic_tf.core.metrics.scores.Scores",
        "wsuic_tf.core.data.settings.PrepareConfig",
    ],
    "Objects, masks and relations": [
        "wsuic_tf.recognition.Recogniser",
        "wsuic_tf.recognition.results.Recognition",
    ],
    "Components": [
        "wsuic_tf.core.metrics.scores.score_captions",
        "wsuic_tf.core.encoders.loading.load_encoder",
        "wsuic_tf.core.encoders.loading.load_resnet",
        "wsuic_tf.core.pixels.decode_image",
    ],
}
_DEFINITIONS = {"cprc_tf.train": "cprc_tf.pipeline.train"}  # It is imported inside a function.
_INTERNAL_MEMBERS = {
    "labeled_split",
    "has_embeddings",
    "batch_size",
    "describe_outputs",
    "resolve_options",
    "columns",
    "get_paths",
}
_PREFIXES = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
_LINE_LENGTH = 100


def render_api(modules: griffe.ModulesCollection) -> Iterator[str]:
    """Yields Markdown blocks."""
    exports = [f"wsuic_tf.{name}" for name in modules["wsuic_tf"].exports or ()]
    for heading, paths in ({"The package": exports} | _OTHER_NAMES).items():
        yield f"## {heading}"
        for path in paths:
            member = modules[_DEFINITIONS.get(path, path)]
            definition = member.final_target if member.is_alias else member
            module, _, name = path.rpartition(".")
            yield f"### `{name if '.' in module else path}`"
            yield f"In `{module}`." if "." in module else ""
            if isinstance(definition, griffe.Class):
                yield from _render_class(definition)
            else:
                yield from _render_function(name, definition)


def _render_class(definition: griffe.Class) -> Iterator[str]:
    constructor = definition.members.get("__init__")
    is_abstract = "abc.ABC" in map(str, definition.bases)
    if isinstance(constructor, griffe.Function) and constructor.lineno and not is_abstract:
        yield _format_signature(definition.name, constructor)
    yield from _render_docstring(definition)
    members = [
        member
        for name, member in definition.members.items()
        if not name.startswith("_") and name not in _INTERNAL_MEMBERS
    ]
    if attributes := [member for member in members if isinstance(member, griffe.Attribute)]:
        yield _format_attributes(attributes)
    for member in members:
        if isinstance(member, griffe.Function):
            yield f"#### `{definition.name}.{member.name}`"
            yield from _render_function(member.name, member)


def _format_attributes(attributes: list[griffe.Attribute]) -> str:
    """A table of the annotated attributes, without its empty columns."""
    rows = [
        (
            f"`{attribute.name}`",
            f"`{attribute.annotation}`",
            f"`{attribute.value}`" if isinstance(attribute.value, str) else "",
            attribute.docstring.value if attribute.docstring else "",
        )
        for attribute in attributes
        if attribute.annotation
    ]
    is_used = [any(column) for column in zip(*rows, strict=True)]
    header = list(compress(("Attribute", "Type", "Default", "Meaning"), is_used))
    return format_table(header, (list(compress(row, is_used)) for row in rows)) if rows else ""


def _render_function(name: str, function: griffe.Function) -> Iterator[str]:
    yield _format_signature(name, function)
    yield from _render_docstring(function)


def _render_docstring(definition: griffe.Object) -> Iterator[str]:
    """Text stays as it is, and a Google-style section such as `Args:` becomes a table."""
    if not definition.docstring:
        return
    for section in definition.docstring.parse("google", warnings=False):
        if isinstance(section.value, str):
            yield section.value
        else:
            rows = [
                (f"`{getattr(item, 'name', '') or item.annotation}`", item.description)
                for item in section.value
            ]
            yield format_table((section.kind.value.capitalize(), "Meaning"), rows)


def _format_signature(name: str, function: griffe.Function) -> str:
    parameters: list[str] = []
    for parameter in function.parameters:
        has_star = any(text.startswith("*") for text in parameters)
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            parameters.append("*")
        if parameter.name != "self":
            parameters.append(_format_parameter(parameter, function))
    returns = f" -> {function.returns}" if function.name != "__init__" else ""
    signature = f"{name}({', '.join(parameters)}){returns}"
    if len(signature) > _LINE_LENGTH:
        signature = "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f"){returns}"])
    return f"```py\n{signature}\n```"  # The tests run the blocks that are marked `python`.


def _format_parameter(parameter: griffe.Parameter, function: griffe.Function) -> str:
    if parameter.kind in _PREFIXES:
        return f"{_PREFIXES[parameter.kind]}{parameter.name}: {parameter.annotation}"
    default = parameter.default
    if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        with contextlib.suppress(KeyError):  # Another package's constant keeps its name.
            default = function.modules_collection[default.canonical_path].value
    return f"{parameter.name}: {parameter.annotation}" + (f" = {default}" if default else "")
