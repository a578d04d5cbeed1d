"""The tokenizer against worked examples, the Java original and general properties."""

import json
import shutil
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsuic_tf.core.text.tokenizer import tokenize

# Each expected value is what pycocoevalcap's tokenizer gives.
JAVA_EXAMPLES = {
    "A man's dog can't run.": "a man 's dog ca n't run",
    "They're gonna go; he cannot!": "they 're gon na go he can not",
    "The dogs' 'stop' sign isn’t “red”…": "the dogs stop sign is n't red",
    "$5, 50% off #1 w/ b&w AT&T !!": "$ 5 50 % off # 1 w / b & w at&t !!",
    "t-shirt 3.5 1,000 10:30 1/2 and/or 2.5-inch": "t-shirt 3.5 1,000 10:30 1/2 and/or 2.5-inch",
    "Mr. O'Neil of the U.S. on Main St.": "mr. o'neil of the u.s. on main st.",
    "main st.": "main st.",
    "No. 5 says no. Plan B. The end": "no. 5 says no plan b the end",
    "a dog.a cat,a bat., a cow": "a dog.a cat a bat. a cow",
    "a (big) [red] {toy} -lrb-": "a -lrb- big -rrb- -lsb- red -rsb- -lcb- toy -rcb- -lrb-",
    "rock'n'roll in the '90s, y'all": "rock 'n' roll in the '90s y' all",
    "a <unk> -- fish &amp; chips, £5 ½": "a <unk> fish & chips # 5 1/2",
    "see http://a.b/c or a@b.org :)": "see http://a.b/c or a@b.org :-rrb-",
    "Un café, naïve 😀": "un café naïve",
    "Собака бежит.": "собака бежит",
    "कुत्ता दौड़ता है": "कुत्ता दौड़ता है",
    "一只 狗 在 跑 。": "一只 狗 在 跑 。",
    "... ? -": "",
}

seeded_settings = settings(max_examples=150, derandomize=True, deadline=None)
texts = st.text() | st.text("aAbnst.,'’-/&( 5é\n")
words = st.text(st.characters(categories=["Ll", "Lo"], min_codepoint=0x400), min_size=1, max_size=8)


@pytest.mark.parametrize(("text", "expected"), JAVA_EXAMPLES.items())
def test_worked_examples(text, expected):
    assert tokenize(text) == expected.split()


@pytest.mark.skipif(shutil.which("java") is None, reason="the original tokenizer needs Java")
def test_real_captions_match_the_java_tokenizer(shared_data):
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    coco = json.loads((shared_data / "coco200" / "captions.json").read_bytes())
    flickr = (shared_data / "flickr8k" / "val.token.txt").read_text().splitlines()
    captions = [annotation["caption"] for annotation in coco["annotations"]]
    captions += [line.partition("\t")[2] for line in flickr] + list(JAVA_EXAMPLES)
    expected = PTBTokenizer().tokenize({0: [{"caption": caption} for caption in captions]})[0]
    assert [tokenize(caption) for caption in captions] == [line.split() for line in expected]


def test_joiners_and_supplementary_letters_stay_in_words():
    assert tokenize("می\u200cخواهم 𠮷野家") == ["می\u200cخواهم", "𠮷野家"]


def test_long_text_without_spaces_is_preserved():
    assert tokenize("a," * 2000) == ["a"] * 2000
    assert "".join(tokenize("x1" * 2000)) == "x1" * 2000


@seeded_settings
@given(texts)
def test_tokens_are_normalized_and_without_white_space(text):
    for token in tokenize(text):
        assert token.split() == [token]
        assert token == token.lower() == unicodedata.normalize("NFC", token)


@seeded_settings
@given(texts)
def test_composed_and_decomposed_text_agree(text):
    assert tokenize(unicodedata.normalize("NFD", text)) == tokenize(text)


@seeded_settings
@given(st.lists(texts, max_size=3), st.sampled_from(["\n", "\r\n", "\r", "\t", "\u2028", "\xa0"]))
def test_line_breaks_equal_spaces(parts, separator):
    assert tokenize(separator.join(parts)) == tokenize(" ".join(parts))


@seeded_settings
@given(st.lists(words, max_size=4))
def test_letters_of_any_script_are_preserved(sentence):
    text = " ".join(sentence)
    assert tokenize(text + ".") == unicodedata.normalize("NFC", text.lower()).split()


@seeded_settings
@given(st.lists(st.sampled_from(["A", "dog", "b", "St", "no", "Mass", "cannot"])), st.booleans())
def test_the_fast_path_agrees_with_the_rules(sentence, full_stop):
    text = " ".join(sentence) + "." * full_stop
    assert tokenize(text) == tokenize(", " + text)
