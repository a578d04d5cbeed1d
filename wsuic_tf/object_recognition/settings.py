"""Object recognition's settings. The defaults suit thousands of images on a CPU."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from wsuic_tf.core.settings import EncoderConfig, Settings, TrainingConfig, UnitInterval


class ClassifierConfig(TrainingConfig):
    """The object classifier."""

    encoder: EncoderConfig = EncoderConfig(name="timm/resnet50.a1_in1k")
    """Any encoder recognises objects. Fine-tuning needs a ResNet, and so do masks unless
    `multiple_instance` is set."""
    multiple_instance: bool = False
    """Whether the head scores each cell of the encoder's grid instead of its pooled vector."""
    batch_size: PositiveInt = 256
    max_steps: PositiveInt = 300
    save_checkpoint_steps: PositiveInt = 100
    lr: PositiveFloat = 0.04
    """The head's learning rate."""
    prior_std: PositiveFloat = 3.0
    """The standard deviation of the head's Gaussian prior on a frozen backbone; smaller regularises
    more."""
    threshold: UnitInterval | None = None
    """The probability above which an object is recognised; by default, the one with the best pooled
    F1 on held-out labels."""
    trainable_stages: int = Field(default=0, ge=0, le=4)
    """How many of the ResNet's last groups of blocks to fine-tune. With 0, the head reads cached
    features."""
    backbone_lr: PositiveFloat = 1e-4
    """The learning rate of those blocks."""
    standardise: bool = True
    """Whether fine-tuning centres and scales the head's input, as a frozen backbone always does."""
    crop_size: int = Field(default=224, ge=32)
    """The side of the random crops for fine-tuning, in pixels."""
    longest_side: int | None = Field(default=None, ge=32)
    """Images are resized to this with their aspect ratio. By default they are resized to the
    encoder's square, which allows batches."""
    cam_size: int | None = Field(default=None, ge=32)
    """The side of that square for activation maps, masks and a fine-tuned classifier's predictions;
    by default the encoder's."""
    cam_prototypes: bool = False
    """Whether a map is replaced by each cell's similarity to the mean feature of its peaks."""
    last_stride: Literal[1, 2] = 2
    """The stride of the ResNet's last group of blocks; 1 doubles the resolution of the activation
    maps."""
    cam_scales: tuple[PositiveFloat, ...] = Field(default=(1.0,), min_length=1)
    """The image scales whose activation maps are summed; they must include 1."""
    cam_mirror: bool = False
    """Whether the activation maps and boundaries are averaged with the mirrored image's."""

    @property
    def head_input(self) -> Literal["pooled", "grid"]:
        return "grid" if self.multiple_instance else "pooled"

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.multiple_instance and self.trainable_stages:
            raise ValueError("multiple_instance=true reads cached features; set trainable_stages=0")
        if 1 not in self.cam_scales:
            raise ValueError(f"cam_scales ({list(self.cam_scales)}) must include 1")
        return self


class IrnetConfig(TrainingConfig):
    """IRNet, which predicts object boundaries and displacements to object centres."""

    batch_size: PositiveInt = 8
    max_steps: PositiveInt = 400
    warmup_steps: int = Field(default=20, ge=0)
    lr: PositiveFloat = 0.01
    """The boundary head's learning rate."""
    displacement_lr: PositiveFloat = 0.01
    """The displacement head's learning rate."""
    max_images: PositiveInt | None = 800
    """How many labelled images get pixel labels for training; null for all."""
    drift_images: PositiveInt = 128
    """How many of them the mean displacement is measured on, after training."""
    conf_fg_thres: UnitInterval = 0.25
    """Activation above this is an object."""
    conf_bg_thres: UnitInterval = 0.1
    """Activation below this is background; what lies between is ignored."""
    refine: bool = True
    """Whether a CRF aligns the pixel labels with the image's edges."""
    refine_distance: PositiveFloat = 25.0
    """The spatial sigma of its bilateral kernel, in pixels."""
    refine_colour: PositiveFloat = 10.0
    """The colour sigma of that kernel, in 8-bit levels."""
    crop_size: int = Field(default=192, ge=32, multiple_of=4)
    """The side of the training crops, in pixels."""
    rescale: tuple[PositiveFloat, PositiveFloat] = (0.8, 1.2)
    """The range of random zooms before a crop."""
    paste_share: UnitInterval = 0.0
    """The share of crops in which an object gets an adjacent copy, labelled as another instance."""
    pair_radius: int = Field(default=5, ge=2)
    """Cells nearer than this form the pairs of the loss."""
    displacement_softness: NonNegativeFloat = 1.0
    """Errors below about this many cells count quadratically. IRNet's plain L1 is 0; on noisy
    pixel labels it leaves the displacements at zero."""
    boundary_width: int = Field(default=8, ge=8, multiple_of=8)
    """The boundary head's width."""
    displacement_width: int = Field(default=32, ge=32, multiple_of=32)
    """The displacement head's width."""

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.crop_size < 8 * self.pair_radius:
            raise ValueError(
                f"crop_size ({self.crop_size}) must be at least 8 times "
                f"pair_radius ({self.pair_radius})"
            )
        if self.conf_bg_thres > self.conf_fg_thres:
            raise ValueError(
                f"conf_bg_thres ({self.conf_bg_thres}) must not exceed "
                f"conf_fg_thres ({self.conf_fg_thres})"
            )
        return self


class InstancesConfig(Settings):
    """Instance masks."""

    source: Literal["irnet", "cams"] = "irnet"
    """What the masks come from. `cams` needs no IRNet, and cannot separate touching objects of one
    class."""
    basin_radius: PositiveFloat = 1.25
    """Cells whose displacement is shorter than this, in cells, are an instance's centre."""
    max_seeds: PositiveInt = 16
    """How many maps per image, one for each class and centre, the random walk may propagate."""
    walk_radius: int = Field(default=5, ge=2)
    """The radius of one step of the random walk, in cells."""
    walk_steps: PositiveInt = 64
    """The number of steps of the random walk."""
    affinity_power: PositiveFloat = 10.0
    """The exponent of the affinities; larger makes a boundary harder to cross."""
    background: UnitInterval = 0.25
    """The score that an object must exceed at a pixel."""
    per_class: bool = False
    """Whether each class is segmented separately, and scored with its probability. Otherwise the
    classes compete for each pixel, and an instance's score is its map's maximum."""
    min_area: UnitInterval = 0.01
    """The smallest instance, as a share of the image."""
    max_instances: PositiveInt = 6
    """The most instances kept for an image."""
    cached_nodes: bool = False
    """Whether a node's appearance is the mean of the cached grid under its mask. The training
    images are then segmented on that grid too, and need no second pass through the encoder. Ignored
    with `trainable_stages`."""
    node_size: PositiveInt = 3
    """Without `cached_nodes`: cells along the side of each instance's stored appearance."""
    node_channels: PositiveInt = 16
    """Its channels from each of the four feature scales."""
