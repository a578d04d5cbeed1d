"""`num_captions`, `max_length`, `banned_words` and `raw_text`, in each interface."""

import json
import types

import numpy as np
import pytest
import tensorflow as tf

from tests.core.serving.models import write_job
from tests.core.serving.servers import Servable
from wsuic_tf.core.captioners.decoding import Decoder, beam_search
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.serving.banned_words import encode_banned_words
from wsuic_tf.core.serving.export import export
from wsuic_tf.core.serving.inference import load
from wsuic_tf.core.serving.inputs import stack_regions
from wsuic_tf.core.serving.search import search_captions
from wsuic_tf.core.serving.search_settings import SearchSettings
from wsuic_tf.core.text.style import TextStyle
from wsuic_tf.core.text.vocabulary import Vocabulary

BIGRAMS = {
    "<S>": {"a": 1.0},
    "a": {"hot": 0.6, "cat": 0.39, "</S>": 0.01},
    "hot": {"dog": 0.7, "pie": 0.299, "</S>": 0.001},
    "dog": {"on": 0.9, "</S>": 0.1},
    "cat": {"on": 0.99, "</S>": 0.01},
    "pie": {"on": 0.99, "</S>": 0.01},
    "on": {"grass": 0.8, "</S>": 0.2},
    "grass": {"</S>": 1.0},
}
VOCABULARY = Vocabulary(list(BIGRAMS)[1:])


def search_table(**options):
    """Returns the captions of a bigram model with their probabilities."""
    table = np.full([len(VOCABULARY)] * 2, -1e9, np.float32)
    for word, followers in BIGRAMS.items():
        for follower, probability in followers.items():
            table[VOCABULARY.ids[word], VOCABULARY.ids[follower]] = np.log(probability)
    decoder = Decoder(
        1,
        len(VOCABULARY),
        lambda count, _: tf.zeros([count]),
        lambda tokens, _, state, bias: (tf.gather(table, tokens) + bias, state),
    )
    model = types.SimpleNamespace(
        vocabulary=VOCABULARY,
        decoding=types.SimpleNamespace(max_caption_length=8),
        create_decoder=lambda _: decoder,
        search_beams=beam_search,
        rank_beams=lambda _, beams: beams,
    )
    settings = SearchSettings.from_options(CaptionOptions.create(**options), 2, VOCABULARY)
    (tokens,), (scores,) = search_captions(model, {}, settings)
    results = zip(map(VOCABULARY.decode, tokens.numpy()), np.exp(scores), strict=True)
    return [(text, round(float(probability), 4)) for text, probability in results if text]


def test_several_captions_are_ranked_and_widen_the_beam():
    assert search_table(num_captions=3) == [
        ("a cat on grass", 0.3089),
        ("a hot dog on grass", 0.3024),
        ("a hot pie on grass", 0.1421),
    ]
    captions = search_table(num_captions=32)
    assert len(captions) == len(set(captions)) == 11  # All that have a probability.


def test_cut_caption_ends_at_a_complete_phrase():
    # "a hot dog on" and "a cat on" are likelier to end, but stop at a function word.
    assert search_table(max_length=3, banned_words="cat", beam_size=1) == [("a hot dog", 0.042)]
    assert search_table(max_length=4, banned_words="cat", beam_size=1) == [("a hot dog", 0.042)]
    assert search_table(max_length=5, banned_words="cat", beam_size=1) == [
        ("a hot dog on grass", 0.3024)
    ]
    assert search_table(max_length=2, num_captions=2) == [("a cat", 0.0039), ("a hot", 0.0006)]
    assert search_table(max_length=1, num_captions=2) == [("a", 0.01)]
    assert search_table(max_length=30, num_captions=3) == search_table(num_captions=3)


@pytest.mark.parametrize(
    ("banned_words", "expected"),
    [
        ("CAT", "a hot dog on grass"),
        (" Cat, hot  Dog,unicorn,", "a hot pie on grass"),
        (["cat", "a dog"], "a hot dog on grass"),
    ],
)
def test_banned_words_and_phrases_are_avoided(banned_words, expected):
    assert search_table(banned_words=banned_words)[0][0] == expected


def test_ban_covers_compounds_case_folding_and_unspaced_words():
    def list_bans(words, vocabulary):
        rows = encode_banned_words(
            CaptionOptions.create(banned_words=words).banned_words, vocabulary
        )
        return set(map(vocabulary.decode, rows))

    vocabulary = Vocabulary(["dog", "hot", "hot-dog", "dogs", "straße"])
    assert list_bans("Dog,STRASSE", vocabulary) == {"dog", "hot-dog", "straße"}
    assert list_bans("hot dog", vocabulary) == {"hot dog", "hot-dog"}
    assert list_bans("男人，狗", Vocabulary("男女人狗", "characters")) == {"男人", "狗"}
    with pytest.raises(UserError, match="every word"):
        list_bans("dog", Vocabulary(["dog"]))


@pytest.mark.parametrize(
    "options", [{"num_captions": 0}, {"num_captions": 65}, {"max_length": 0}, {"banned_words": "!"}]
)
def test_invalid_option_is_named(region_model, regions, options):
    with pytest.raises(UserError, match=f"^{next(iter(options))}="):
        region_model.caption(regions, **options)


def test_job_export_and_server_agree_under_controls(tmp_path, regions):
    style = TextStyle(capitalizes_first=True, final_punctuation=".")
    job = write_job(tmp_path, "lstm", style=style)
    controls = {"num_captions": 4, "max_length": 3, "banned_words": ["DOG", "кот"]}
    model = load(job, "float32")
    expected, raw = (model.caption(regions, raw_text=flag, **controls) for flag in (False, True))
    for captions, raw_captions in zip(expected, raw, strict=True):
        assert len(set(captions)) == 4
        assert [text.lower() for text in captions] == [f"{text}." for text in raw_captions]
        for tokens in map(model.vocabulary.encode, raw_captions):
            assert len(tokens) <= 3 and not {*tokens} & {*model.vocabulary.encode("dog кот")}

    version = export(job, tmp_path / "export", **controls)
    served = Servable(version.parent).run({"features": stack_regions(regions)})
    assert [[text.decode() for text in row] for row in served["captions"]] == expected
    exported = load(version)
    assert exported.caption(regions) == [captions[0] for captions in expected]
    assert exported.caption(regions, num_captions=4, raw_text=True) == raw
    assert "狗" in str(expected)
    assert not {"狗", "dog"} & set(
        exported.caption(regions[0], banned_words="狗", raw_text=True).split()
    )
    description = model.describe_outputs(CaptionOptions.create(**controls))
    assert exported.describe_outputs(CaptionOptions()) == description
    assert served["model_version"][0].decode() == description.model_version


def test_format1_export_gives_raw_text_and_refuses_controls(format1_directory):
    photo = min((format1_directory / "scenes/val").iterdir())
    expected = json.loads((format1_directory / "expected.json").read_bytes())["export"]["captions"]
    exported = load(format1_directory / "export")
    assert exported.caption(photo, raw_text=True) == expected[0]
    assert exported.describe_outputs(CaptionOptions()).model_version.startswith("m")
    with pytest.raises(UserError, match="without max_length; export the model again"):
        exported.caption(photo, max_length=3)


def test_subcommand_lists_several_captions(run_caption, model, photos, captions, tmp_path):
    ((_, *printed),) = run_caption(photos[0], num_captions=3)
    assert printed[0] == captions[0] and len(set(printed)) == 3
    for _ in range(2):  # The file is recognised as an earlier output.
        run_caption(photos[0], num_captions=3, embeddings=True, output=tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_bytes())
    assert (result["caption"], result["captions"]) == (captions[0], printed)
    assert result["embedding"] == pytest.approx(
        next(model.predict(photos)).embedding, rel=1e-3, abs=1e-5
    )
