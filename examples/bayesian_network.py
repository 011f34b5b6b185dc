"""A Bayesian neural network by SVGD: each particle is a set of an `nn.Module`'s parameters, scored on minibatches."""

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

import stein_ext as se

torch.manual_seed(0)
PARTICLES, BATCH, NOISE = 20, 100, 0.2
inputs = torch.rand(1000, 1) * 4 - 2
targets = torch.sin(2 * inputs) + NOISE * torch.randn_like(inputs)


def make_network() -> nn.Module:
    return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))


network = make_network()
predict = vmap(lambda parameters, x: functional_call(network, parameters, x), in_dims=(0, None))


def log_posterior(particles: dict[str, Tensor]) -> Tensor:
    """One value per particle, from a fresh minibatch scaled up to the whole data."""
    rows = torch.randint(len(inputs), (BATCH,))
    errors = (predict(particles, inputs[rows]) - targets[rows]) / NOISE
    log_prior = -0.5 * sum(values.flatten(1).square().sum(1) for values in particles.values())
    return log_prior - 0.5 * len(inputs) / BATCH * errors.square().sum((1, 2))


def report(step: int, particles: dict[str, Tensor]) -> None:
    if step % 200 == 0:
        print(f"step {step}: error {(predict(particles, inputs).mean(0) - targets).std():.2f}, noise {NOISE}")


start, _ = torch.func.stack_module_state([make_network() for _ in range(PARTICLES)])
posterior = se.svgd(start, se.score_from_log_prob(log_posterior), steps=801, step_size=0.03, callback=report)

for place, where in (0.5, "within the data"), (4.0, "beyond it"):
    deviation, mean = torch.std_mean(predict(posterior, torch.tensor([[place]])))
    print(f"at {place}, {where}: {mean:.2f} ± {deviation:.2f}")
