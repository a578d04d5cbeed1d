"""Layers whose matrix products run in low precision, while all else stays float32.

A Keras mixed-precision layer casts its kernel at every call, which inside a decoding loop costs
as much as the product. `use_kernels` lets a loop cast and transpose its kernels once.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops


class Kernel(NamedTuple):
    """A matrix in its compute precision: [I, O], or [O, I] if `transposed`."""

    values: tf.Tensor
    transposed: bool = False

    def multiply_inputs(self, inputs: tf.Tensor) -> tf.Tensor:
        """[..., I] to float32 [..., O]."""
        rows = tf.reshape(tf.cast(inputs, self.values.dtype), [-1, inputs.shape[-1]])
        product = tf.cast(tf.matmul(rows, self.values, transpose_b=self.transposed), tf.float32)
        if inputs.shape.rank == 2:
            return product
        return tf.reshape(product, [*ops.shape(inputs)[:-1], product.shape[-1]])


def add_bias(products: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """[..., O] + [O]. The extra axis prevents a fusion that oneDNN runs slowly in float32."""
    return tf.squeeze(tf.expand_dims(products, 0) + bias, 0)


type Kernels = Mapping[MatrixLayer, Kernel]
_active_kernels = contextvars.ContextVar[Kernels]("active_kernels")


@contextlib.contextmanager
def use_kernels(kernels: Kernels) -> Iterator[None]:
    """Within the context, these layers multiply by the given kernels, not by their variables."""
    with _active_kernels.set(kernels):
        yield


class MatrixLayer(keras.layers.Layer):
    """A float32 `kernel`, initialised uniformly within `limit` and multiplied in `precision`."""

    transposed = False

    def __init__(self, shape: tuple[int, int], limit: float, precision: str, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.precision = precision
        initializer = keras.initializers.RandomUniform(-limit, limit)
        self.kernel = self.add_weight(shape=shape, initializer=initializer, name="kernel")
        self.built = True

    def get_kernel(self) -> Kernel:
        active = _active_kernels.get({}).get(self)
        return active or Kernel(tf.cast(self.kernel.value, self.precision), self.transposed)

    def prepare_for_decoding(self) -> Kernel:
        """The kernel in the layout that is fastest for products with few rows.

        oneDNN repacks the matrix for every product, which then takes as long as the arithmetic.
        That is fastest from [O, I] in bfloat16, and from [I, O] in float32.
        """
        kernel, transposed = self.get_kernel(), self.precision != "float32"
        if kernel.transposed == transposed:
            return kernel
        return Kernel(tf.transpose(kernel.values), transposed)


class MixedDense(MatrixLayer):
    """An affine map, [..., input_dim] to [..., units]."""

    def __init__(
        self,
        input_dim: int,
        units: int,
        precision: str,
        name: str,
        use_bias: bool = True,
        gain: float = 1.0,
    ) -> None:
        super().__init__((input_dim, units), gain * input_dim**-0.5, precision, name)
        self.bias: Any = self.add_weight((units,), "zeros", name="bias") if use_bias else None

    def call(self, inputs: tf.Tensor, frozen: bool = False) -> tf.Tensor:
        """With `frozen`, gradients reach `inputs` only."""
        read = tf.stop_gradient if frozen else tf.convert_to_tensor
        kernel = self.get_kernel()
        outputs = Kernel(read(kernel.values), kernel.transposed).multiply_inputs(inputs)
        return outputs if self.bias is None else add_bias(outputs, read(self.bias.value))

    def set_prior(self, prior: np.ndarray) -> None:
        """Sets the bias so that sigmoid outputs start at the probabilities `prior` [units]."""
        prior = prior.clip(1e-3, 1 - 1e-3)
        self.bias.assign(np.log(prior / (1 - prior)))


class TokenMatrix(MatrixLayer):
    """One vector per token, [V, D]: an embedding table, an output projection, or both."""

    transposed = True

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        # Gathering from the variable itself would make every later dense read of it a copy.
        return tf.gather(tf.convert_to_tensor(self.kernel.value), tokens)


def prepare_decoding_kernels(model: keras.Model) -> Kernels:
    """For `use_kernels`. A traced graph drops those that it does not use."""
    layers = (layer for layer in model._flatten_layers() if isinstance(layer, MatrixLayer))
    return {layer: layer.prepare_for_decoding() for layer in layers}
