"""Move particles onto a banana-shaped density, by SVGD and by descending the KSD."""

import torch

import stein_ext as se


def log_density(x: torch.Tensor) -> torch.Tensor:
    return -(x[:, 0] ** 2) / 2 - 2 * (x[:, 1] - x[:, 0] ** 2 / 2) ** 2


torch.manual_seed(0)
score, start = se.score_from_log_prob(log_density), torch.randn(200, 2)
results = {
    "start": start,
    "SVGD": se.svgd(start, score, se.RBF(), steps=300),
    "KSD descent": se.ksd_descent(start, score, se.IMQ(1.0), steps=100),
}
print("The true mean is (0, 0.5).")
for name, particles in results.items():
    mean = particles.mean(0)
    print(f"{name:12} mean ({mean[0]:5.2f}, {mean[1]:5.2f}), KSD {se.ksd(particles, score, se.IMQ(1.0)):.3f}")
