"""Keep 40 states of a Metropolis chain. Stein thinning needs no telling where the burn-in ends."""

import torch

import stein_ext as se

torch.manual_seed(0)
model = torch.distributions.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.8], [0.8, 1.0]]))
states = [torch.tensor([15.0, -15.0])]
for _ in range(1999):
    proposal = states[-1] + 0.3 * torch.randn(2)
    accepted = torch.rand(()).log() < model.log_prob(proposal) - model.log_prob(states[-1])
    states.append(proposal if accepted else states[-1])
chain = torch.stack(states)
kernel = se.Whitened(se.IMQ(1.0)).resolved(chain)  # one kernel, so that the values compare

chosen = se.thin(chain, model, 40, kernel)
print(f"KSD of every 50th state:  {se.ksd(chain[::50], model, kernel):.3f}")
print(f"KSD of the 40 chosen:     {se.ksd(chain[chosen], model, kernel):.3f}, the first being state {chosen.min()}")
weights = se.stein_weights(chain, model, kernel)
print(f"KSD of all, reweighted:   {se.ksd(chain, model, kernel, weights=weights):.3f}")
