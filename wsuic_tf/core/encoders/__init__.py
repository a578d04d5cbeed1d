"""Pretrained image and text encoders as Keras models, and the conversion of their checkpoints."""
