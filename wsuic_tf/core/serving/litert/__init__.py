"""LiteRT files. Only `conversion` and the modules that it calls import TensorFlow."""
