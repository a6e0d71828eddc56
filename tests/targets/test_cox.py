import numpy as np
import pytest

from fedbeat.targets.survival.cox import partial_likelihood

TIMES = np.array([1, 1, 1, 2, 2, 3, 3, 4.0])
IS_EVENT = np.array([1, 1, 0, 1, 1, 1, 0, 1], bool)
X = np.array([1, 1, 0, 1, 0, 0, 1, 0.0])[:, None]
WITHOUT_EVENTS = np.array([[1.0], [0], [1]]), np.array([2, 5, 5.0]), np.zeros(3, bool)


def fit_by_newton(clients, ties="efron"):
    coefficients = np.zeros(clients[0][0].shape[1])
    for _ in range(8):
        parts = [partial_likelihood(*client, coefficients, ties) for client in clients]
        log_likelihood, gradient, information = map(sum, zip(*parts, strict=True))
        coefficients += np.linalg.solve(information, gradient)
    return coefficients, np.sqrt(np.linalg.inv(information).diagonal()), log_likelihood


# The figures are those of lifelines and statsmodels.
@pytest.mark.parametrize(
    ("clients", "ties", "expected"),
    [
        pytest.param([(X, TIMES, IS_EVENT)], "efron", [0.79056, 0.91861], id="Efron"),
        pytest.param([(X, TIMES, IS_EVENT)], "breslow", [0.71329, 0.92067], id="Breslow"),
        pytest.param([(10 * X, TIMES, IS_EVENT)], "efron", [0.07906, 0.09186], id="scaled input"),
        pytest.param([(X + 1e6, TIMES, IS_EVENT)], "efron", [0.79056, 0.91861], id="large input"),
        pytest.param([(X, TIMES - 1, IS_EVENT)], "efron", [0.79056, 0.91861], id="events at 0"),
        pytest.param(
            [(X, TIMES, IS_EVENT), WITHOUT_EVENTS], "efron", [0.79056, 0.91861], id="no events"
        ),
    ],
)
def test_newton_steps_reach_the_known_coefficient_and_standard_error(clients, ties, expected):
    coefficients, errors, _ = fit_by_newton(clients, ties)
    assert [*coefficients, *errors] == pytest.approx(expected, abs=5e-6)


def test_sums_over_clients_give_the_stratified_model_of_lifelines():
    lifelines, pandas = pytest.importorskip("lifelines"), pytest.importorskip("pandas")
    random = np.random.default_rng(0)
    inputs, client = random.normal(size=(90, 3)), np.arange(90) % 2
    times = np.ceil(4 * random.exponential(np.exp(inputs @ [-0.7, 0.3, 0])))
    is_event = random.random(90) < 0.7
    table = pandas.DataFrame(inputs, columns=list("abc")).assign(t=times, e=is_event, client=client)
    model = lifelines.CoxPHFitter().fit(table, "t", "e", strata="client")

    clients = [[part[client == index] for part in (inputs, times, is_event)] for index in (0, 1)]
    coefficients, errors, log_likelihood = fit_by_newton(clients)
    assert coefficients == pytest.approx(model.params_.to_numpy(), abs=1e-4)
    assert errors == pytest.approx(model.standard_errors_.to_numpy(), abs=1e-4)
    assert log_likelihood == pytest.approx(model.log_likelihood_)
