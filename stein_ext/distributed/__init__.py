"""`ksd`, `ksd_squared`, `approximate_ksd` and `ksd_test` over a `torch.distributed` group.

Every rank calls the same function with its own shard of rows, which may be empty, and gets the result
for all the shards in rank order. An error on one rank is raised on all. Nothing here is differentiable.
"""

from stein_ext._util.arguments import describe_shared
from stein_ext.distributed.functions import approximate_ksd, ksd, ksd_squared, ksd_test

__all__ = ["approximate_ksd", "ksd", "ksd_squared", "ksd_test"]
describe_shared([approximate_ksd, ksd, ksd_squared, ksd_test])
