"""`sharded.py save|load FOLDER`: an FSDP2 model's checkpoint, in which each rank has a file of its own.

Either way, the first rank ends by printing all the weights.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

action, folder = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(3, 4), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
if action == "save":
    model(torch.randn(2, 3)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder)
else:
    state = get_model_state_dict(model)
    checkpoint.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state)
weights = [parameter.full_tensor().tolist() for parameter in model.parameters()]
if dist.get_rank() == 0:
    print("weights:", weights)
dist.destroy_process_group()
