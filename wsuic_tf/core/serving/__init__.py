"""Using a trained model: captioning, SavedModel exports and the TF Serving client."""
