"""METEOR's aligner: a beam search for the best set of matches in which no word is used twice.

Denkowski and Lavie (2014) rank alignments by most words covered, then by fewest chunks, then by the smallest
distance between matched words. The official scorer deviates from that in two ways, marked below. Published
scores come from it, so this module reproduces both.
"""

from collections.abc import Iterator
from operator import itemgetter

from guidecap.scoring.meteor.matches import EXACT, Match

BEAM_SIZE = 40
NO_CHUNK = -1

type MatchList = tuple[Match, MatchList] | None  # a linked list, in reverse order
# A plain tuple, because the search loop dominates scoring time. Its fields: negated coverage, chunk count,
# distance, bit mask of the used caption words, next unused reference position, caption position at which the
# open chunk ends, and the selected matches.
type PartialAlignment = tuple[int, int, int, int, int, int, MatchList]
SORT_KEY = itemgetter(0, 1, 2)


def align_matches(matches_by_position: list[list[Match]]) -> list[Match]:
    """Return the best alignment. `matches_by_position[n]` has the matches starting at reference word `n`."""
    forced_positions = _find_forced_positions(matches_by_position)
    beam: list[PartialAlignment] = [(0, 0, 0, 0, 0, NO_CHUNK, None)]
    for position, matches in enumerate(matches_by_position):
        options = [
            (
                match,
                _compute_caption_mask(match),
                _compute_coverage(match),
                match.caption_start,
                match.caption_start + match.caption_length,
                position + match.reference_length,
            )
            for match in matches
        ]
        candidates: list[PartialAlignment] = []
        for alignment in beam:
            cost, chunk_count, distance, used_mask, next_position, chunk_end, match_list = alignment
            if position < next_position:
                candidates.append(alignment)
                continue
            for match, caption_mask, coverage, caption_start, caption_end, reference_end in options:
                if used_mask & caption_mask:
                    continue
                closes_chunk = NO_CHUNK != chunk_end != caption_start
                candidates.append(
                    (
                        cost - coverage,
                        chunk_count + closes_chunk,
                        distance,
                        used_mask | caption_mask,
                        reference_end,
                        caption_end,
                        (match, match_list),
                    )
                )
                # Deviation: a match's distance is added to the subsequent options, and not to the match.
                distance += abs(position - caption_start)
            if position not in forced_positions:
                chunk_count += chunk_end != NO_CHUNK
                candidates.append(
                    (cost, chunk_count, distance, used_mask, next_position, NO_CHUNK, match_list)
                )
        candidates.sort(key=SORT_KEY)
        beam = candidates[:BEAM_SIZE]
    best_alignment = min(beam, key=_compute_final_sort_key)
    return list(_iterate_matches(best_alignment[-1]))[::-1]


def count_chunks(alignment: list[Match]) -> int:
    """Count the sequences of matches that are adjacent, and in the same order, in both sentences."""
    end_positions = {
        (match.reference_start + match.reference_length, match.caption_start + match.caption_length)
        for match in alignment
    }
    return sum((match.reference_start, match.caption_start) not in end_positions for match in alignment)


def _compute_final_sort_key(alignment: PartialAlignment) -> tuple[int, int, int]:
    """Return `SORT_KEY` after closing the open chunk."""
    cost, chunk_count, distance, _, _, chunk_end, _ = alignment
    return cost, chunk_count + (chunk_end != NO_CHUNK), distance


def _compute_coverage(match: Match) -> int:
    # Deviation: an inexact match covers half of its words in each sentence, rounded down.
    return 2 if match.kind == EXACT else match.reference_length // 2 + match.caption_length // 2


def _compute_caption_mask(match: Match) -> int:
    return ((1 << match.caption_length) - 1) << match.caption_start


def _compute_reference_mask(match: Match) -> int:
    return ((1 << match.reference_length) - 1) << match.reference_start


def _find_forced_positions(matches_by_position: list[list[Match]]) -> set[int]:
    """Return the reference positions of the matches that overlap no other, which every alignment includes."""
    used_caption_mask = 0
    shared_caption_mask = 0
    used_reference_mask = 0
    shared_reference_mask = 0
    for matches in matches_by_position:
        for match in matches:
            caption_mask = _compute_caption_mask(match)
            shared_caption_mask |= used_caption_mask & caption_mask
            used_caption_mask |= caption_mask
            reference_mask = _compute_reference_mask(match)
            shared_reference_mask |= used_reference_mask & reference_mask
            used_reference_mask |= reference_mask
    return {
        matches[0].reference_start
        for matches in matches_by_position
        if len(matches) == 1
        and not _compute_caption_mask(matches[0]) & shared_caption_mask
        and not _compute_reference_mask(matches[0]) & shared_reference_mask
    }


def _iterate_matches(match_list: MatchList) -> Iterator[Match]:
    while match_list:
        match, match_list = match_list
        yield match
