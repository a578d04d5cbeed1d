"""Caption metrics. Nothing here imports TensorFlow."""
