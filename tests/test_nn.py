"""`SyncBatchNorm` on lanes equals torch's batch norm on the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from processes import failure, results, same_everywhere
from torch import nn

import samestep
from samestep.nn import SyncBatchNorm, convert_sync_batchnorm

EXACT = {"rtol": 0, "atol": 1e-10}


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        y = self.main(x)
        y += self.shortcut(x)
        return y.relu_()


def resnet():
    stem = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 3)]
    return nn.Sequential(*stem, Block(4, 4, 1), Block(4, 6, 2), *head)


def train_beside_plain(build, shape):
    run = samestep.Run(lanes=4)
    plain = build().double()
    model = convert_sync_batchnorm(copy.deepcopy(plain))
    optimizer, plain_optimizer = (
        torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (model, plain)
    )
    run.track(model=model, optimizer=optimizer)
    # Equal lanes, unequal ones, some of one sample, and empty ones.
    for size in (8, 11, 5, 3):
        x, y = torch.randn(size, *shape, dtype=torch.float64), torch.randint(3, (size,))
        batch = run.split((x, y))
        result = run.step(lambda part: F.cross_entropy(model(part[0]), part[1]), batch, optimizer)
        loss = F.cross_entropy(plain(x), y)
        plain_optimizer.zero_grad()
        loss.backward()
        plain_optimizer.step()
        assert result.loss == pytest.approx(loss.item(), rel=0, abs=1e-10)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), **EXACT)
    scores = run.evaluate(lambda part: {"outputs": samestep.Cat(model(part[0]))}, [batch])
    torch.testing.assert_close(scores["outputs"], plain.eval()(x), **EXACT)
    return samestep.digest(model)


def test_a_resnet_equals_plain_batch_norm_with_its_running_statistics():
    layouts = [(1, "alone"), (2, "shared"), (3, "network"), (4, "shared")]
    same_everywhere(train_beside_plain, resnet, (3, 6, 6), layouts=layouts)


def test_each_option_equals_that_of_plain_batch_norm():
    def build():
        options = [
            {"momentum": None},
            {"affine": False, "eps": 0.1},
            {"track_running_stats": False},
        ]
        layers = [m for each in options for m in (nn.Conv3d(2, 2, 1), nn.BatchNorm3d(2, **each))]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))

    results(2, train_beside_plain, build, (2, 2, 1, 2))


def normalise(layer, x):
    run = samestep.Run(lanes=4)
    run.track(layer=layer)

    def fn(part):
        output = layer(part)
        return {"loss": output.sum(), "output": samestep.Cat(output)}

    return run.backward(fn, run.split(x)).metrics["output"], layer


@pytest.mark.parametrize("mean", [1e3, 1e6])
def test_a_large_mean_costs_no_digits(mean):
    x = torch.randn(30, 3, 7, generator=torch.Generator().manual_seed(0)) + mean
    output, layer = results(2, normalise, SyncBatchNorm(3, momentum=1.0), x)[0]
    exact = x.double()
    torch.testing.assert_close(layer.running_var.double(), exact.var((0, 2)), rtol=1e-5, atol=0)
    expected = F.batch_norm(exact, None, None, training=True)
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=1e-5)


def test_a_group_has_statistics_of_its_own():
    x = torch.randn(8, 3, dtype=torch.float64)
    layer = convert_sync_batchnorm(nn.BatchNorm1d(3).double(), group=[0, 1])
    expected = [F.batch_norm(part, None, None, training=True) for part in x.split([4, 2, 2])]
    torch.testing.assert_close(results(2, normalise, layer, x)[0][0], torch.cat(expected), **EXACT)


def test_half_precision_and_channels_last_are_kept():
    x = torch.randn(4, 3, 5, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = SyncBatchNorm(3)(x), nn.BatchNorm2d(3)(x)
    torch.testing.assert_close(output, expected, check_stride=True)


def test_its_first_and_second_derivatives_are_right():
    layer = SyncBatchNorm(2).double()
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x)


def test_the_converter_keeps_parameters_modes_and_the_state_dict():
    plain = resnet().eval()
    model = copy.deepcopy(plain)
    parameters = list(map(id, model.parameters()))
    assert convert_sync_batchnorm(model) is model
    assert sum(isinstance(each, SyncBatchNorm) for each in model.modules()) == 7
    assert list(map(id, model.parameters())) == parameters
    assert not any(each.training for each in model.modules())
    plain.load_state_dict(model.state_dict())
    fresh = nn.BatchNorm2d(3).state_dict()
    torch.testing.assert_close(SyncBatchNorm(3).state_dict(), fresh)
    assert set(SyncBatchNorm(3, bias=False).state_dict()) == set(fresh) - {"bias"}


def test_plain_batch_norm_on_a_lane_of_one_sample_points_to_both_fixes():
    printed = failure(1, normalise, nn.BatchNorm1d(3), torch.randn(7, 3))
    for words in ("lane 3 has one sample", "SyncBatchNorm", "drop_last=True"):
        assert words in printed


def test_a_whole_batch_of_one_sample_and_a_wrong_shape_are_refused():
    with pytest.raises(samestep.SamestepError, match="drop_last=True"):
        SyncBatchNorm(3)(torch.ones(1, 3))
    with pytest.raises(samestep.SamestepError, match=r"\(N, 3, \.\.\.\), and got \[5, 4\]"):
        SyncBatchNorm(3)(torch.ones(5, 4))
