"""The inner loop of halfspace-mass depth on the CPU, compiled by numba."""

import numpy as np

from depthguard.numerics.compiling import compiled

_BLOCK = 2048


@compiled(fastmath={"reassoc"})
def sum_steps(projected: np.ndarray, cuts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """out[n, c] = Σₖ steps[c, k] where projected[n, k] ≥ cuts[c, k].

    Steps are whole numbers, so the sum is exact in any order. Four rows share each load of a cut and its
    step, and a block of directions keeps those rows in the first-level cache.
    """
    n_classes, n_directions = cuts.shape
    last = len(projected) - 1
    zero = np.float32(0)
    out = np.zeros((len(projected), n_classes), np.float32)

    for start in range(0, n_directions, _BLOCK):
        stop = min(start + _BLOCK, n_directions)

        for n in range(0, last + 1, 4):
            # Past the end, the last row stands in, and its extra sums are dropped.
            row0 = projected[n, start:stop]
            row1 = projected[min(n + 1, last), start:stop]
            row2 = projected[min(n + 2, last), start:stop]
            row3 = projected[min(n + 3, last), start:stop]

            for c in range(n_classes):
                class_cuts = cuts[c, start:stop]
                class_steps = steps[c, start:stop]

                sum0 = sum1 = sum2 = sum3 = zero
                for k in range(stop - start):
                    cut = class_cuts[k]
                    step = class_steps[k]
                    sum0 += step if row0[k] >= cut else zero
                    sum1 += step if row1[k] >= cut else zero
                    sum2 += step if row2[k] >= cut else zero
                    sum3 += step if row3[k] >= cut else zero

                sums = (sum0, sum1, sum2, sum3)
                for offset in range(min(4, last + 1 - n)):
                    out[n + offset, c] += sums[offset]

    return out
