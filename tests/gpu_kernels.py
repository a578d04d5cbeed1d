"""Checks a traced graph against TensorFlow's kernel registry, which needs no GPU."""

import functools

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels


@functools.cache
def _list_gpu_kernels(op_type):
    """A `DEFAULT` kernel runs on any device that has no kernel of its own."""
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT")]


def _get_dtypes(attribute):
    return [attribute.type] if attribute.HasField("type") else list(attribute.list.type)


def _accepts_node(kernel, node):
    return all(
        dtype in constraint.allowed_values.list.type
        for constraint in kernel.constraint
        for dtype in _get_dtypes(node.attr[constraint.name])
    )


def _format_node(node):
    dtypes = _get_dtypes(node.attr["T"]) or _get_dtypes(node.attr["dtype"])
    names = ", ".join(tf.as_dtype(dtype).name for dtype in dtypes)
    return f"{node.op}({names})" if names else node.op


def find_ops_without_gpu_kernel(concrete_function) -> set[str]:
    """Ops such as `MatrixBandPart(int32)` that would run on the host, in nested functions too.

    Ops that are placed on the CPU explicitly are exempt. int32 kernels that keep their tensors in
    host memory, as shape arithmetic does, count as GPU kernels. Skips the calling test if this
    build of TensorFlow has no GPU kernels.
    """
    if not any(kernel.device_type == "GPU" for kernel in _list_gpu_kernels("MatMul")):
        pytest.skip("this build of TensorFlow registers no GPU kernels")
    graph = concrete_function.graph.as_graph_def()
    functions = {function.signature.name: function for function in graph.library.function}

    def find_in_nodes(nodes):
        for node in nodes:
            if tf.DeviceSpec.from_string(node.device).device_type == "CPU":
                continue
            callees = [node.op] if node.op in functions else []
            if not (callees or any(_accepts_node(k, node) for k in _list_gpu_kernels(node.op))):
                yield _format_node(node)
            for attribute in node.attr.values():
                callees += [function.name for function in (attribute.func, *attribute.list.func)]
            for name in functions.keys() & callees:
                yield from find_in_nodes(functions[name].node_def)

    return set(find_in_nodes(graph.node))
