"""Find all candidate matches between the words of a reference and the words of a caption."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from guidecap.scoring.meteor.thesaurus import Thesaurus

EXACT, STEM, SYNONYM, PARAPHRASE = MATCH_KINDS = range(4)

MAX_PHRASE_LENGTH = 7  # in words, in the paraphrase table
# A phrase with more occurrences in a sentence is matched only at the nearest ones. Real text needs hundreds
# of words to reach the limit. Without it, two long sentences would take quadratic time.
MAX_OCCURRENCES = 64


class Match(NamedTuple):
    kind: int
    reference_start: int
    reference_length: int
    caption_start: int
    caption_length: int


class Sentence:
    """Normalized words, with the lookup tables that matching needs."""

    def __init__(self, words: list[str], thesaurus: Thesaurus) -> None:
        self.words = words
        self.is_function_word = [word in thesaurus.function_words for word in words]
        self.positions_by_phrase: dict[str, list[int]] = {}
        self.paraphrases: list[tuple[int, int, frozenset[str]]] = []  # start, length, paraphrases
        for start in range(len(words)):
            phrase = ""
            is_table_prefix = True
            for length, word in enumerate(words[start : start + MAX_PHRASE_LENGTH], 1):
                phrase = f"{phrase} {word}" if phrase else word
                self.positions_by_phrase.setdefault(phrase, []).append(start)
                if is_table_prefix:
                    paraphrases = thesaurus.get_paraphrases(phrase)
                    if paraphrases:
                        self.paraphrases.append((start, length, paraphrases))
                    is_table_prefix = paraphrases is not None
        self.phrases = frozenset(self.positions_by_phrase)

    def find_nearest_positions(self, phrase: str, position: int) -> list[int]:
        """Return up to `MAX_OCCURRENCES` start positions of `phrase`, centered on `position`."""
        positions = self.positions_by_phrase[phrase]
        if len(positions) <= MAX_OCCURRENCES:
            return positions
        start = max(bisect_left(positions, position) - MAX_OCCURRENCES // 2, 0)
        start = min(start, len(positions) - MAX_OCCURRENCES)
        return positions[start : start + MAX_OCCURRENCES]


class Matcher:
    """Matches one caption against each of its references."""

    def __init__(self, caption: Sentence, thesaurus: Thesaurus) -> None:
        self._caption = caption
        self._thesaurus = thesaurus
        self._words_by_stem: dict[str, set[str]] = defaultdict(set)
        self._words_by_synset: dict[str, set[str]] = defaultdict(set)
        for word in set(caption.words):
            self._words_by_stem[thesaurus.get_stem(word)].add(word)
            for synset in thesaurus.get_synsets(word):
                self._words_by_synset[synset].add(word)
        self._synsets = frozenset(self._words_by_synset)

    def find_matches(self, reference: Sentence) -> list[list[Match]]:
        """Return the matches starting at each word of `reference`. Order breaks ties, as in the jar."""
        caption = self._caption
        if caption.words == reference.words:
            return [[Match(EXACT, position, 1, position, 1)] for position in range(len(caption.words))]

        matches = [self._find_word_matches(word, position) for position, word in enumerate(reference.words)]
        for start, length, caption_start, caption_length in _find_paraphrase_spans(reference, caption):
            matches[start].append(Match(PARAPHRASE, start, length, caption_start, caption_length))
        for caption_start, caption_length, start, length in _find_paraphrase_spans(caption, reference):
            matches[start].append(Match(PARAPHRASE, start, length, caption_start, caption_length))
        return matches

    def _find_word_matches(self, word: str, position: int) -> list[Match]:
        """Return the exact, stem and synonym matches of the reference's `word` at `position`."""
        find_positions = self._caption.find_nearest_positions
        matches = []
        if word in self._caption.positions_by_phrase:
            matches = [Match(EXACT, position, 1, start, 1) for start in find_positions(word, position)]
        same_stem_words = self._words_by_stem.get(self._thesaurus.get_stem(word), ())
        shared_synsets = self._synsets & self._thesaurus.get_synsets(word)
        synonyms = {synonym for synset in shared_synsets for synonym in self._words_by_synset[synset]}
        for kind, related_words in (STEM, same_stem_words), (SYNONYM, synonyms):
            if related_words:
                caption_starts = [
                    start
                    for related_word in related_words
                    if related_word != word
                    for start in find_positions(related_word, position)
                ]
                matches += [Match(kind, position, 1, start, 1) for start in sorted(caption_starts)]
        return matches


def _find_paraphrase_spans(source: Sentence, target: Sentence) -> list[tuple[int, int, int, int]]:
    """Return the start and length in `source`, then in `target`, of each pair. The table is asymmetric."""
    return [
        (source_start, source_length, target_start, phrase.count(" ") + 1)
        for source_start, source_length, paraphrases in source.paraphrases
        if not paraphrases.isdisjoint(target.phrases)
        for phrase in sorted(paraphrases & target.phrases)
        for target_start in target.find_nearest_positions(phrase, source_start)
    ]
