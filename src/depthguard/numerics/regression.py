"""Linear scores fitted by scikit-learn and kept as plain coefficients."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class Linear:
    weight: Tensor
    centre: Tensor
    bias: float

    def __call__(self, features: Tensor) -> Tensor:
        return ((features - self.centre) * self.weight).sum(1) + self.bias


def least_squares(features: Tensor, positive: Tensor, groups: Tensor) -> Linear:
    """Ridge regression on 0/1 targets, the two sides weighted equally.

    The penalty is chosen on held-out folds. Rows that share a value of ``groups`` stay in one fold.
    """
    from sklearn.linear_model import Ridge

    centre = features.mean(0)
    x, y = (features - centre).double().cpu().numpy(), positive.double().cpu().numpy()
    weights = np.where(y > 0, 1 / y.sum(), 1 / (1 - y).sum())
    penalties = max(x.var(0).mean(), 1e-12) * np.logspace(-4, 1, 11)
    folds = groups.cpu().numpy() % 5
    errors = np.zeros(len(penalties))
    for held in (folds == fold for fold in np.unique(folds)):
        if not held.all():
            # One target column for each penalty lets them share a decomposition.
            targets = np.tile(y[~held, None], len(penalties))
            model = Ridge(penalties, solver="cholesky").fit(x[~held], targets, weights[~held])
            errors += weights[held] @ (model.predict(x[held]) - y[held, None]) ** 2
    model = Ridge(penalties[errors.argmin()], solver="cholesky").fit(x, y, weights)
    return Linear(torch.tensor(model.coef_).to(features), centre, float(model.intercept_))
