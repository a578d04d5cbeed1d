"""ROUGE-L (Lin, 2004), as the COCO evaluation computes it."""

from collections.abc import Sequence

_BETA = 1.2


def compute_rouge_l(candidate: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The F-score of the best precision and the best recall, each over all references."""
    # Hyyrö's bit-parallel longest common subsequence: a row of the DP table is one integer,
    # with a cleared bit at each word of the candidate where the row increases.
    position_masks: dict[str, int] = {}
    for index, word in enumerate(candidate):
        position_masks[word] = position_masks.get(word, 0) | 1 << index
    all_bits = (1 << len(candidate)) - 1
    max_lcs_length, recall = 0, 0.0
    for reference in references:
        row = all_bits
        for word in reference:
            if word in position_masks:
                matches = row & position_masks[word]
                row = (row + matches) | (row - matches)
        if lcs_length := len(candidate) - (row & all_bits).bit_count():
            max_lcs_length, recall = (
                max(max_lcs_length, lcs_length),
                max(recall, lcs_length / len(reference)),
            )
    if not max_lcs_length:
        return 0.0
    precision = max_lcs_length / len(candidate)
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
