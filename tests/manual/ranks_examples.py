import re
from pathlib import Path

from example_jobs import starts_jobs

# Rank r's gradient is r + 1, so the mean over 3 ranks is 2.
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.tensor([1.0 + dist.get_rank()])).backward()
print(f"gradient {model.module.weight.grad.item()}\\n", end="", flush=True)
dist.destroy_process_group()
"""


@starts_jobs
def eight_ranks(example):
    Path("train.py").write_text(SCRIPT)
    output = example(replacements={"--ranks 8": "--ranks 3"})
    assert output.count("gradient 2.0\n") == 3
    assert re.search(r"samestep: 3 ranks summed [\d,]+ values, digest \w{16}\n$", output)
