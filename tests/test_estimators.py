"""scikit-learn's interface."""

import pickle
import tempfile
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import fedbeat as fb

LINEAR = fb.Auto(trees=False)


def patients(count=120):
    """Ill are those of ward 2. Some names are those that the readers would give a role."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "Ward": pd.Categorical(random.integers(1, 4, count)),
            "text": ["secret", *random.choice(["a", "b", None], count - 1)],
            "label": np.where(random.random(count) < 0.2, np.nan, random.normal(size=count)),
            "site": random.choice(["north", "south"], count),
        }
    )
    return X, (X["Ward"] == 2).to_numpy()


def test_a_frame_trains_quietly_and_the_model_outlives_its_run(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    X, y = patients()
    stored = pickle.dumps(fb.FederatedClassifier(LINEAR).fit(X, y, client="site"))
    assert b"secret" not in stored
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]
    model = pickle.loads(stored)
    assert model.predict(X).dtype == bool and model.score(X, y) == 1
    assert set(model.targets_) == {None, "north", "south"}
    assert [column.type for column in model.schema_.columns] == ["category", "category", "number"]
    empty = pd.DataFrame(None, [0], X.columns)
    assert model.predict_proba(empty).sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="same order"):
        model.predict(X[X.columns[::-1]])
    assert capfd.readouterr() == ("", "")


def test_toy_arrays_work_without_names_or_warnings():
    X, y = np.array([["red"], ["blue"]] * 4), np.array([10, 2] * 4)
    with warnings.catch_warnings(action="error"):
        model = fb.FederatedClassifier(LINEAR).fit(X, y, client=[1, 1, 2, 2] * 2)
        assert model.predict([["blue"], ["red"]]).tolist() == [2, 10]
    assert not hasattr(model, "feature_names_in_")
    with pytest.raises(fb.UserError, match="No column is left"):
        clone(model).set_params(hide_rare=True).fit(X, y)


def test_options_reach_columns_whose_names_the_readers_reserve():
    X, y = patients()
    X = X.assign(user=np.arange(len(X)) // 2)
    options = {"ignore": ["text", "label", "site"], "group_column": "user"}
    model = fb.FederatedClassifier(LINEAR, data=options).fit(X, y)
    assert [column.name for column in model.schema_.columns] == ["ward"]
    assert model.score(X, y) == 1


def test_secure_sums_keep_the_small_count_rule_on():
    X, y = np.array([["red"], ["blue"]] * 6), np.array([10, 2] * 6)
    model = fb.FederatedClassifier(LINEAR, trainer={"privacy": fb.Privacy(secure=True)})
    with pytest.raises(fb.UserError, match="No column is left"):
        model.set_params(hide_rare=False).fit(X, y, client=[1, 1, 2, 2, 3, 3] * 2)


def test_the_regressors_intervals_cover_nine_in_ten():
    random = np.random.default_rng(0)
    X = random.normal(size=(2400, 2))
    y = 3 * X[:, 0] + random.normal(size=len(X))
    model = fb.FederatedRegressor(LINEAR).fit(X[:400], y[:400], client=np.arange(400) % 2)
    assert model.predict([[1, 0]]) == pytest.approx([3], abs=0.3)
    for client in (None, 1, np.arange(2000) % 3):
        low, high = model.predict_interval(X[400:], client).T
        assert np.mean((low < y[400:]) & (y[400:] < high)) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("client", "message"),
    [("hospital", "no column 'hospital'"), ([1, 2], "inconsistent"), ([None] * 120, "no client")],
)
def test_wrong_clients_are_refused(client, message):
    with pytest.raises(ValueError, match=message):
        fb.FederatedClassifier().fit(*patients(), client=client)


@pytest.mark.slow
def test_clients_pass_through_a_pipeline_a_search_and_cross_validation():
    X = np.random.default_rng(0).normal(size=(60, 2))
    y, client, options = X[:, 0] > 0, np.arange(60) % 3, {"ignore": ["x0"]}
    model = fb.FederatedClassifier(LINEAR, data=options)
    assert model.data is options
    search = GridSearchCV(model, {"data": [options, {"ignore": ["x1"]}]}, cv=2, error_score="raise")
    assert search.fit(X, y, client=client).best_params_ == {"data": {"ignore": ["x1"]}}
    assert set(search.best_estimator_.targets_) == {None, "0", "1", "2"}
    pipeline = make_pipeline(StandardScaler(), fb.FederatedClassifier(LINEAR))
    params = {"federatedclassifier__client": client}
    assert cross_val_score(pipeline, X, y, cv=2, params=params).min() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("kind", [fb.FederatedClassifier, fb.FederatedRegressor])
def test_scikit_learns_checks_pass(kind):
    checks = list(estimator_checks_generator(kind(LINEAR)))
    assert len(checks) > 45
    for estimator, check in checks:
        if check.func.__name__ != "check_array_api_input":  # It needs SCIPY_ARRAY_API at import.
            check(estimator)


def test_a_toy_table_keeps_a_single_rows_category_and_value():
    X = pd.DataFrame({"colour": ["red"] * 29 + ["blue"], "dose": [1.0] + [0.0] * 29})
    model = fb.FederatedClassifier(LINEAR).fit(X, [0, 1] * 15)
    colour, dose = model.schema_.columns
    assert list(colour.categories) == ["blue", "red"] and dose.name == "dose"
