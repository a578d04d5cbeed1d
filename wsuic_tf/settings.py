"""The settings of a WS-UIC job. Importing this does not import TensorFlow."""

from typing import Literal, Self

from pydantic import model_validator

from wsuic_tf.core.settings import CrossEntropyConfig, Recipe
from wsuic_tf.object_recognition.settings import ClassifierConfig, InstancesConfig, IrnetConfig
from wsuic_tf.relation_recognition.settings import RelationsConfig
from wsuic_tf.unpaired_captioning.settings import (
    AdversarialConfig,
    ConceptsConfig,
    ConceptTeacherConfig,
    FullConfig,
    ImagenetConfig,
    ImCaptionConfig,
    Obj2senConfig,
    PseudoPairsConfig,
    TextConfig,
)


class WsuicRecipe(Recipe):
    """WS-UIC."""

    method: Literal["wsuic"] = "wsuic"
    """The command that the recipe is for."""
    pairs_from: Literal["obj2sen", "matching"] = "obj2sen"
    """Where `im_caption` gets its captions."""
    use_relations: bool = True
    """Whether the `relations` stage runs, if the data has relation labels."""
    use_imagenet_concepts: bool = False
    """Whether matching by concepts also uses the words of ImageNet's classes."""
    use_matching: bool = False
    """With `obj2sen`: matched sentences replace the pseudo captions as the references of `w_cider`,
    the teacher and the checkpoint choice."""
    use_teacher: bool = False
    """Self-training learns beams reranked by consensus, instead of the captioner's own captions."""
    use_self_training: bool = True
    """Whether the `self_training` stage runs."""
    classifier: ClassifierConfig = ClassifierConfig()
    irnet: IrnetConfig = IrnetConfig()
    instances: InstancesConfig = InstancesConfig()
    relations: RelationsConfig = RelationsConfig()
    concepts: ConceptsConfig = ConceptsConfig()
    imagenet_concepts: ImagenetConfig = ImagenetConfig()
    obj2sen: Obj2senConfig = Obj2senConfig()
    pseudo_pairs: PseudoPairsConfig = PseudoPairsConfig()
    im_caption: ImCaptionConfig = ImCaptionConfig()
    sentence_ae: TextConfig = TextConfig()
    sentence_gan: AdversarialConfig = AdversarialConfig()
    im_caption_full: FullConfig = FullConfig()
    teacher: ConceptTeacherConfig = ConceptTeacherConfig()
    self_training: CrossEntropyConfig = CrossEntropyConfig()

    @property
    def needs_labels(self) -> bool:
        return self.pairs_from == "obj2sen" or self.matching.by == "concepts"

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        uses_latent_space = self.pairs_from == "obj2sen" or self.im_caption_full.adversarial
        if uses_latent_space and self.captioner.architecture != "lstm":
            raise ValueError(
                "obj2sen and the discriminator need architecture=lstm; for another, set "
                "pairs_from=matching, and w_adv, w_mse and w_sentence to 0"
            )
        return self
