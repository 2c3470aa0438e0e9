"""The inner loop of halfspace-mass depth on the CPU, compiled by numba."""

import numba
import numpy as np

_BLOCK = 2048


@numba.njit(nogil=True, fastmath={"reassoc"}, cache=True)
def sum_steps(projected: np.ndarray, cuts: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
    """out[n, c] += Σₖ steps[c, k] where projected[n, k] ≥ cuts[c, k].

    Steps are whole numbers, so the sum is exact in any order. Four rows share each load of a cut and its
    step, and a block of directions keeps those rows in the first-level cache.
    """
    last, zero = len(projected) - 1, np.float32(0)
    for start in range(0, cuts.shape[1], _BLOCK):
        stop = min(start + _BLOCK, cuts.shape[1])
        for n in range(0, last + 1, 4):
            p0, p1 = projected[n, start:stop], projected[min(n + 1, last), start:stop]
            p2, p3 = projected[min(n + 2, last), start:stop], projected[min(n + 3, last), start:stop]
            for c in range(len(cuts)):
                cut, step = cuts[c, start:stop], steps[c, start:stop]
                s0 = s1 = s2 = s3 = zero
                for k in range(stop - start):
                    at, height = cut[k], step[k]
                    s0 += height if p0[k] >= at else zero
                    s1 += height if p1[k] >= at else zero
                    s2 += height if p2[k] >= at else zero
                    s3 += height if p3[k] >= at else zero
                sums = (s0, s1, s2, s3)
                for row in range(min(4, last + 1 - n)):
                    out[n + row, c] += sums[row]
