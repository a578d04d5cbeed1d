"""The kernel registry check, on graphs with known results."""

import tensorflow as tf

from tests.gpu_kernels import find_ops_without_gpu_kernel


def find_in_function(function, dtype):
    spec = tf.TensorSpec([None, 4, 4, 3], dtype)
    return find_ops_without_gpu_kernel(tf.function(function).get_concrete_function(spec))


def test_dtype_constraints_decide_whether_a_kernel_exists():
    def keep_lower_triangle(values):
        return tf.linalg.band_part(values, -1, 0)

    assert find_in_function(keep_lower_triangle, tf.float32) == set()
    assert find_in_function(keep_lower_triangle, tf.int32) == {"MatrixBandPart(int32)"}


def test_nested_functions_are_checked_unless_placed_on_the_cpu():
    @tf.function
    def resize(images):
        return tf.image.resize(images, [4, 4], method="area")

    def resize_in_loop(images):
        return tf.while_loop(lambda x: tf.reduce_sum(x) > 0, lambda x: [resize(x) - 1], [images])

    def resize_on_cpu(images):
        with tf.device("CPU"):
            return resize(images)

    assert find_in_function(resize_in_loop, tf.float32) == {"ResizeArea(float32)"}
    assert find_in_function(resize_on_cpu, tf.float32) == set()
