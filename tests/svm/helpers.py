import numpy as np
from sklearn.datasets import make_classification


def classes(n, k, dtype=np.float64, width=6):
    X, y = make_classification(
        n, width, n_informative=4, n_redundant=0, n_classes=k, flip_y=0.05, random_state=k
    )
    return X.astype(dtype), y


def outcome(model, X):
    learnt = model.support_, model.support_vectors_, model.dual_coef_, model.intercept_
    return [np.asarray(a) for a in (*learnt, model.decision_function(X), model.predict(X))]
