"""Fit an RBM by minimising the KSD, which needs neither its normaliser nor samples from it."""

import torch

import stein_ext as se

torch.manual_seed(0)
truth = se.GaussBernRBM.random(6, 3)
training, held_out = truth.sample(3000, burn_in=200).split([2000, 1000])
model = se.GaussBernRBM(0.3 * torch.randn(6, 3), training.mean(0), torch.zeros(3))
print(f"p-value before: {se.ksd_test(held_out, model).pvalue:.3f}")

kernel = se.IMQ().resolved(training)
optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
for step in range(301):
    loss = se.ksd_squared(training, model, kernel)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 100 == 0:
        print(f"step {step:3}: KSD² = {loss.item():.5f}")

print(f"p-value after: {se.ksd_test(held_out, model, fitted=True).pvalue:.3f}")
