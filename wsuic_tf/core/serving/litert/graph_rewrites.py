"""Replaces the ops that LiteRT's converter rejects when their shapes are dynamic.

Rewriting the saved graph keeps the networks and the search free of LiteRT-specific code.
"""

from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def rewrite_saved_graph(graph_path: Path) -> None:
    """Rewrites a `saved_model.pb` in place. Its results stay the same."""
    saved_model = SavedModel.FromString(graph_path.read_bytes())
    for function in saved_model.meta_graphs[0].graph_def.library.function:
        nodes = {node.name: node for node in function.node_def}
        for node in nodes.values():
            if node.op == "EnsureShape":
                node.op = "Identity"
                del node.attr["shape"]
            elif node.op == "StridedSlice" and "new_axis_mask" in node.attr:
                begin = nodes[node.input[1].partition(":")[0]]
                entry_count = begin.attr["_output_shapes"].list.shape[0].dim[0].size
                _expand_new_axes(function, node, entry_count)
    graph_path.write_bytes(saved_model.SerializeToString())


def _expand_new_axes(function: FunctionDef, node: NodeDef, entry_count: int) -> None:
    """Turns `x[a, None]`, a slice of `entry_count` entries, into `expand_dims(x, 1)[a, :]`."""
    new_axis_mask = node.attr["new_axis_mask"].i
    # Indexing would add an invalid, empty attribute where the default was stripped.
    ellipsis_mask = node.attr["ellipsis_mask"].i if "ellipsis_mask" in node.attr else 0
    ellipsis_index = ellipsis_mask.bit_length() - 1 if ellipsis_mask else entry_count
    entries = [index for index in range(entry_count) if new_axis_mask >> index & 1]
    axes = [index if index < ellipsis_index else index - entry_count for index in entries]
    # Counted from its own end, each axis is inserted after those that are nearer to that end.
    for axis in sorted(axes, key=abs):
        constant = function.node_def.add(name=f"{node.name}/new_axis_{axis}/dim", op="Const")
        constant.attr["dtype"].type = tf.int32.as_datatype_enum
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(axis, tf.int32))
        expansion = function.node_def.add(
            name=f"{node.name}/new_axis_{axis}",
            op="ExpandDims",
            input=[node.input[0], f"{constant.name}:output:0"],
        )
        expansion.attr["T"].CopyFrom(node.attr["T"])
        node.input[0] = f"{expansion.name}:output:0"
    node.attr["begin_mask"].i |= new_axis_mask
    node.attr["end_mask"].i |= new_axis_mask
    node.attr["new_axis_mask"].i = 0
