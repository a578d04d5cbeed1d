"""The context that every stage of a training job receives."""

import dataclasses
from pathlib import Path

from wsuic_tf.core.data.dataset import Dataset, Split
from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.jobs.feature_cache import FeatureCache
from wsuic_tf.core.jobs.remaining_time import RemainingTimeEstimator
from wsuic_tf.core.settings import EncoderConfig, Recipe


@dataclasses.dataclass(frozen=True)
class Job:
    directory: Path
    data: Dataset
    cache_dir: Path
    distribution: DistributionContext
    seed: int = 0
    time_estimator: RemainingTimeEstimator = dataclasses.field(
        default_factory=RemainingTimeEstimator, compare=False
    )

    @classmethod
    def open(
        cls,
        data_dir: str | Path,
        job_dir: str | Path,
        cache_dir: str | Path | None,
        precision: str,
        recipe: Recipe,
    ) -> Job:
        # A worker must join its cluster before the first TensorFlow op runs.
        distribution = DistributionContext.create(precision, recipe.xla)
        distribution.log_devices()
        data = Dataset.open(expand_path(data_dir))
        return cls(
            expand_path(job_dir),
            data,
            expand_path(cache_dir or data.directory / "cache"),
            distribution,
            recipe.seed,
        )

    @property
    def train_split(self) -> Split:
        split = self.data.split("train")
        assert split is not None
        return split

    def get_stage_directory(self, name: str) -> Path:
        return self.directory / name

    def get_feature_cache(self, encoder: EncoderConfig) -> FeatureCache:
        return FeatureCache(self.cache_dir, encoder, self.distribution)
