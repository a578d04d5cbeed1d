"""The job directory, the stage runner, stored models and the feature cache."""
