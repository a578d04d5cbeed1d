"""Penn Treebank tokens as the COCO evaluation sees them: lower case, without punctuation.

Text is split at white space and each chunk is lexed by longest match. Chunks repeat, so their
tokens are cached. docs/evaluation.md lists where this differs from the Java tokenizer.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal

import regex

# Rules look no further ahead than this, which keeps the time linear on any text.
_MAX_TOKEN_LENGTH = 256

_LETTER = r"[\p{L}\p{M}]"
_JOINER = r"[\u200c\u200d]"  # Part of the spelling of Persian and Indic words.
_ALNUM = r"[\p{L}\p{M}\p{Nd}]"
_WORD = rf"{_LETTER}(?:{_JOINER}?{_ALNUM})*+"
_DOTTED_WORD = rf"{_WORD}(?:[.!?]{_WORD})*+"
_PART = rf"(?:[dDoOlL]['`]{_ALNUM})?{_ALNUM}++"
_COMPOUND = rf"{_PART}(?:[-_\u2010\u2011]{_PART})*+"
_SLASH_PART = r"[A-Za-z0-9]++(?:-[A-Za-z]++){0,2}"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])++\."
_CLITIC = r"'(?i:[msd]|re|ve|ll)"
_NEGATION = r"(?i:n['`]t)"
_ABBREVIATIONS = (
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri "
    "ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla "
    "penn tenn va vt wis wisc wyo inc co cos corp pty ltd plc rt bancorp dept bhd assn univ intl "
    "sys invt elec natl mfg mtg tel est ext sq jr sr bros ph.d ed.d blvd rd esq etc al seq bldg "
    "mr mrs ms dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev "
    "maj sgt cpl pvt capt st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft "
    "adj adv asst assoc ens insp mlle mme msgr sfc vs alex wm jos cie cf treas ph"
)
_CAPITALISED_ABBREVIATIONS = "Az Ark Del Ill La Mass Miss Ore Pa Tex Wash"

# The longest match wins, then the earliest rule. Text after a group named `token` counts toward
# the length and is lexed again.
_RULES = tuple(
    regex.compile(rule)
    for rule in (
        r"(?i)(?P<token>can)not|(?P<token>gon|wan)na|(?P<token>got)ta|(?P<token>lem|gim)me",
        r"(?i)(?P<token>'t)(?:is|was)",
        rf"(?P<token>{_DOTTED_WORD}){_CLITIC}",
        rf"(?P<token>[A-Za-z]*[A-MO-Za-mo-z]){_NEGATION}",
        _DOTTED_WORD,
        rf"(?P<token>{_CLITIC}|{_NEGATION})(?:[^A-Za-z]|$)",
        # Words that keep their apostrophe.
        r"(?i)'(?:n'|n$|em|till?|cause|[2-9]0s|\d\d$)|(?:dunkin|somethin|ol|[ldj])'",
        r"(?i)nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|cont'd\.",
        r"[A-HJ-XZn]['`]\p{L}{2,}+|\p{L}+[aeiouyAEIOUY]['`][aeiouA-Z]\p{L}*+",
        r"(?P<token>[yY]')\p{L}",
        # Words that keep their full stop.
        rf"(?i:{'|'.join(map(re.escape, _ABBREVIATIONS.split()))})\.",
        rf"(?:{'|'.join(_CAPITALISED_ABBREVIATIONS.split())})\.",
        rf"{_ACRONYM}|[A-Za-z]\.",
        rf"(?P<token>(?:{_DOTTED_WORD}|{_COMPOUND})\.)[,;:]",
        # Numbers and compounds.
        r"[-+]?(?:\d*+(?:[.:,]\d++)++|\d++)",
        r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}|(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
        _COMPOUND,
        rf"[A-Za-z0-9][A-Za-z0-9.,]*+(?:-(?:{_ACRONYM}|[A-Za-z0-9]++))++",
        rf"{_SLASH_PART}(?:/{_SLASH_PART}){{1,2}}",
        r"[A-Z]++(?:[+&][A-Z]++)++|[A-Z]*+\$|[cC]\+\+|[cCfF]#",
        # Addresses, tags and smileys.
        r"""(?i)https?://[^"<>|()]+[^"<>|.!?(){},-]""",
        r"""[A-Za-z0-9][^"<>|()@]*+@(?:[^"<>|().]++\.)*[^"<>|().]++""",
        rf"@[A-Za-z_][A-Za-z_0-9]*+|#{_LETTER}++|</?[A-Za-z][A-Za-z0-9_:.-]*+/?>",
        r"(?P<token>[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])(?:[^A-Za-z]|$)",
        # Punctuation and symbols.
        r"(?i)-[lr][rsc]b-|\.{3,}+|-++|[?!]++|\*++|_++|#++|@++|<<|>>|''|``",
        r"(?s).",
    )
)

_CHARACTER_REPLACEMENTS = str.maketrans(
    {
        "’": "'",
        "‘": "`",
        "\u00ad": None,  # A soft hyphen.
        "€": " $ ",
        "£": " # ",
        "¢": " cents ",
        "¼": " 1/4 ",
        "½": " 1/2 ",
        "¾": " 3/4 ",
        "⅓": " 1/3 ",
        "⅔": " 2/3 ",
    }
)
# Unicode's limit on combining marks in a row. Normalising a longer run takes quadratic time.
_EXCESS_MARKS = regex.compile(r"\p{M}{30}\K\p{M}++")
_ENTITIES = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_ENTITY = re.compile("|".join(_ENTITIES))
_BRACKETS = {"[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
# Punctuation, then what Java cannot tokenise: control characters and emoji.
_DROPPED_TOKEN = regex.compile(
    r"""[.?!,:;"“”„«»‹›…\u2010-\u2015]|\.{3,}|-{1,4}|'{1,2}|`{1,2}|"""
    r"[\p{C}\ufffd]|[\ufe00-\ufe0f]+|[^\x00-\uffff\p{L}\p{M}\p{Nd}]"
)

# Two full stops depend on the next word. An initial drops it at the end of a sentence; a label
# such as "No." keeps it before a number.
_SENTENCE_STARTERS = (
    "A|About|According|Additionally|After|An|As|At|But|Earlier|He|Her|Here|However|If|In|It|Last|"
    "Many|More|Now|Once|One|Other|Our|She|Since|So|Some|Such|That|The|Their|Then|There|These|They|"
    "This|We|What|When|While|Yet|You"
)
_FINAL_INITIAL = re.compile(
    rf"\.(?<=(?<![\w.'-])[A-Za-z]\.)(?=\s*+$|\s++(?:{_SENTENCE_STARTERS})(?!\S))"
)
_NUMBER_LABEL = re.compile(r"(?i)(?<!\S)((?:ca|figs?|prop|nos?|art|pp|op)\.)(?=\s?\d)")

_PLAIN_TEXT = re.compile(r"[a-z ]*+")
_CONTRACTION = re.compile("cannot|gonna|wanna|gotta|lemme|gimme")
_ABBREVIATION_WORDS = frozenset(f"{_ABBREVIATIONS} {_CAPITALISED_ABBREVIATIONS}".lower().split())


def tokenize_words(text: str) -> list[str]:
    """Splits a sentence into tokens. No token is empty or contains white space."""
    if text.isascii():
        body = text.lower().removesuffix(".")
        if _PLAIN_TEXT.fullmatch(body) and not _CONTRACTION.search(body):
            words = body.split()
            if not words or words[-1] not in _ABBREVIATION_WORDS:
                return words
    else:
        text = normalize_unicode(text).translate(_CHARACTER_REPLACEMENTS)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: _ENTITIES[entity[0]], text)
    tokens: list[str] = []
    # Splitting on a pattern with a group puts the labels at the odd indices.
    for index, span in enumerate(_NUMBER_LABEL.split(_FINAL_INITIAL.sub(" ", text))):
        if index % 2:
            tokens.append(span.lower())
        else:
            for chunk in span.split():
                tokens += _tokenize_chunk(chunk)
    return tokens


def normalize_unicode(text: str, form: Literal["NFC", "NFKC"] = "NFC") -> str:
    return unicodedata.normalize(form, _EXCESS_MARKS.sub("", text))


@functools.lru_cache(maxsize=1 << 16)
def _tokenize_chunk(chunk: str) -> tuple[str, ...]:
    return tuple(
        _normalize_token(token)
        for token in _lex_chunk(chunk)
        if not _DROPPED_TOKEN.fullmatch(token)
    )


def _lex_chunk(chunk: str) -> Iterator[str]:
    if chunk.isalpha() and not _CONTRACTION.fullmatch(chunk.lower()):
        yield chunk
        return
    start = 0
    while start < len(chunk):
        matches = (rule.match(chunk, start, start + _MAX_TOKEN_LENGTH) for rule in _RULES)
        longest = max(filter(None, matches), key=lambda match: match.end())
        token = longest.groupdict().get("token") or longest[0]
        yield token
        start += len(token)


def _normalize_token(token: str) -> str:
    token = _BRACKETS.get(token, token).replace("(", "-lrb-").replace(")", "-rrb-")
    return unicodedata.normalize("NFC", token.lower().replace("n`t", "n't"))
