"""One test over several processes: torchrun --nproc-per-node 2 examples/several_ranks.py."""

import os

import torch
import torch.distributed as dist

import stein_ext as se

if "RANK" not in os.environ:  # without torchrun, a group of one
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
elif torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
else:
    dist.init_process_group("gloo")

torch.manual_seed(dist.get_rank())
shard = torch.randn(5000, 10, device="cuda" if dist.get_backend() == "nccl" else "cpu")
result = se.distributed.ksd_test(shard, lambda x: 0.05 - x)
if dist.get_rank() == 0:
    print(result)
dist.destroy_process_group()
