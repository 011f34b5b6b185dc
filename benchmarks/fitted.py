"""The level and the power of `ksd_test` for fitted models: python benchmarks/fitted.py [TRIALS [FAMILY ...]]."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import stein_ext as se

WEIGHTS, SIGNS = torch.tensor([[2.4, 0.0], [1.0, 2.0]]), torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2)


class Normal(nn.Module):
    """In natural parameters, on which the score depends linearly."""

    def __init__(self, x: Tensor, by_ksd: bool) -> None:
        super().__init__()
        precision = x.T.cov(correction=0).view(x.shape[1], -1).inverse()
        self.natural = nn.Parameter(torch.cat([precision, x.mean(0, keepdim=True) @ precision]))
        if by_ksd:  # whose square is quadratic, so one Newton step finds its minimum
            kernel, start = se.IMQ().resolved(x), self.natural.detach()

            def loss(natural: Tensor) -> Tensor:
                return se.ksd_squared(x, self.score(x, natural), kernel, statistic="v")

            hessian = torch.func.jacrev(torch.func.grad(loss))(start).view(start.numel(), -1)
            step = torch.linalg.pinv(hessian, rtol=1e-5) @ torch.func.grad(loss)(start).flatten()
            self.natural.data -= step.view_as(start)

    def score(self, x: Tensor, natural: Tensor | None = None) -> Tensor:
        natural = self.natural if natural is None else natural
        return natural[-1] - x @ (natural[:-1] + natural[:-1].T) / 2


def mixture(model: se.GaussBernRBM) -> torch.distributions.Distribution:
    """The RBM has a normal component for each state of its two hidden units."""
    means, laws = model.b + model.coupling * SIGNS @ model.B.T, torch.distributions
    shares = laws.Categorical(logits=means.square().sum(1) / 2 + SIGNS @ model.c)
    return laws.MixtureSameFamily(shares, laws.Independent(laws.Normal(means, 1.0), 1))


def true_rbm() -> se.GaussBernRBM:
    return se.GaussBernRBM(WEIGHTS.clone(), torch.zeros(2), torch.zeros(2))


def fitted_rbm(x: Tensor, by_ksd: bool) -> nn.Module:
    model = true_rbm()
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=30, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimiser.zero_grad()
        loss = 100 * se.ksd_squared(x, model, se.IMQ(1.0)) if by_ksd else -mixture(model).log_prob(x).mean()
        loss.backward()
        return loss

    optimiser.step(closure)
    return model


def student(n: int, d: int) -> Tensor:
    return torch.randn(n, d) / torch.randn(n, 6).square().mean(1, keepdim=True).sqrt()


def chain(n: int, d: int) -> Tensor:
    x = torch.randn(n, d)
    for row in range(1, n):
        x[row] = 0.7 * x[row - 1] + 0.51**0.5 * x[row]
    return x


FAMILIES: dict[str, tuple[Callable[[], Tensor], Callable[[Tensor, bool], nn.Module]]] = {
    "normal, d = 1, n = 200": (partial(torch.randn, 200, 1), Normal),
    "normal, d = 5, n = 200": (partial(torch.randn, 200, 5), Normal),
    "t6 for normal, d = 5, n = 200": (partial(student, 200, 5), Normal),
    "normal, d = 2, an AR(0.7) chain of 500": (partial(chain, 500, 2), Normal),
    "RBM, n = 400": (lambda: mixture(true_rbm()).sample((400,)), fitted_rbm),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, (draw, fit) in FAMILIES.items():
        if sys.argv[2:] and not name.startswith(tuple(sys.argv[2:])):
            continue
        rejections = Counter[str]()
        for _ in range(trials):
            x, others = draw(), draw()
            for method in "likelihood", "KSD":
                model = fit(x, method == "KSD")
                for rows, tested in ("same", x), ("other", others):
                    rejections[f"{method}, {rows} rows"] += se.ksd_test(tested, model, fitted=True).reject
            rejections["plain test, other rows"] += se.ksd_test(others, model).reject
        print(name, *(f"{way}: {count / trials:.3f}" for way, count in rejections.items()), sep="; ", flush=True)
