import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.data.inputs.batches import Arrays, Tokens
from tests.published import images


@pytest.mark.parametrize("count", [2, 3, 8, 9, 10, 17])
def test_an_epoch_shows_each_sample_once_with_its_label_and_never_alone(count):
    samples = fb.Samples(Arrays(torch.arange(99.0)[:, None]), torch.arange(count) * 2)
    batches = list(samples.with_targets(samples.rows).shuffled_batches(8, torch.Generator()))
    assert all(2 <= len(x) <= 9 and x[:, 0].equal(label.float()) for x, label in batches)
    assert sorted(torch.cat([label for _, label in batches])) == list(range(0, 2 * count, 2))


def test_texts_are_padded_to_the_longest_of_their_batch():
    tokens = Tokens(torch.tensor([5, 6, 7, 8, 9, 4]), torch.tensor([0, 3, 5, 6]))
    assert tokens.take(torch.tensor([2, 1])).tolist() == [[4, 0], [8, 9]]


def test_images_reach_the_network_channels_first_and_standardised():
    description = fb.Description(
        "image", [2, 1, 2], "ab", {}, mean=[10.0, 0.0], deviation=[2.0, 4.0]
    )
    raw = torch.tensor([[[[12, 8], [6, 20]]]], dtype=torch.uint8)
    assert description.prepare(raw).tolist() == [[[[1, -2]], [[2, 5]]]]


def test_augmenting_gives_every_shift_and_mirror_of_an_image_and_nothing_else():
    (image,) = images(1, 5, 4, 3)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[y : y + 5, x : x + 4] for y in range(3) for x in range(3)]
    batch = fb.Augment(1, flip=True)(torch.tensor(image).expand(400, 5, 4, 3), torch.Generator())
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {each.numpy().tobytes() for each in batch} == expected
