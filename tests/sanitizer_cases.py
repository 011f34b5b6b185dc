"""Launches every CUDA kernel on small ragged cases, for compute-sanitizer to watch."""

import torch

import stein_ext as se

for dtype in torch.float32, torch.float64:
    for d in 3, 37, 150:  # a stage per tile, a stage per product, and owners that are not resident
        x = torch.randn(301, d, dtype=dtype, device="cuda")
        x[:3] += 1e4  # the safe path
        for kernel in se.RBF(9.0), se.IMQ(9.0), se.Matern52(9.0, preconditioner=torch.ones(d)):
            for weights in None, torch.rand(301, device="cuda"):  # the compact routine, and the tiles
                se.ksd(x.clone().requires_grad_(), -x, kernel, weights=weights, backend="native").backward()
            se.witness(x[:15], -x[:15], kernel, at=x, backend="native")
            se.witness(x, -x, kernel, at=x[:45], backend="native")
    options = {"kernel": se.IMQ(9.0), "backend": "native"}
    x = x[:, :19].contiguous()
    moving = x.clone().requires_grad_()
    se.stein_gram(moving, -moving, y=x[:45], score_y=x[:45], **options).sum().backward()
    se.witness(moving, -moving, at=moving[:45], **options).sum().backward()
    se.ksd(moving, -moving, se.RBF(9.0, preconditioner=torch.ones(19)), backend="native").backward()
    tilted = se.Tilted(se.IMQ(9.0), lambda x: (1 + x.square().sum(1)).rsqrt())
    se.thin(x, -x, 5, se.Whitened(tilted + se.RBF(9.0)), backend="native")
    se.ksd_test(x, -x, se.Whitened(tilted), n_resamples=20, backend="native")
    se.thin(x, -x, 5, **options)
    se.incomplete_ksd_test(x, -x, subdiagonals=40, n_resamples=20, **options)
    se.stein_terms(x[:70], -x[:70], **options)
    se.stein_matvec(x, -x, x[:, :3], **options)
    for bootstrap in "rademacher", "multinomial", "markov":
        se.ksd_test(x, -x, n_resamples=20, bootstrap=bootstrap, **options)
    se.GaussBernRBM.random(19, 70, device="cuda").score(x, backend="native")
torch.cuda.synchronize()
