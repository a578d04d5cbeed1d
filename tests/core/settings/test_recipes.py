"""Recipes, inheritance and overrides."""

import re
from pathlib import Path

import pytest

from cprc_tf.settings import CprcRecipe
from wsuic_tf import UserError
from wsuic_tf.core.settings.recipes import format_recipe_yaml, load_recipe
from wsuic_tf.settings import WsuicRecipe

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/*.yaml")))
def test_named_recipe_round_trips_through_yaml(tmp_path, name):
    recipe_class = WsuicRecipe if name.startswith("wsuic") else CprcRecipe
    recipe = load_recipe(recipe_class, name)
    (tmp_path / "config.yaml").write_text(format_recipe_yaml(recipe))
    assert load_recipe(recipe_class, tmp_path / "config.yaml") == recipe


def test_paper_recipes_use_inception_without_matching():
    wsuic = load_recipe(WsuicRecipe, None)
    others = [load_recipe(CprcRecipe, name) for name in ("cprc", "supervised")]
    assert wsuic.pairs_from == "obj2sen" and not any(recipe.use_matching for recipe in others)
    assert {recipe.encoder.name for recipe in [wsuic, *others]} == {"timm/inception_v4.tf_in1k"}


def test_overrides_apply_after_user_file_and_default_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text("obj2sen: {lr: 1e-2}\nseed: 3\n")
    recipe = load_recipe(WsuicRecipe, tmp_path / "mine.yaml", ["seed=4", "gen_lr=5e-4"])
    assert (recipe.obj2sen.lr, recipe.seed) == (0.01, 4)
    assert recipe.sentence_gan.gen_lr == recipe.im_caption_full.gen_lr == 5e-4
    assert recipe.captioner == load_recipe(WsuicRecipe, "wsuic").captioner


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (None, ["gen_rl=1"], "unknown config key 'gen_rl' in --set; did you mean gen_lr"),
        (None, ["keep_prob=2"], "bad setting captioner.keep_prob"),
        (None, ["seed"], "KEY=VALUE"),
        (None, ["architecture=aoanet"], "need architecture=lstm"),
        ("cprc", [], "a recipe for `cprc train`"),
        ("wsiuc", [], "the recipes are cprc"),
    ],
)
def test_invalid_override_raises_user_error(name, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe(WsuicRecipe, name, overrides)


def test_repeated_override_applies_at_its_last_position():
    recipe = load_recipe(CprcRecipe, None, ["lr=0.1", "warmup.lr=0.2", "lr=0.3"])
    assert recipe.warmup.lr == 0.3


def test_changing_the_encoder_drops_the_inherited_revision(tmp_path):
    path = tmp_path / "pinned.yaml"
    path.write_text("encoder: {revision: abc, name: first/model}")
    assert load_recipe(CprcRecipe, path, ["name=first/model"]).encoder.revision == "abc"
    assert load_recipe(CprcRecipe, path, ["name=second/model"]).encoder.revision is None


def build_alias_bomb(template):
    levels = [f"a{n}: &a{n} " + template % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 30)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_alias_bomb("[%s]"), "10,000 YAML nodes"),
        (build_alias_bomb("{<<: [%s]}"), "10,000 YAML nodes"),
        ("warmup: &a {lr: *a}", "10,000 YAML nodes"),
        ("#" * 100_001, "100,000 bytes"),
        ("warmup: {lr: 1}\nwarmup: {max_steps: 2}", "'warmup' twice"),
        ("seed: 2020-99-99", "not valid YAML"),
        ("inherits: [cprc, supervised]", "one `inherits`"),
    ],
    ids=["aliases", "merge_keys", "cycle", "size", "repeated_key", "date", "inherits"],
)
def test_invalid_file_raises_user_error(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(CprcRecipe, tmp_path / "mine.yaml")


def test_aliases_byte_order_mark_and_crlf_are_accepted(tmp_path):
    text = "warmup: &base {lr: 0.5}\r\ncross_entropy: {<<: *base, max_steps: 7}\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode("utf-8-sig"))
    config = load_recipe(CprcRecipe, tmp_path / "mine.yaml").cross_entropy
    assert (config.lr, config.max_steps) == (0.5, 7)
