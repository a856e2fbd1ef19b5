"""coco-caption's tokenizer: Stanford's PTBTokenizer 3.4.1, lowercased and without some punctuation.

At each position the rule with the longest match applies, and the first such rule in a tie. A match includes
its trailing context, so `dog's` matches the rule for a word before a clitic. Irregular results reproduce
those of the Java tool.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache

MAX_MATCH_LENGTH = 250  # the maximum characters that a rule reads, so that time is linear for any text

# Brackets are not listed: coco-caption drops `-LRB-`, which never occurs in lowercased text.
DROPPED_TOKENS = {"", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"}
CONTRACTIONS = {"cannot", "gonna", "wanna", "gotta", "lemme", "gimme"}  # split after three letters
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
REPLACEMENTS = {
    **BRACKETS,
    **{"€": "$", "¤": "$", "₠": "$", "\x80": "$", "£": "#", "¢": "cents"},
    **{"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"},
    **{"&amp;": "&", "&lt;": "<", "&gt;": ">"},
}

# Abbreviations that keep their period, grouped by context. Some may also end a sentence.
TITLE_ABBREVIATIONS = (
    "adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs elec ens "
    "ft gen gov govs hon insp invt jos lieut lt maj messrs mfg mlle mme mr mrs ms msgr mt mtg natl pfc ph "
    "pres prof profs pvt rep reps rev sen sens sfc sgt spc st ste supt supts treas vs wm"
)
FINAL_ABBREVIATIONS = (
    "al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec esq est etc "
    "ext feb fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo mon mont neb nev nov "
    "oct okla penn plc pte ptes pty ptys rd rt sep sept seq sq sr sys tel tenn thu thurs tue tues univ va vt "
    r"wed wis wisc wyo ph\.d ed\.d"
)
STATE_ABBREVIATIONS = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"
NUMBER_ABBREVIATIONS = "art ca fig figs no nos op pp prop"
# Before one of these, or at the end of a caption, the period in `B.` ends a sentence and is dropped.
SENTENCE_STARTERS = (
    "A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More "
    r"Mr\. Ms\. Now Once One Other Our She Since So Some Such That The Their Then There These They This We "
    "What When While Yet You"
)
FILE_EXTENSIONS = (
    "bat bmp cgi class cpp dll docx doc exe gif gz html htm jar java jpeg jpg mov mp3 pdf php pl png ppt ps "
    "py sql tar txt wav xml zip c h x"
)

NON_LETTERS = r"_²³¹¼-¾\u2070-\u209f\u2150-\u218f\u2460-\u27ff\U00010000-\U0010ffff"  # but `\w` matches them
MARKS = (
    r"\xad\u02c2-\u036f\u0483-\u0487\u0591-\u05bd\u064b-\u065e\u0900-\u0963\u0981-\u0d4c\u0e31-\u0e3a"
    r"\u0e47-\u0e4e"
)
SYMBOLS = (
    r"!-~\x80¡-¿×÷\u037e\u0387\u0589\u05be\u060c\u061b\u061f\u06d4\u0964\u0965\u0e3f\u2016-\u2023\u2030-\u2038"  # noqa: RUF001
    r"\u203b\u203e-\u2042\u2044\u2070-\u208e₠₤€\u2100-\u214f\u2153-\u215e\u2190-\u2bff\u3001\u3002\u30fb"
    r"\uff01-\uff65\uffe0\uffe1\uffe5\uffe6"
)

PLAIN_WORDS = re.compile(r"(?:[A-Za-z]++,?+ ++)*+")


def tokenize_ptb(text: str) -> list[str]:
    """Return the tokens of `text`. Line breaks are spaces. A token such as `1 1/2` has a no-break space."""
    valid_text = text.encode(errors="ignore").decode()  # JSON can contain an unpaired surrogate
    text = " ".join(valid_text.split()) + " "
    tokens: list[str] = []
    position = 0
    while position < len(text):
        plain_match = PLAIN_WORDS.match(text, position)
        if plain_match and plain_match[0]:
            words = plain_match[0].lower().replace(",", "").split()
            tokens += words if CONTRACTIONS.isdisjoint(words) else _split_contractions(words)
            position = plain_match.end()
        elif text[position] == " ":
            position += 1
        else:
            token, length = _read_first_token(text[position : position + MAX_MATCH_LENGTH])
            if token not in DROPPED_TOKENS:
                tokens.append(token)
            position += length
    return tokens


def _split_contractions(words: list[str]) -> list[str]:
    tokens = []
    for word in words:
        tokens += [word[:3], word[3:]] if word in CONTRACTIONS else [word]
    return tokens


@lru_cache(maxsize=20_000)
def _read_first_token(text: str) -> tuple[str, int]:
    """Return the normalized first token of `text`, and the number of characters that it consumes."""
    matches = ((match, rewrite) for pattern, rewrite in _compile_rules() if (match := pattern.match(text)))
    match, rewrite = max(matches, key=lambda pair: pair[0].end())
    return rewrite(match[1].lower()).replace(" ", "\xa0"), match.end(1)


def _build_caseless_pattern(words: str) -> str:
    return f"(?i:{words.replace(' ', '|')})"


def _build_capitalized_pattern(words: str) -> str:
    return "(?:" + "|".join(f"{word[0]}(?i:{word[1:]})" for word in words.split()) + ")"


def _drop_token(token: str) -> str:
    return ""


def _remove_soft_hyphens(token: str) -> str:
    return token.replace("\xad", "")


def _normalize_apostrophes(token: str) -> str:
    return re.sub("[\x91\u2018\u201b]", "`", re.sub("[\x92\u2019]|&apos;", "'", token))


def _normalize_quotes(token: str) -> str:
    """Convert quotes to ASCII. Two adjacent quotes are one token, dropped only if it is a double quote."""
    token = re.sub("[“«\x93]", "``", re.sub("[”»\x94]", "''", token))
    return _normalize_apostrophes(token).replace("\u2039", "`").replace("\u203a", "'")


def _escape_parentheses(token: str) -> str:
    return token.replace("(", BRACKETS["("]).replace(")", BRACKETS[")"])


def _replace_symbol(token: str) -> str:
    return REPLACEMENTS.get(token, token)


@cache
def _compile_rules() -> list[tuple[re.Pattern[str], Callable[[str], str]]]:
    """Return (pattern, rewrite) pairs. A pattern's first group is the token, and the rest is its context."""
    alphanumeric = rf"[^\W{NON_LETTERS}]"
    letter = rf"(?:[^\W\d{NON_LETTERS}]|[{MARKS}]|&[aeiouAEIOU](?:acute|grave|uml);)"
    word = rf"{letter}(?>{letter}|\d)*(?:[.!?]{letter}(?>{letter}|\d)*)*"
    apostrophe = r"(?:['\x92\u2019]|&apos;)"
    inner_apostrophe = r"(?:['\x92\u2019`\x91\u2018\u201b]|&apos;)"
    clitic = rf"{apostrophe}(?i:[msd]|re|ve|ll)"
    negation = rf"[nN]{inner_apostrophe}[tT]"
    compound_part = rf"(?:[dDoOlL]{inner_apostrophe}{alphanumeric})?{alphanumeric}+"
    compound = rf"{compound_part}(?:[-_\u058a\u2010\u2011]{compound_part})*"
    initials = r"[A-Za-z](?:\.[A-Za-z])+"
    dotted_compound = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*(?:-(?:{initials}\.|[A-Za-z0-9\xad]+))+"
    slash_part = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
    company = r"[A-Z]+(?:(?:&amp;|[+&])[A-Z]+)+"
    state_abbreviation = _build_capitalized_pattern(STATE_ABBREVIATIONS)
    final_abbreviation = rf"(?:{_build_caseless_pattern(FINAL_ABBREVIATIONS)}|{state_abbreviation})\."
    file_extension = _build_caseless_pattern(FILE_EXTENSIONS)
    path = r'[^ "<>|()]+[^ "<>|.!?(){},-]'
    tag_name = r"[A-Za-z][A-Za-z0-9_:.-]*"
    attribute = rf"""{tag_name}(?: ?= ?(?:'[^']*'|"[^"]*"))?"""
    tag = rf"""<(?:{tag_name}(?: {attribute})* ?/? ?|/{tag_name} ?|[!?][A-Za-z-][^>]*)>"""

    rules: list[tuple[str, Callable[[str], str]]] = [
        (r"(?i)(c\+\+|[cf]#)", str),
        (r"(?i)(can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))(?:not|..)", str),
        (r"(?i)('t)(?:is|was)", str),
        (rf"({tag})", str),
        (r"(?i)(&(?:amp|lt|gt);)", _replace_symbol),
        (r"(?i)(&(?:md|mdash|ndash|nbsp|quot|apos);)", _drop_token),
        (r"(&#\d+;)", str),
        # Words, and apostrophes in and around them.
        (rf"({word}){clitic}", _remove_soft_hyphens),
        (rf"([A-Za-z\xad]*[A-MO-Za-mo-z]){negation}", _remove_soft_hyphens),
        (rf"({word})", _remove_soft_hyphens),
        (rf"({apostrophe}(?i:n{apostrophe}?|em|[2-9]0s|till?|cause))", str),
        (rf"((?i:dunkin|somethin|ol|[ldj]){apostrophe})", str),
        (rf"([A-HJ-XZn]{inner_apostrophe}{letter}{{2,}})", str),
        (rf"({letter}+[aeiouyAEIOUY]{inner_apostrophe}[aeiouA-Z]{letter}*)", str),
        (rf"(?i)(cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|o{inner_apostrophe}o)", str),
        (rf"([yY]{apostrophe}){letter}", str),
        # URLs, email addresses, handles and hashtags.
        (rf"((?i:https?)://{path})", str),
        (rf'((?i:www)\.(?:[^ "<>|.!?(){{}},]+\.)+[a-zA-Z]{{2,4}}(?:/{path})?)', str),
        (rf"""((?:[^ "`'<>|.!?(){{}},-_$]+\.)+(?i:com|net|org|edu)(?:/{path})?)""", str),
        (r'(<?[a-zA-Z0-9][^ "<>|(){}]*@(?:[^ "<>|(){}.]+\.)*[^ "<>|(){}.]+>?)', str),
        (rf"(@[a-zA-Z_][a-zA-Z_0-9]*|#{letter}+)", str),
        (rf"({clitic}|{negation})[^A-Za-z]", _normalize_apostrophes),
        # Numbers.
        (r"(\d{1,2}[-/]\d{1,2}[-/]\d{2,4})", str),
        (r"([-+]?(?:\d*(?:[.:,]\d+)+|\d+))", str),
        (r"([⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+))", str),
        (r"((?:\d{1,4}[- ])?\d{1,4}(?:\\?/|\u2044)\d{1,4})", str),
        (r"(?i)(-(?:[lr][rcs]b)-|pro-|anti-|s&p-500|s&ls)", str),
        (rf"({slash_part}(?:\\?/{slash_part}){{1,2}})", str),
        (r"([A-Z]*\$|#+|@+|_+|\*+|(?:\\\*){1,3}|<<|>>)", str),
        # Periods that are part of a token.
        (rf"([A-Za-z])\. (?:$|(?:{_build_capitalized_pattern(SENTENCE_STARTERS)}|{tag}) )", str),
        (rf"({final_abbreviation})(?:..|.$)", str),
        (rf"((?:{_build_caseless_pattern(TITLE_ABBREVIATIONS)}|{initials}|[A-Za-z])\.)", str),
        (rf"({initials}) ", str),
        (rf"({apostrophe}\d\d) ", str),
        (rf"({_build_caseless_pattern(NUMBER_ABBREVIATIONS)}\.) ?\d", str),
        (rf"((?>{letter}|\d)+(?:\.(?>{letter}|\d)+)*\.{file_extension})[ .?!,]", str),
        *[
            (rf"({stem}\.)[,;:\u3001]", _remove_soft_hyphens)
            for stem in (word, dotted_compound, compound, company)
        ],
        (r"((?:\(\d{2,3}\) ?|\+{0,2}(?:\d{2,4}[- ])?\d{2,4}[- ])\d{3,4}[- ]?\d{3,5})", _escape_parentheses),
        # Punctuation and the remaining characters.
        (r"(-{5,}|[?!]+)", str),
        (r"(-+|\.{3,5}|(?:\. ){2,4}\.|''|\")", _drop_token),
        (rf"({dotted_compound})", _remove_soft_hyphens),
        (rf"({compound})", str),
        (rf"({company})", lambda token: token.replace("&amp;", "&")),
        (r"(')[A-Za-z][^ ]", _drop_token),
        (rf"({clitic}|{negation})", _normalize_apostrophes),
        (r"([`\u2018\u2019\u201b“”«»\u2039\u203a\x91-\x94„\u201a‟]{1,2})", _normalize_quotes),
        (r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]", _escape_parentheses),
        (r"([-^x=~<>']_[-^x=~<>']|\([-^x=~<>'][_.]?[-^x=~<>']\))", _escape_parentheses),
        (rf"([{SYMBOLS}])", _replace_symbol),
        (r"(.)", _drop_token),
    ]
    return [(re.compile(pattern), rewrite) for pattern, rewrite in rules]
