import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import fedbeat as fb
from tests.runs import assert_same_weights, fit, weights

METHOD = fb.FedAvg(fb.Plan(rounds=2, max_steps=1))
IMAGES = torch.arange(5 * 24, dtype=torch.uint8).view(5, 2, 4, 3)


def test_a_transform_gets_each_image_channels_first_and_cannot_change_the_data():
    augment = fb.Augment.of(lambda image: image.add_(1).flip(2))
    before = IMAGES.clone()
    assert torch.equal(augment(IMAGES, torch.Generator()), before.flip(2) + 1)
    assert torch.equal(IMAGES, before)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.rand])
def test_every_global_generator_follows_the_seed_and_differs_by_image(draw):
    augment = fb.Augment.of(lambda image: torch.full_like(image, int(256 * draw())))
    first, again, other = (
        augment(IMAGES, torch.Generator().manual_seed(seed))[:, 0, 0, 0] for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert len(first.unique()) > 1


def test_a_run_with_randaugment_repeats_and_is_known_by_its_arguments(cli):
    plain = fb.FederatedData("digits", clients=2, samples_per_client=30)
    data = replace(plain, augment=v2.RandAugment())
    run = fit(METHOD, data, "MLP", run_dir="run")
    assert_same_weights(run, fit(METHOD, data, "MLP", trainer={"devices": 2}))
    unaugmented = weights(fit(METHOD, plain, "MLP"))
    assert not any(torch.equal(value, unaugmented[key]) for key, value in weights(run).items())
    with pytest.raises(fb.UserError, match=r"augment\.transform: was .*num_ops=2.*now .*num_ops=3"):
        fit(METHOD, replace(plain, augment=v2.RandAugment(3)), "MLP", run_dir="run")
    assert cli("test run")[0] == cli("audit run")[0] == 0
    assert "pass it again in Python" in cli("fit --run_dir run --method.train.rounds 3")[2]
    with pytest.raises(fb.UserError, match="ε does not cover your own transform"):
        fit(METHOD, data, trainer={"privacy": fb.Privacy(epsilon=1)})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.ToDtype(torch.float32, scale=True), "Leave out ToTensor"),
        (v2.CenterCrop(1), "data.image_size"),
        (lambda image: image.convert("L"), "failed on a torch.uint8 tensor"),
        ([v2.RandAugment()], "needs v2.Compose"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(transform, message):
    with pytest.raises(fb.UserError, match=message):
        fb.Augment.of(transform)(IMAGES, torch.Generator())
