"""The LSTM update, and a scan over time that skips padding and defers its kernels' gradients."""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf
from keras import ops

from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.distribution.xla import is_compiling
from wsuic_tf.core.layers.dense import Kernel, MixedDense

type Carry = tuple[tf.Tensor, ...]
type Project = Callable[[MixedDense, tf.Tensor], tf.Tensor]
"""`(layer, inputs [N, I])` to `inputs @ layer.kernel + this step's offset for layer`, [N, O]."""
type Cell = Callable[[Project, Carry, StatelessRng], tuple[tf.Tensor, Carry]]


def update_lstm(gates: tf.Tensor, cell: tf.Tensor | float) -> tuple[tf.Tensor, tf.Tensor]:
    """Pre-activations [N, 4D] and the cell [N, D] to the new (hidden, cell). Forget bias 1."""
    input_gate, forget_gate, output_gate, candidate = tf.split(gates, 4, axis=-1)
    cell = tf.sigmoid(forget_gate + 1.0) * cell + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return tf.sigmoid(output_gate) * tf.tanh(cell), cell


class PackedSteps:
    """Maps between sequences [T, N, C] and rows [M, C], one for each token, in order of time.

    Padding gets no rows, and so no matrix products: about half of a batch of captions. That needs
    data-dependent shapes, so under XLA all T x N positions have a row.
    """

    def __init__(self, is_token: tf.Tensor) -> None:
        """`is_token` is bool [T, N]."""
        self.step_count, self.sequence_count = ops.shape(is_token)
        self._is_dense = is_compiling()
        if self._is_dense:
            self.sequences = tf.range(self.step_count * self.sequence_count) % self.sequence_count
            """[M]: the sequence of each row."""
        else:
            self._indices = tf.cast(tf.where(is_token), tf.int32)
            self.sequences = self._indices[:, 1]
            self._row_counts = tf.math.count_nonzero(is_token, 1)
            self._step_indices = self.split_rows(self._indices[:, 1:])

    def pack_rows(self, values: tf.Tensor) -> tf.Tensor:
        """[T, N, C] to [M, C]."""
        if self._is_dense:
            return tf.reshape(values, [-1, values.shape[-1]])
        return tf.gather_nd(values, self._indices)

    def create_array(self, dtype: tf.DType, width: int) -> tf.TensorArray:
        """For the rows of each step."""
        shape = [tf.get_static_value(self.sequence_count) if self._is_dense else None, width]
        return tf.TensorArray(
            dtype, self.step_count, clear_after_read=False, infer_shape=False, element_shape=shape
        )

    def split_rows(self, rows: tf.Tensor) -> tf.TensorArray:
        array = self.create_array(rows.dtype, rows.shape[-1])
        if self._is_dense:
            shape = [self.step_count, self.sequence_count, rows.shape[-1]]
            return array.unstack(tf.reshape(rows, shape))
        return array.split(rows, self._row_counts)

    def join_rows(self, array: tf.TensorArray) -> tf.Tensor:
        return self.pack_rows(array.stack()) if self._is_dense else array.concat()

    def map_step_rows(
        self, function: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor, time: tf.Tensor
    ) -> tf.Tensor:
        """Applies `function` to those of `values` [N, C] that have a row; the others get zeros."""
        if self._is_dense:
            return function(values)
        indices = self._step_indices.read(time)
        results = function(tf.gather_nd(values, indices))
        return tf.scatter_nd(indices, results, [self.sequence_count, results.shape[-1]])


def _defer_kernel_gradient(
    offsets: tf.Tensor, kernel: tf.Tensor, get_inputs: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """Returns `offsets` [M, O]; the backward pass gives `kernel` its gradient for all steps.

    An offset's gradient equals its product's, so the kernel's is inputs^T x that. Autodiff would
    instead accumulate a kernel-sized outer product at every step, bound by memory bandwidth.
    """

    @tf.custom_gradient
    def attach_gradient(
        offsets: tf.Tensor, kernel: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[..., object]]:
        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            right = tf.cast(upstream, kernel.dtype)
            return upstream, tf.matmul(get_inputs(), right, transpose_a=True)

        return tf.identity(offsets), compute_gradients

    return attach_gradient(offsets, kernel)


def scan_cell(
    cell: Cell,
    steps: PackedSteps,
    offsets: Mapping[MixedDense, tf.Tensor],
    carry: Carry,
    rng: StatelessRng,
) -> tf.Tensor:
    """Runs `cell` over time; returns its outputs [T, N, D], which are unspecified at padding.

    The cell projects through each layer in `offsets` once per step. A layer's offset [M, O] is
    the part of its result that does not depend on the carry, bias included.
    """
    kernels = {layer.name: layer.get_kernel().values for layer in offsets}
    joined_inputs: dict[str, tf.Tensor] = {}

    def split_offsets(name: str, values: tf.Tensor) -> tf.TensorArray:
        values = _defer_kernel_gradient(values, kernels[name], lambda: joined_inputs[name])
        return steps.split_rows(values)

    step_offsets = {layer.name: split_offsets(layer.name, offsets[layer]) for layer in offsets}
    constants = {name: Kernel(tf.stop_gradient(kernel)) for name, kernel in kernels.items()}

    def run_step(
        time: tf.Tensor, carry: Carry, outputs: tf.TensorArray, inputs: dict[str, tf.TensorArray]
    ) -> tuple[object, ...]:
        inputs = dict(inputs)

        def project_rows(layer: MixedDense, rows: tf.Tensor) -> tf.Tensor:
            name, rows = layer.name, tf.cast(rows, layer.precision)
            inputs[name] = inputs[name].write(time, tf.stop_gradient(rows))
            return constants[name].multiply_inputs(rows) + step_offsets[name].read(time)

        def project(layer: MixedDense, values: tf.Tensor) -> tf.Tensor:
            return steps.map_step_rows(functools.partial(project_rows, layer), values, time)

        output, next_carry = cell(project, carry, rng.fold_in(time))
        return time + 1, restore_shapes(next_carry, carry), outputs.write(time, output), inputs

    inputs = {name: steps.create_array(k.dtype, k.shape[0]) for name, k in kernels.items()}
    outputs = tf.TensorArray(tf.float32, steps.step_count, element_shape=carry[0].shape)
    _, _, outputs, inputs = tf.while_loop(
        lambda time, *_: time < steps.step_count,
        run_step,
        (0, carry, outputs, inputs),
        maximum_iterations=steps.step_count,
    )
    joined_inputs.update({name: tf.stop_gradient(steps.join_rows(a)) for name, a in inputs.items()})
    return outputs.stack()


def restore_shapes[Nest](values: Nest, reference: Nest) -> Nest:
    """Gives `values` the static shapes of `reference`, as a loop requires of its variables."""
    return tf.nest.map_structure(
        lambda new, old: tf.ensure_shape(new, old.shape), values, reference
    )
