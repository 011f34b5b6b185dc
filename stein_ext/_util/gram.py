"""From a Gram matrix to an orthonormal basis."""

import torch
from torch import Tensor


def orthonormaliser(gram: Tensor, least_share: float) -> tuple[Tensor, Tensor]:
    """Its eigenvalues above a share of the largest, ascending, and the matrix W of their columns with Wᵀ gram W = I."""
    values, vectors = torch.linalg.eigh(gram)
    is_kept = values > least_share * values[-1]
    return values[is_kept], vectors[:, is_kept] / values[is_kept].sqrt()
