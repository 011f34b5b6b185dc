"""The RBM study of the learned Stein discrepancy, which `stein-ext reproduce` runs."""
