"""Parses users' YAML within fixed limits on size and alias expansion."""

import collections
from pathlib import Path
from typing import Any

import yaml

from wsuic_tf.core.io.errors import UserError

MAX_FILE_BYTES = 100_000
MAX_NODE_COUNT = 10_000
"""Keys and values, with every alias expanded."""


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes for a recipe")
    return parse_yaml(content, str(path))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """`origin` names the source of `text` in error messages."""
    try:
        _validate_nodes(yaml.compose(text, yaml.SafeLoader), origin)
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def _validate_nodes(root: yaml.Node | None, origin: str) -> None:
    """Refuses excessive or cyclic aliases, and repeated keys, of which PyYAML keeps the last."""
    nodes = [root]
    for node in nodes:  # Breadth-first: the list grows as it is traversed.
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            nodes += [child for pair in node.value for child in pair]
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if repeated := [key for key, count in collections.Counter(keys).items() if count > 1]:
                raise UserError(f"{origin} has the key {repeated[0]!r} twice; merge the entries")
        if len(nodes) > MAX_NODE_COUNT:
            raise UserError(
                f"{origin} exceeds the limit of {MAX_NODE_COUNT:,} YAML nodes, counting each use "
                "of an alias"
            )
