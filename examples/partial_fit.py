"""A scikit-learn estimator, with one `partial_fit` pass for a step."""

from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

import tunestream

x, y = load_digits(return_X_y=True)
x_train, x_held, y_train, y_held = train_test_split(x / 16, y, random_state=0)


def objective(trial):
    model = SGDClassifier(**trial.params, random_state=trial.seed)
    for _ in trial.steps(model=model):
        model.partial_fit(x_train, y_train, classes=range(10))
    return model.score(x_held, y_held)


space = {
    "alpha": {"low": 1e-6, "high": 1.0, "log": True},
    "penalty": ["l2", "elasticnet"],
    "l1_ratio": {"low": 0.0, "high": 1.0, "when": {"penalty": "elasticnet"}},
}

if __name__ == "__main__":
    result = tunestream.tune(objective, space, steps=20, budget="5x", direction="maximize")
    print(result)
