"""REINFORCE balances poles on carts. Each lane has its own environments, and collects from them.

So more processes collect faster, and the result stays the same. The environments' states are
carried from step to step, and saved with the run.
"""

import argparse

import torch
from torch import nn

import samestep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/reinforce")
parser.add_argument("--steps", default=60, type=int)
options = parser.parse_args()

ENVIRONMENTS, HORIZON, DISCOUNT = 64, 48, 0.95


def upright(count):
    return torch.rand(count, 4, device=run.device) * 0.1 - 0.05


def move(state, pushes_right):
    """20 ms of a 1 kg cart with a pole of 0.1 kg and 1 m. A pole that falls is put up again."""
    _, speed, angle, spin = state.unbind(1)
    push = (20.0 * pushes_right - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
    state = state + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
    fell = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > 0.21)
    return torch.where(fell[:, None], upright(len(state)), state), fell.float()


@torch.no_grad()
def roll_out(state):
    rows = []
    for _ in range(HORIZON):
        action = torch.bernoulli(policy(state).sigmoid()[:, 0])
        following, fell = move(state, action)
        rows.append((state, action, fell))
        state = following
    return *map(torch.stack, zip(*rows, strict=True)), state


run = samestep.Run(options.out, lanes=4)
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(run.device)
optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
run.track(policy=policy, optimizer=optimizer)
carts = run.carry()

for step in run.range(options.steps):
    for own in run.parts(run.split(torch.arange(ENVIRONMENTS))):
        start = upright(len(own)) if carts.value is None else carts.value
        states, actions, falls, carts.value = roll_out(start)
        cost = falls.clone()
        for moment in reversed(range(HORIZON - 1)):
            cost[moment] += DISCOUNT * cost[moment + 1] * (1 - falls[moment])
        chosen = torch.distributions.Bernoulli(logits=policy(states)[..., 0]).log_prob(actions)
        (chosen * (cost - cost.mean(1, keepdim=True))).mean().backward()
        run.record({"falls in 1,000 moves": 1000 * falls})
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 9:
        run.log(run.figures())
run.print(f"digest: {samestep.digest(policy)}")
