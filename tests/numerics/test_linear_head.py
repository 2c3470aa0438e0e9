import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from depthguard.numerics.linear_head import LinearHead

X, Y = (part[:500] for part in load_digits(return_X_y=True))
FEATURES, LABELS = torch.from_numpy(X).float(), torch.from_numpy(Y)


def test_it_is_scikit_learns_logistic_regression():
    oracle = LogisticRegression(C=1 / (0.05 * len(X)), tol=1e-8, max_iter=1000).fit(scale(X), Y)
    ours = LinearHead.fit(FEATURES, LABELS, 10)(FEATURES).softmax(1)

    assert np.allclose(ours, oracle.predict_proba(scale(X)), atol=5e-3)


def test_a_class_without_images_is_never_predicted():
    assert (LinearHead.fit(FEATURES, LABELS, 12)(FEATURES).argmax(1) < 10).all()
