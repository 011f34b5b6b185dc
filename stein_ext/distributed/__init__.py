"""`ksd`, `ksd_squared` and `ksd_test` over a `torch.distributed` group.

Every rank calls the same function with its own shard of rows, which may be empty, and gets the result
for all the shards in rank order. An error on one rank is raised on all. Nothing here is differentiable.
"""

from stein_ext._util.arguments import describe_shared
from stein_ext.distributed.functions import ksd, ksd_squared, ksd_test

__all__ = ["ksd", "ksd_squared", "ksd_test"]
describe_shared([ksd, ksd_squared, ksd_test])
