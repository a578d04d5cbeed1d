"""Dynamic-range quantisation of a converted encoder, except for its sensitive first layers.

The converter's own option applies to every layer alike, so this edits the flatbuffer instead.
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from wsuic_tf.core.encoders.litert.runtime import ENCODE_SIGNATURE

_INT8_LIMIT = 127
# Quantising this block too lowers SigLIP 2's cosine with float32 from 0.998 to 0.96.
_FIRST_BLOCK_SCOPE = b"transformer/block0/"
_PER_CHANNEL_VERSIONS = {
    schema.BuiltinOperator.CONV_2D: 5,
    schema.BuiltinOperator.FULLY_CONNECTED: 12,
}
"""By op, its first version that takes float inputs and an int8 kernel with per-channel scales."""


def quantize_encoder(flatbuffer: bytes) -> bytes:
    """Stores the kernels of the `encode` signature as int8. Each op then quantises its own input.

    The first convolution and a transformer's first block stay in float32.
    """
    model = flatbuffer_utils.read_model_from_bytearray(flatbuffer)
    signature = next(s for s in model.signatureDefs if s.signatureKey.decode() == ENCODE_SIGNATURE)
    subgraph = model.subgraphs[signature.subgraphIndex]
    layers = [
        operator
        for operator in subgraph.operators
        if model.operatorCodes[operator.opcodeIndex].builtinCode in _PER_CHANNEL_VERSIONS
        and model.buffers[subgraph.tensors[operator.inputs[1]].buffer].data is not None
    ]
    for operator in layers[1:]:
        if _FIRST_BLOCK_SCOPE in subgraph.tensors[operator.outputs[0]].name:
            continue
        subgraph.tensors.append(_quantize_kernel(model, subgraph.tensors[operator.inputs[1]]))
        operator.inputs[1] = len(subgraph.tensors) - 1
        code = model.operatorCodes[operator.opcodeIndex]
        code.version = max(code.version, _PER_CHANNEL_VERSIONS[code.builtinCode])
        if code.builtinCode == schema.BuiltinOperator.FULLY_CONNECTED:
            operator.builtinOptions.asymmetricQuantizeInputs = True
    _release_unused_constants(model)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _quantize_kernel(model: schema.ModelT, kernel: schema.TensorT) -> schema.TensorT:
    """An int8 copy of the float32 `kernel` [output channels, ...], in a new buffer of `model`."""
    rows = np.frombuffer(model.buffers[kernel.buffer].data, np.float32).reshape(kernel.shape[0], -1)
    # XNNPACK rejects a scale that is zero or subnormal, as that of a pruned channel would be.
    scales = np.maximum(np.abs(rows).max(1) / _INT8_LIMIT, np.float32(1e-20))
    values = np.rint(rows / scales[:, None]).astype(np.int8)
    model.buffers.append(schema.BufferT(values.ravel().view(np.uint8)))
    return schema.TensorT(
        kernel.shape,
        schema.TensorType.INT8,
        len(model.buffers) - 1,
        kernel.name + b"/int8",
        schema.QuantizationParametersT(scale=scales, zeroPoint=np.zeros(len(scales), np.int64)),
    )


def _release_unused_constants(model: schema.ModelT) -> None:
    """Equal constants share one buffer, so a replaced kernel's may still have another reader."""
    used_buffers = {metadata.buffer for metadata in model.metadata}
    for subgraph in model.subgraphs:
        used_tensors = {index for operator in subgraph.operators for index in operator.inputs}
        used_tensors.update(subgraph.outputs)
        for index, tensor in enumerate(subgraph.tensors):
            if index in used_tensors:
                used_buffers.add(tensor.buffer)
            elif model.buffers[tensor.buffer].data is not None:
                tensor.buffer, tensor.shape = 0, [0]  # Buffer 0 is always empty.
    for index, buffer in enumerate(model.buffers):
        if index not in used_buffers:
            buffer.data = None
