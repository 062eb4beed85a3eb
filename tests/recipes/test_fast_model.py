"""The parts of `samestep train images --model fast`."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from samestep.recipes.images import fast


@pytest.mark.parametrize("flip", [False, True])
def test_augmenting_gives_every_shift_and_mirror_image_and_nothing_else(flip):
    torch.manual_seed(0)
    image = torch.randn(1, 3, 9, 7)
    padded = F.pad(image, [2] * 4, mode="reflect")[0]
    crops = [padded[:, y : y + 9, x : x + 7] for y, x in itertools.product(range(5), repeat=2)]
    crops += [crop.flip(2) for crop in crops] * flip
    found = fast.augmented(image.expand(600, -1, -1, -1), flip)
    assert torch.equal(found.unique(dim=0), torch.stack(crops).unique(dim=0))


def test_the_first_layer_whitens_patches():
    torch.manual_seed(0)
    images = F.avg_pool2d(torch.randn(200, 3, 18, 18), 3, stride=1)
    model = fast.FastNetwork(3, 16, 16, 10, widths=(32, 32, 32))
    model.fit_whitening(images)
    outputs = model.whiten(images).transpose(0, 1).flatten(1)
    torch.testing.assert_close(outputs[:12].cov(), torch.eye(12), atol=0.05, rtol=0)
    torch.testing.assert_close(outputs[12:], -outputs[:12])


def test_the_rate_rises_to_its_peak_and_falls_to_nothing():
    optimizer, rates = fast.make_optimizer(fast.FastNetwork(1, 16, 16, 2, widths=(8,)), 0.5), []
    for done in (0, 0.2, 0.6, 1):
        fast.set_rate(optimizer, done)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.1, 0.5, 0.25, 0])
