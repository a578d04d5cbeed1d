"""Label classes, the phrases that name them, and the implications between classes."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from wsuic_tf.core.text import english, inflections
from wsuic_tf.core.text.tokenizer import tokenize
from wsuic_tf.core.text.vocabulary import SPECIALS, Vocabulary

type Kind = Literal["nouns", "verbs", "words"]
"""Selects the inflections that match: plurals, verb forms, or both."""
type _Lemmas = tuple[str, ...]
_MAX_INFLECTIONS = 256
_QUALIFIER = re.compile(r"(?<=\S)\s*[(\uff08][^()\uff08\uff09]*[)\uff09]")


class Concepts:
    def __init__(
        self,
        names: Sequence[str],
        phrases: np.ndarray,
        phrase_classes: np.ndarray,
        covers: np.ndarray,
    ) -> None:
        self.names = tuple(names)
        self.phrases = phrases
        """int32 [P, L], padded with 0: every inflection and alias in the vocabulary."""
        self.phrase_classes = phrase_classes
        """bool [P, C]: the classes that each phrase names."""
        self.covers = covers
        """bool [C, C]: `covers[a, b]` is true if class a implies class b."""

    @classmethod
    def from_names(
        cls,
        names: Sequence[str],
        vocabulary: Vocabulary,
        aliases: Iterable[Sequence[str]] = (),
        groups: Iterable[Sequence[str]] = (),
        kind: Kind = "nouns",
        language: str = "en",
        use_builtin_lists: bool = True,
    ) -> Concepts:
        """Each entry of `aliases` lists synonyms; each entry of `groups` is a hypernym followed by
        its hyponyms. For English, `use_builtin_lists` extends both with those of `english`."""
        encoder = _PhraseEncoder(vocabulary, kind, language)
        use_builtin_lists &= language == "en"
        if use_builtin_lists:
            aliases = [
                *aliases,
                *(english.RELATION_ALIASES if kind == "verbs" else english.ALIASES),
            ]
            groups = [*groups, *(() if kind == "verbs" else english.GROUPS)]
        short_names = english.SHORT_NAMES if use_builtin_lists else {}
        hierarchy = _ClassHierarchy(names, encoder.lemmatize_name, aliases, groups, short_names)
        classes = {
            phrase: class_indices
            for name, class_indices in hierarchy.map_names_to_classes().items()
            for phrase in encoder.encode_inflections(name)
        }
        return cls._from_lists(names, sorted(classes.items()), hierarchy.list_covered_classes())

    @classmethod
    def from_sentences(
        cls,
        token_rows: Iterable[Sequence[int]],
        vocabulary: Vocabulary,
        count: int,
        language: str = "en",
    ) -> Concepts:
        """The `count` most frequent content words, each named by its most frequent form."""
        tokens = Counter(itertools.chain.from_iterable(np.asarray(r).tolist() for r in token_rows))
        encoder = _PhraseEncoder(vocabulary, "words", language)
        totals: Counter[_Lemmas] = Counter()
        names: dict[_Lemmas, str] = {}
        for token in sorted(tokens, key=lambda token: (-tokens[token], token)):
            word = vocabulary.words[token]
            if word[0].isalpha() and "'" not in word and word not in english.FUNCTION_WORDS:
                name = encoder.lemmatize_name(word)
                totals[name] += tokens[token]
                names.setdefault(name, word)
        frequent_names = [names[name] for name, _ in totals.most_common(count)]
        return cls.from_names(frequent_names, vocabulary, kind="words", language=language)

    @classmethod
    def from_parts(cls, parts: Sequence[Concepts]) -> Concepts:
        """The classes of all `parts`, in order."""
        names: list[str] = []
        phrases: dict[tuple[int, ...], list[int]] = defaultdict(list)
        covered = []
        for part in (part.to_json() for part in parts):
            for tokens, classes in part["phrases"]:
                phrases[tuple(tokens)] += [len(names) + index for index in classes]
            covered += [[len(names) + index for index in row] for row in part["covers"]]
            names += part["names"]
        return cls._from_lists(names, list(phrases.items()), covered)

    @classmethod
    def _from_lists(
        cls,
        names: Sequence[str],
        phrases: Sequence[tuple[Sequence[int], Iterable[int]]],
        covered: Sequence[Iterable[int]],
    ) -> Concepts:
        length = max((len(tokens) for tokens, _ in phrases), default=1)
        padded = np.zeros((len(phrases), length), np.int32)
        phrase_classes = np.zeros((len(phrases), len(names)), bool)
        for row, (tokens, classes) in enumerate(phrases):
            padded[row, : len(tokens)] = tokens
            phrase_classes[row, list(classes)] = True
        covers = np.eye(len(names), dtype=bool)
        for row, classes in enumerate(covered):
            covers[row, list(classes)] = True
        return cls(names, padded, phrase_classes, covers)

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Concepts:
        return cls._from_lists(value["names"], value["phrases"], value["covers"])

    def to_json(self) -> dict[str, Any]:
        return {
            "names": list(self.names),
            "phrases": [
                [tokens[tokens > 0].tolist(), np.flatnonzero(classes).tolist()]
                for tokens, classes in zip(self.phrases, self.phrase_classes, strict=True)
            ],
            "covers": [np.flatnonzero(row).tolist() for row in self.covers],
        }

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _trie(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sorted edges (node << 32 | token), the node each leads to, and each node's phrase."""
        children: dict[int, int] = {}
        ends = {}
        for row, tokens in enumerate(self.phrases.tolist()):
            node = 0
            for token in filter(None, tokens):
                node = children.setdefault(node << 32 | token, len(children) + 1)
            ends[node] = row
        edges = [*sorted(children), np.iinfo(np.int64).max]
        targets = [children.get(edge, 0) for edge in edges]
        phrases = [ends.get(node, -1) for node in range(len(children) + 1)]
        return np.array(edges), np.array(targets), np.array(phrases)

    def find_mentions(self, tokens: np.ndarray) -> np.ndarray:
        """bool [B, C] from tokens [B, T]. A phrase inside a longer one does not count."""
        padded = np.pad(np.asarray(tokens, np.int64), [(0, 0), (0, 1)])
        starts, phrases = self.find_phrases(padded.ravel())
        matches, classes = np.divmod(
            np.flatnonzero(self.phrase_classes[phrases]), max(len(self), 1)
        )
        mentions = np.zeros((len(padded), len(self)), bool)
        mentions[starts[matches] // padded.shape[1], classes] = True
        return mentions

    def find_phrases(self, flat_tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start index and the row of `phrases` of each outermost match.

        `flat` is int64 [total]: concatenated sentences, each followed by at least one 0.
        """
        edges, targets, node_phrases = self._trie
        phrases, ends = np.full(flat_tokens.size, -1), np.zeros(flat_tokens.size, np.int64)
        starts = np.flatnonzero(flat_tokens)
        nodes = np.zeros_like(starts)
        for offset in range(self.phrases.shape[1]):
            query_edges = nodes << 32 | flat_tokens[starts + offset]
            edge_indices = np.searchsorted(edges, query_edges)
            has_edge = edges[edge_indices] == query_edges
            starts, nodes = starts[has_edge], targets[edge_indices[has_edge]]
            is_terminal = node_phrases[nodes] >= 0
            phrases[starts[is_terminal]] = node_phrases[nodes[is_terminal]]
            ends[starts[is_terminal]] = starts[is_terminal] + offset + 1
        outermost = np.flatnonzero(np.diff(np.maximum.accumulate(ends), prepend=0))
        return outermost, phrases[outermost]


class _PhraseEncoder:
    """Lemmatizes names, and encodes their inflections as token ids."""

    def __init__(self, vocabulary: Vocabulary, kind: Kind, language: str) -> None:
        self._lemmatize_word: Callable[[str], str] = functools.partial(
            inflections.get_lemma, language=language
        )
        if language == "en":
            self._lemmatize_word = {
                "nouns": inflections.get_singular,
                "verbs": inflections.get_infinitive,
                "words": inflections.get_content_lemma,
            }[kind]
        self._plural_only = english.PLURAL_ONLY if language == "en" else frozenset()
        self._vocabulary = vocabulary
        self._forms: dict[str, list[int]] = defaultdict(list)
        for token, word in enumerate(vocabulary.words[len(SPECIALS) :], len(SPECIALS)):
            self._forms[self._lemmatize_word(word)].append(token)

    def lemmatize_name(self, name: str) -> _Lemmas:
        """Returns the lemma of each token, without qualifiers: "Bats (animal)" is ("bat",)."""
        words = tokenize(_QUALIFIER.sub("", name), self._vocabulary.unit)
        if len(words) == 1 and words[0] in self._plural_only:
            return (words[0],)
        return tuple(map(self._lemmatize_word, words))

    def encode_inflections(self, name: _Lemmas) -> list[tuple[int, ...]]:
        words, ids = self._vocabulary.words, self._vocabulary.ids
        if len(name) != 1:  # "glasses" is a plural only inside a phrase: "wine glasses".
            combinations = itertools.product(*(self._forms.get(word, ()) for word in name))
            return list(filter(None, itertools.islice(combinations, _MAX_INFLECTIONS)))
        if name[0] in self._plural_only:
            return [(ids[name[0]],)] if name[0] in ids else []
        return [
            (form,) for form in self._forms.get(name[0], ()) if words[form] not in self._plural_only
        ]


class _ClassHierarchy:
    """Resolves names to class indices, directly or through aliases and groups."""

    def __init__(
        self,
        names: Sequence[str],
        lemmatize: Callable[[str], _Lemmas],
        aliases: Iterable[Sequence[str]],
        groups: Iterable[Sequence[str]],
        short_names: Mapping[str, str],
    ) -> None:
        self._names = list(map(lemmatize, names))
        classes_by_name: dict[_Lemmas, set[int]] = defaultdict(set)
        for class_index, name in enumerate(self._names):
            classes_by_name[name].add(class_index)
        self._synonyms: dict[_Lemmas, set[_Lemmas]] = defaultdict(set)
        for entry in aliases:
            lemmas = set(map(lemmatize, entry))
            for name in lemmas:
                self._synonyms[name] |= lemmas
        self._hypernyms: dict[_Lemmas, set[_Lemmas]] = defaultdict(set)
        for hypernym, *members in groups:
            for member in members:
                for name in self._get_synonyms(lemmatize(member)):
                    self._hypernyms[name].add(lemmatize(hypernym))
        self._classes = {
            name: {
                class_index
                for alias in self._get_synonyms(name)
                for class_index in classes_by_name.get(alias, ())
            }
            for name in [*classes_by_name, *self._synonyms]
        }
        for long, short in short_names.items():
            if lemmatize(long) in classes_by_name and not self._classes.get(lemmatize(short)):
                for name in self._get_synonyms(lemmatize(short)):
                    self._classes[name] = classes_by_name[lemmatize(long)]

    def _get_synonyms(self, name: _Lemmas) -> set[_Lemmas]:
        return self._synonyms.get(name) or {name}

    def _list_ancestor_classes(self, name: _Lemmas) -> list[set[int]]:
        """Returns the classes at each level, from `name` up through its hypernyms."""
        levels, level, seen = [], {name}, {name}
        while level:
            levels.append(
                {class_index for member in level for class_index in self._classes.get(member, ())}
            )
            level = {
                hypernym for member in level for hypernym in self._hypernyms.get(member, ())
            } - seen
            seen |= level
        return levels

    def map_names_to_classes(self) -> dict[_Lemmas, set[int]]:
        """A name that is not a class maps to its nearest hypernym that is: "puppy" to dog."""
        return {
            name: classes
            for name in [*self._classes, *self._hypernyms]
            if (classes := next(filter(None, self._list_ancestor_classes(name)), None))
        }

    def list_covered_classes(self) -> list[set[int]]:
        return [set().union(*self._list_ancestor_classes(name)) for name in self._names]
