// Text search without DOM access: word forms, prefixes and quoted phrases, in any script.
// A query may contain any word and the page is offline, so a stemmer in Python cannot match word forms.
"use strict";

// As in text/tokens.py, each character of a script without spaces is a token.
const UNSPACED = String.raw`[\p{sc=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]`;
const TOKEN_PATTERN = new RegExp(String.raw`(?=\p{L})${UNSPACED}\p{M}*|(?:(?!(?=\p{L})${UNSPACED})[\p{L}\p{M}\p{N}])+`, "gu");
// Either a quoted phrase, whose closing quote may not be typed yet, or text without spaces.
const QUOTES = `"“”„«»「」`;
const TERM_PATTERN = new RegExp(`[${QUOTES}](?<phrase>[^${QUOTES}]*)(?<closingQuote>[${QUOTES}])?|[^\\s${QUOTES}]+`, "gu");

const MIN_STEM_LENGTH = 3;
const MAX_SUFFIX_LENGTH = 3;
// Every rule that matches a word gives one candidate for its stem.
const ENGLISH_STEM_RULES = [
  [/([^s])s$/, "$1"],
  [/(s|x|z|ch|sh|o)es$/, "$1"],
  [/ie[sd]$/, "y"],
  [/(l|ea|oa|ar)ves$/, "$1f"],
  [/ives$/, "ife"],
  [/men$/, "man"],
  [/([aeiouy].*)(ed|ing)$/, "$1e"],
  [/([^aeiou])\1(ed|ing)$/, "$1"],
  [/^(?![^aeiou]*[aeiou][^aeiouwxy](?:ed|ing)$)(.*[aeiouy].*)(ed|ing)$/, "$1"], // "caring" is not a form of "car"
  ...Object.entries({ children: "child", people: "person", feet: "foot", teeth: "tooth", mice: "mouse", geese: "goose" })
    .map(([plural, singular]) => [new RegExp(`^${plural}$`), singular]),
];
const ENGLISH_FUNCTION_WORD = /^(the|of|and|with|is|are|on|at)$/;
const NON_ENGLISH_WORD = /[^\0-\x7f]|^(der|die|und|eine?|el|la|los|una?|une|les?|des?|di|il|uma?|een|het|en|ett?|yang|bir)$/;

const normalizeText = (text) => text.toLowerCase().normalize("NFC");
const tokenizeText = (text) => text.match(TOKEN_PATTERN)?.map(normalizeText) ?? [];

/** Remove accents from Latin and Greek letters, and the vowel marks and the article from an Arabic word. */
function foldWord(word) {
  return word.normalize("NFD").replace(/(?<=[\p{sc=Latin}\p{sc=Greek}\p{sc=Arabic}])\p{M}+/gu, "").replace(/^ال(?=...)/u, "");
}

function getEnglishStems(word) {
  const stems = ENGLISH_STEM_RULES.map(([pattern, replacement]) => word.replace(pattern, replacement));
  return [word, ...stems.filter((stem) => stem.length >= MIN_STEM_LENGTH)];
}

/** Return whether two words differ only in a suffix that is short relative to their common prefix. */
function differOnlyInSuffix(left, right) {
  let prefixLength = 0;
  while (prefixLength < left.length && left[prefixLength] === right[prefixLength]) prefixLength++;
  const suffixLength = Math.max(left.length, right.length) - prefixLength;
  return suffixLength <= Math.min(prefixLength - MIN_STEM_LENGTH + 1, MAX_SUFFIX_LENGTH);
}

/** The tokenized texts of one field of the cards. `getTexts` returns a card's texts in that field. */
class SearchIndex {
  constructor(cards, getTexts) {
    this.tokensByCard = new Map(cards.map((card) => [card, getTexts(card).map(tokenizeText)]));
    const counts = new Map();
    for (const word of [...this.tokensByCard.values()].flat(2)) counts.set(word, (counts.get(word) ?? 0) + 1);
    const countMatches = (pattern) => [...counts].reduce((sum, [word, count]) => sum + pattern.test(word) * count, 0);
    this.isEnglish = countMatches(ENGLISH_FUNCTION_WORD) >= countMatches(NON_ENGLISH_WORD);
    this.vocabulary = [...counts.keys()]
      .sort((left, right) => counts.get(right) - counts.get(left) || left.localeCompare(right, "en"))
      .map((word) => ({ word, foldedWord: foldWord(word) }));
  }

  /** Return a predicate that accepts the forms of `foldedWord`. */
  createFormMatcher(foldedWord) {
    if (/\p{N}/u.test(foldedWord)) return (candidate) => candidate === foldedWord;
    if (this.isEnglish && /^[a-z]+$/.test(foldedWord)) {
      const stems = getEnglishStems(foldedWord);
      return (candidate) => candidate[0] === foldedWord[0] && getEnglishStems(candidate).some((stem) => stems.includes(stem));
    }
    return (candidate) => candidate === foldedWord || differOnlyInSuffix(candidate, foldedWord);
  }

  /** Match the forms of `queryWord`, so that "car" does not match "carrying", or its completions if it has none. */
  expandWord(queryWord) {
    const foldedQuery = foldWord(queryWord);
    const selectWords = (predicate) => this.vocabulary.filter(({ foldedWord }) => predicate(foldedWord)).map(({ word }) => word);
    const forms = selectWords(this.createFormMatcher(foldedQuery));
    const completions = selectWords((candidate) => candidate.startsWith(foldedQuery));
    return forms.length ? { words: forms, skippedWords: completions } : { words: completions, skippedWords: [] };
  }

  /** Return the terms of `query`. A term has one set of accepted words for each of its consecutive tokens. */
  parseQuery(query) {
    const terms = [];
    for (const { 0: text, groups } of query.matchAll(TERM_PATTERN)) {
      const expansions = tokenizeText(text).map((word) =>
        groups.closingQuote || new RegExp(UNSPACED, "u").test(word) ? { words: [word], skippedWords: [] } : this.expandWord(word),
      );
      if (!expansions.length) continue;
      const isPhrase = expansions.length > 1;
      terms.push({
        wordSets: expansions.map(({ words }) => new Set(words)),
        labels: isPhrase ? [`"${(groups.phrase ?? text).trim()}"`] : expansions[0].words,
        skippedWords: isPhrase ? [] : expansions[0].skippedWords,
      });
    }
    return terms;
  }

  hasAllTerms(card, terms) {
    return terms.every((term) => this.tokensByCard.get(card).some((tokens) => findTermIndices(tokens, term).length));
  }
}

/** Return the indices in `tokens` at which `term` starts. */
function findTermIndices(tokens, { wordSets }) {
  return [...tokens.keys()].filter((start) => wordSets.every((words, offset) => words.has(tokens[start + offset])));
}

/** Return the [start, end] character offsets of each occurrence of one of `terms` in `text`. */
function findTermRanges(text, terms) {
  const matches = [...text.matchAll(TOKEN_PATTERN)];
  const tokens = tokenizeText(text);
  return terms.flatMap((term) =>
    findTermIndices(tokens, term).map((start) => {
      const lastMatch = matches[start + term.wordSets.length - 1];
      return [matches[start].index, lastMatch.index + lastMatch[0].length];
    }),
  );
}

/** Return the offsets of the first occurrence in `text` of each of `substrings`, which are normalized. */
function findSubstringRanges(text, substrings) {
  const normalizedText = normalizeText(text);
  return substrings
    .filter((substring) => normalizedText.includes(substring))
    .map((substring) => [normalizedText.indexOf(substring), normalizedText.indexOf(substring) + substring.length]);
}
