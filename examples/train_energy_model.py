"""Train a small energy-based model by minimising the learned Stein discrepancy, without sampling from it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import stein_ext as se


def draw(n: int) -> Tensor:
    """A banana."""
    first, second = torch.randn(2, n)
    return torch.stack([first, 0.5 * first**2 + 0.5 * second], 1)


def hyvarinen(score: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The mean of |s|² / 2 + div s. Lower is better; unlike the KSD, it does not reward a flat score."""
    return se.stein_operator(x, score(x) / 2, score).mean().item()


torch.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))
# The quadratic term keeps the density normalisable, whatever the network does.
score = se.score_from_log_prob(lambda x: -network(x)[:, 0] - 0.05 * x.square().sum(1))
critic = se.MLPCritic(2, (32, 32))
model_optimiser = torch.optim.Adam(network.parameters(), 3e-3, betas=(0.5, 0.9))
critic_optimiser = torch.optim.Adam(critic.parameters(), 3e-3, betas=(0.5, 0.9), maximize=True)
data, held_out = draw(20_000), draw(2000)
best = hyvarinen(
    se.score_from_log_prob(lambda x: -(x[:, 0] ** 2) / 2 - (2 * x[:, 1] - x[:, 0] ** 2) ** 2 / 2), held_out
)

for step in range(501):
    if step % 100 == 0:
        with torch.no_grad():
            print(
                f"step {step:3}  held-out Hyvärinen score {hyvarinen(score, held_out):.3f}; the truth's is {best:.3f}"
            )
    x = data[torch.randint(len(data), (500,))]
    scores = score(x)
    for _ in range(3):
        critic_optimiser.zero_grad()
        se.lsd(x, scores.detach(), critic, penalty=0.5).backward()
        critic_optimiser.step()
    model_optimiser.zero_grad()
    se.lsd(x, scores, critic).backward()
    model_optimiser.step()
