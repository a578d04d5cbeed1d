"""Encoders in LiteRT. Only `int8_encoder` imports TensorFlow."""
