"""A DistributedDataParallel script as it is written for torchrun. It knows nothing of samestep."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
data = TensorDataset(pixels[:1500], labels[:1500])
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=16, sampler=sampler)

layers = nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
model = DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(10):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

if dist.get_rank() == 0:
    right = model.module.eval()(pixels[1500:]).argmax(1) == labels[1500:]
    print(f"accuracy {right.float().mean():.2%}")
dist.destroy_process_group()
