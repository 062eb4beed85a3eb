import torch
from small_model import Plain, is_close, script


def random_numbers(example):
    given, drawn = script(), []

    class Watching:
        """torch, but it notes the noise."""

        randn = torch.randn

        def randn_like(part):
            drawn.append(torch.randn_like(part))
            return drawn[-1]

    given.run.ignore(drawn)
    names = example(**vars(given) | {"torch": Watching})
    first, second = given.run.gather(names["inputs"])
    assert torch.equal(first, second)
    noises = [each for own in given.run.gather(drawn) for each in own]
    assert len(torch.stack(noises).unique(dim=0)) == len(noises) == 3 * 4


def a_hook(example):
    given, plain = script(), Plain()
    example(**vars(given), batch=given.run.split(plain.whole))
    parts = zip(*(each.chunk(4) for each in plain.whole), strict=True)
    gradients = [torch.autograd.grad(plain.loss(part), plain.model.weight)[0] for part in parts]
    expected = torch.stack(gradients).clamp(-0.1, 0.1).mean(0)
    assert is_close(given.model.weight.grad, expected)
