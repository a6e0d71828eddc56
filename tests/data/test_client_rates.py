import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.simulation.noise import CleanData
from fedbeat.data.source import Source


def transition_of(noise, labels, clients, x=None):
    """Each sample's row of T, where the clients hold equal blocks of the samples."""
    x = torch.zeros(len(labels), 1) if x is None else x
    source = Source("toy", x.numpy(), np.array(labels), tuple("abcd"))
    rows = torch.arange(len(labels))
    shares = {str(number): block for number, block in enumerate(rows.chunk(clients))}
    clean = CleanData(source, Arrays(x), shares, seed=0)
    return noise.transition(clean)(rows, clean.labels)


def test_mixed_noise_rises_evenly_in_each_half_of_the_clients():
    rows = transition_of(fb.ClientRates("mixed", 0, 0.6, evenly=True), [3] * 4, clients=4)
    expected = [[0, 0, 0, 1], [0.1, 0.1, 0.1, 0.7], [0, 0, 0, 1], [0.3, 0, 0, 0.7]]
    torch.testing.assert_close(rows, torch.tensor(expected))


def test_an_exact_share_of_clients_draws_rates_from_the_range():
    rates = 1 - transition_of(fb.ClientRates(noisy_share=0.4), [0] * 200, clients=200)[:, 0]
    assert (rates > 0).sum() == 80
    assert 0.3 <= rates[rates > 0].min() < 0.33 < 0.47 < rates.max() <= 0.5


@pytest.mark.parametrize(
    ("options", "first_row"),
    [
        ({}, [0.6, 0, 0.2, 0.2]),
        ({"kind": "pair"}, [0.6, 0, 0.4, 0]),
        ({"kind": "pair", "pairs": [3, 1, 2, 3]}, [0.6, 0, 0, 0.4]),
        ({"kind": "pair", "pairs": [1, 1, 2, 3]}, [0.6, 0, 0.4, 0]),
    ],
)
def test_with_own_classes_a_label_never_flips_to_a_class_that_the_client_lacks(options, first_row):
    noise = fb.ClientRates(min_rate=0.4, max_rate=0.4, own_classes=True, **options)
    rows = transition_of(noise, [0, 2, 3, 1, 1, 1], clients=2)
    assert rows[0].tolist() == pytest.approx(first_row)
    assert rows[3].tolist() == [0, 1, 0, 0]


def test_predicted_noise_has_its_rate_and_flips_the_samples_near_a_border_across_it():
    x = torch.linspace(-1, 1, 400)[:, None]
    labels = (x[:, 0] > 0).long()
    rows = transition_of(fb.ClientRates("predicted", 0.2, 0.2), labels.tolist(), 1, x)
    rates = 1 - rows[torch.arange(400), labels]
    assert rates.mean() == pytest.approx(0.2, abs=1e-4)
    assert rates[199] > 0.5 > 0.05 > rates[0]
    assert rows[199, 1] > 0.9 * rates[199]


def test_pairs_must_name_a_class_for_each_class():
    with pytest.raises(fb.UserError, match="needs 4 numbers, from 0 to 3"):
        transition_of(fb.ClientRates("pair", pairs=[1, 0]), [0, 1], clients=1)
