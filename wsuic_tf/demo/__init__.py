"""The synthetic data set, and the demos that train on it."""
