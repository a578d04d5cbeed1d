"""Keras layers that the trainable networks share."""
