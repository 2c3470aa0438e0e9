"""Halfspace-mass depth as an estimator over plain arrays."""

from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from depthguard.errors import DepthguardError
from depthguard.numerics.halfspaces import MAX_SUBSAMPLE, Halfspaces, Subsample
from depthguard.numerics.noise import generator
from depthguard.numerics.projections import Projection


class HalfspaceMassDepth:
    """How central a point is in each class (Chen et al. 2015; HAMPER's Algorithms 1 and 2).

    ``n_halfspaces``, ``subsample`` and ``reach`` are the paper's K, nₛ and λ. ``directions="dense"`` draws
    the paper's uniform directions; the structured default gives the same depths sooner. The work runs on
    the device of the array given to ``fit``.
    """

    def __init__(
        self,
        n_halfspaces: int = 10_000,
        seed: int = 0,
        *,
        subsample: int = 32,
        reach: float = 0.5,
        directions: Literal["structured", "dense"] = "structured",
    ) -> None:
        if not isinstance(n_halfspaces, Integral) or n_halfspaces < 1:
            raise DepthguardError(f"n_halfspaces={n_halfspaces!r}: give a whole number from 1 up")
        if not isinstance(subsample, Integral) or not 1 <= subsample <= MAX_SUBSAMPLE:
            raise DepthguardError(f"subsample={subsample!r}: give a whole number from 1 to {MAX_SUBSAMPLE}")
        if not reach >= 0:
            raise DepthguardError(f"reach={reach!r}: give a number from 0 up")
        if directions not in ("structured", "dense"):
            raise DepthguardError(f"directions={directions!r}: choose 'structured' or 'dense'")
        self.n_halfspaces: int = int(n_halfspaces)
        self.seed: int = int(seed)
        self.subsample: int = int(subsample)
        self.reach: float = reach
        self.directions: str = directions
        self._halfspaces: Halfspaces | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the halfspaces of each class in ``y``, or of all of ``X`` as one class."""
        points = _as_points(X, "X")
        if not len(points):
            raise DepthguardError("X has no rows: give at least one point")
        labels = np.zeros(len(points), int) if y is None else np.asarray(y.cpu() if torch.is_tensor(y) else y)
        if labels.shape != (len(points),):
            raise DepthguardError(
                f"y has shape {labels.shape}: give one label for each of {len(points)} rows"
            )
        self.classes_, members = np.unique(labels, return_inverse=True)
        rng, device = generator(self.seed, "depth"), points.device
        # Depth does not depend on the origin, and centred points lose less to float32.
        self._centre = points.mean(0)
        self._projection = Projection.draw(
            points.shape[1], self.n_halfspaces, rng, device, dense=self.directions == "dense"
        )
        classes = []
        for index in range(len(self.classes_)):
            rows = torch.from_numpy(np.flatnonzero(members == index))
            sample = Subsample(len(rows), self.n_halfspaces, self.subsample, rng, device)
            for part in rows.split(512):
                sample.add(self._project(points[part]))
            classes.append(Halfspaces.of(sample, self.reach))
        self._halfspaces = Halfspaces.join(classes)
        return self

    def depth(self, Z: Any) -> np.ndarray:
        """N × classes in [0, 1], higher is deeper. Columns follow ``classes_``, the sorted labels."""
        if self._halfspaces is None:
            raise DepthguardError("this HalfspaceMassDepth is not fitted: call fit(X) first")
        points = _as_points(Z, "Z")
        if points.shape[1] != len(self._centre):
            raise DepthguardError(f"Z has {points.shape[1]} columns: give {len(self._centre)}, as in fit")
        if not len(points):
            return np.zeros((0, len(self.classes_)), np.float32)
        small = self._centre.is_cpu and self._projection.dense is None
        parts = points.split(32 if small else 1024)
        return torch.cat([self._halfspaces.depth(self._project(part)) for part in parts]).cpu().numpy()

    def _project(self, points: Tensor) -> Tensor:
        return self._projection((points.to(self._centre.device) - self._centre).float())


def _as_points(values: Any, name: str) -> Tensor:
    points = (
        values.detach() if torch.is_tensor(values) else torch.from_numpy(np.require(values, None, ["C", "W"]))
    )
    if points.ndim != 2 or not points.shape[1]:
        raise DepthguardError(f"{name} has shape {tuple(points.shape)}: give an N×d array")
    if points.dtype != torch.float32:
        points = points.double()
    if not points.sum().isfinite():
        raise DepthguardError(f"{name} holds NaN or infinite values: remove or replace them")
    return points
