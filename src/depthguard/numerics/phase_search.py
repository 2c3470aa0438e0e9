"""Finding the signatures that are most like one: a Hamming scan of all, then phase correlation of a few.

A table holds one signature in each column, so that the scan reads each word's row in order.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from depthguard.numerics.compiling import compiled
from depthguard.numerics.phases import (
    CENTRE_PHASES,
    CENTRE_SIDE,
    CYCLES,
    FREQUENCIES,
    MAGNITUDES,
    PHASES,
    SIDE,
)

_FLAT_BELOW = 5  # cycles. Higher frequencies count less, as noise drowns them first

# Up to this shift, two images' centres overlap enough to be compared. Those that differ lower the similarity,
# but only so far: a plain centre holds nothing but noise, which differs in every probe.
_CENTRES_REACH = SIDE // 4
_MOST_DISCOUNT = 0.45
_DISCOUNT_OUT_OF_REACH = 0.08

# Each lane keeps the nearest of every 256th column, as one number: the distance, and under it the column.
_LANES = 256
_COLUMN_BITS = 32
_EXCLUDED = 1 << 52

# The view of the query, as it is or mirrored, for each shortlist: one by the phases, two by the magnitudes,
# and two by the magnitudes of favoured columns.
_VIEW_OF_LIST = np.array([0, 0, 1, 0, 1])
_PER_LIST = 4

_ANGLES = 2 * np.pi / SIDE * np.outer(np.arange(SIDE), np.arange(SIDE))
_COS = np.cos(_ANGLES).astype(np.float32)
_SIN = np.sin(_ANGLES).astype(np.float32)

_WEIGHTS = 1 / np.maximum(np.hypot(*CYCLES.T), _FLAT_BELOW)
_WEIGHTS /= _WEIGHTS.sum()
_TURNS = np.exp(2j * np.pi * np.arange(SIDE) / SIDE)


@compiled()
def scan(
    table: np.ndarray, owners: np.ndarray, first: int, queries: np.ndarray, query_owners: np.ndarray
) -> np.ndarray:
    """For each query, shortlist and lane, the nearest column that has the query's owner.

    It covers at least the columns from ``first`` to the end of ``owners``. The minimum of two scans is the
    scan of both parts. The inner loop has no branch, so that it is vectorised.
    """
    result = np.empty((len(queries), 3, _LANES), np.int64)
    result[:] = _EXCLUDED
    lanes = np.empty((3, _LANES), np.int64)

    for start in range(first - first % _LANES, len(owners), _LANES):
        width = min(_LANES, len(owners) - start)

        for row in range(len(queries)):
            query = queries[row]
            owner = query_owners[row]

            for lane in range(width):
                column = np.uint64(start + lane)
                entry = start + lane + _EXCLUDED * (owners[column] != owner)
                lanes[0, lane] = entry + (_hamming(table, column, query, 0, PHASES) << _COLUMN_BITS)
                lanes[1, lane] = entry + (_hamming(table, column, query, 0, MAGNITUDES) << _COLUMN_BITS)
                lanes[2, lane] = entry + (_hamming(table, column, query, 1, MAGNITUDES) << _COLUMN_BITS)

            for shortlist in range(3):
                for lane in range(width):
                    result[row, shortlist, lane] = min(result[row, shortlist, lane], lanes[shortlist, lane])

    return result


def best_matches(
    table: np.ndarray, query: np.ndarray, lanes: np.ndarray, favoured: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A few columns, and the similarity of each to ``query``: 1 for the same image, about 0.1 for another.

    ``lanes`` is the query's ``scan``. The ``favoured`` columns get shortlists of their own, so that a weak
    likeness to one of them is not crowded out. A column may come twice, once for each view.
    """
    lanes = np.concatenate([lanes, _scan_favoured(table, query, favoured)])
    nearest = np.partition(lanes, _PER_LIST, axis=1)[:, :_PER_LIST]

    columns = nearest & ((1 << _COLUMN_BITS) - 1)
    choices = (2 * columns + _VIEW_OF_LIST[:, None])[nearest < _EXCLUDED]
    columns, views = np.divmod(np.array(sorted(set(choices.tolist())), np.int64), 2)

    return columns, similarities(query[views], np.ascontiguousarray(table.T[columns]))


@compiled()
def similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of rows, the phase correlation at the best shift, as far as their centres bear it out."""
    result = np.empty(len(first), np.float32)

    for pair in range(len(first)):
        whole, dy, dx = _peak(first[pair], second[pair])
        if max(abs(dy), abs(dx)) > _CENTRES_REACH:
            result[pair] = whole - _DISCOUNT_OUT_OF_REACH
            continue

        overlap = (1 - abs(dy) / CENTRE_SIDE) * (1 - abs(dx) / CENTRE_SIDE)
        centre = _centre_correlation(first[pair], second[pair], dy, dx) / overlap

        result[pair] = max(min(whole, centre), whole - _MOST_DISCOUNT)

    return result


@compiled()
def _peak(first: np.ndarray, second: np.ndarray) -> tuple[float, int, int]:
    """The height and place of the peak of the inverse Fourier transform of the differences in phase."""
    real = np.zeros((SIDE // 2, SIDE), np.float32)
    imaginary = np.zeros((SIDE // 2, SIDE), np.float32)

    for k in range(FREQUENCIES):
        difference = _weighted_difference(first, second, PHASES, k)
        a = np.float32(difference.real)
        b = np.float32(difference.imag)
        down = np.uint64(CYCLES[k, 0] % SIDE)
        across = np.uint64(CYCLES[k, 1])

        for row in range(SIDE):
            real[across, row] += a * _COS[down, row] - b * _SIN[down, row]
            imaginary[across, row] += a * _SIN[down, row] + b * _COS[down, row]

    surface = np.zeros((SIDE, SIDE), np.float32)
    for row in range(SIDE):
        for k in range(SIDE // 2):
            a = real[k, row]
            b = imaginary[k, row]
            for column in range(SIDE):
                surface[row, column] += a * _COS[k, column] - b * _SIN[k, column]

    row, column = divmod(int(surface.argmax()), SIDE)
    half = SIDE // 2

    return surface[row, column], (row + half) % SIDE - half, (column + half) % SIDE - half


@compiled()
def _centre_correlation(first: np.ndarray, second: np.ndarray, dy: int, dx: int) -> float:
    total = 0.0
    for k in range(FREQUENCIES):
        turn = _TURNS[(CYCLES[k, 0] * dy + CYCLES[k, 1] * dx) % SIDE]
        total += (_weighted_difference(first, second, CENTRE_PHASES, k) * turn).real

    return total


@compiled()
def _weighted_difference(first: np.ndarray, second: np.ndarray, part: int, k: int) -> complex:
    word = part + k // 32
    quarters = (_quadrant(first[word], k % 32) - _quadrant(second[word], k % 32)) % 4

    return _WEIGHTS[k] * _TURNS[quarters * (SIDE // 4)]


@compiled()
def _quadrant(word: np.uint64, place: int) -> np.int64:
    """Of one of the word's 32 phases, anticlockwise. Its two bits are a Gray code."""
    bits = np.int64(word >> np.uint64(2 * place)) & 3
    return bits ^ (bits >> 1)


@compiled()
def _scan_favoured(table: np.ndarray, query: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """As ``scan``, by the magnitudes of each view."""
    lanes = np.full((2, _LANES), _EXCLUDED)

    for column in columns:
        lane = column % _LANES
        for view in range(2):
            distance = _hamming(table, column, query, view, MAGNITUDES)
            lanes[view, lane] = min(lanes[view, lane], column + (distance << _COLUMN_BITS))

    return lanes


@numba.njit(inline="always")
def _hamming(table: np.ndarray, column: Any, query: np.ndarray, view: int, first_word: int) -> int:
    """Over four words: all the magnitudes, or the lower half of the phases."""
    distance = 0
    for word in range(first_word, first_word + 4):
        distance += _count_bits(table[word, column] ^ query[view, word])

    return distance


@intrinsic
def _count_bits(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.int64(numba.uint64), generate
