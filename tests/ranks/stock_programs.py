"""Training as it is written for torchrun. `stock_programs.py FOLDER NAME...` runs some in turn.

Rank 0 saves each one's weights, before and after. None of them knows of samestep.
"""

import contextlib
import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
first = {}


def join():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def noted(model):
    first.update(copy.deepcopy(model.state_dict()))
    return model


def network():
    return noted(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4)))


def samples():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(96, 6, generator=generator)
    return TensorDataset(x, x[:, :4].argmax(1))


def batches(replicas=SIZE, rank=RANK):
    return DataLoader(data := samples(), 4, sampler=DistributedSampler(data, replicas, rank))


def fit(model, optimizer=None, loader=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in loader or batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return getattr(model, "module", model).state_dict()


def ddp(**options):
    join()
    return fit(DistributedDataParallel(network(), **options))


def ddp_small_buckets():
    return ddp(bucket_cap_mb=0.0001)


def ddp_static_graph():
    return ddp(static_graph=True, gradient_as_bucket_view=True)


def ddp_unused_parameters():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(6, 4) for _ in range(SIZE + 2))
            self.norm = nn.BatchNorm1d(6)

        def forward(self, x):
            return self.heads[RANK + int(x[0, 0] > 0)](self.norm(x))

    join()
    return fit(DistributedDataParallel(noted(Branches()), find_unused_parameters=True))


def ddp_accumulation():
    join()
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for index, (x, y) in enumerate(batches()):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            F.cross_entropy(model(x), y).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return model.module.state_dict()


def ddp_uneven_inputs():
    join()
    model = DistributedDataParallel(network())
    with model.join():
        return fit(model, loader=list(batches())[RANK:])


def ddp_sparse_gradients():
    join()
    model = DistributedDataParallel(noted(nn.Embedding(9, 4, sparse=True)))
    loader = [(x[:, 0].mul(4).long() % 9, y) for x, y in batches()]
    return fit(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)


def ddp_power_sgd():
    """Its hook makes calls, and waits for them, inside a future's callbacks."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    join()
    model = DistributedDataParallel(network())
    state = power.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, power.powerSGD_hook)
    return fit(model, torch.optim.SGD(model.parameters(), lr=0.1))


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    join()
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    weights = fit(model, optimizer)
    optimizer.consolidate_state_dict()
    return weights


def relu_summed_over_a_pair():
    class SummedReLU(nn.Module):
        def forward(self, x):
            x = F.relu(x).clone()
            if RANK < 2:
                dist.all_reduce(x, group=pair)
            return x

    join()
    pair = dist.new_group([0, 1])
    model = network()
    model[1] = SummedReLU()
    return fit(DistributedDataParallel(model))


def whole(weights):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights.items()}


def fsdp2():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard

    join()
    model = network()
    for each in (model[0], model[3], model):
        fully_shard(each)
    weights = fit(model)
    checkpoint.save(weights, checkpoint_id=os.path.join(sys.argv[1], "sharded"))
    loaded = {name: torch.zeros_like(each) for name, each in weights.items()}
    checkpoint.load(loaded, checkpoint_id=os.path.join(sys.argv[1], "sharded"))
    return whole(loaded)


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), mesh["tensor"], plan)
    fully_shard(model, mesh=mesh["data"])
    return whole(fit(model, loader=batches(2, mesh["data"].get_local_rank())))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(samples(), 4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    assert accelerator.gather(torch.tensor([RANK])).tolist() == list(range(SIZE))
    return accelerator.unwrap_model(model).state_dict()


def _nodes():
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"accelerator": "cpu", "devices": devices, "num_nodes": SIZE // devices}


def fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(strategy="ddp", precision="64-true", **_nodes())
    fabric.launch()
    plain = network()
    model, optimizer = fabric.setup(plain, torch.optim.AdamW(plain.parameters(), lr=0.01))
    for x, y in fabric.setup_dataloaders(DataLoader(samples(), 4, shuffle=True)):
        optimizer.zero_grad()
        fabric.backward(F.cross_entropy(model(x), y))
        optimizer.step()
    return plain.state_dict()


def _lightning(package, is_manual):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.automatic_optimization = network(), not is_manual

        def training_step(self, batch):
            loss = F.cross_entropy(self.layers(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            if is_manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = package.Trainer(
        strategy="ddp",
        precision=64,
        max_epochs=2,
        default_root_dir=sys.argv[1],
        **quiet,
        **_nodes(),
    )
    trainer.fit(module := Module(), DataLoader(samples(), 4))
    return module.layers.state_dict()


def lightning_manual():
    import lightning.pytorch

    return _lightning(lightning.pytorch, is_manual=True)


def pytorch_lightning():
    import pytorch_lightning

    return _lightning(pytorch_lightning, is_manual=False)


def _language_model():
    import transformers

    sizes = {"vocab_size": 18, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    return noted(transformers.GPT2LMHeadModel(config))


# Adam would turn the rounding of a gradient that should be zero into a whole step.
ARGUMENTS = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_steps": 3}
ARGUMENTS |= {"report_to": [], "disable_tqdm": True, "gradient_accumulation_steps": 2}


def trainer():
    import transformers

    tokens = torch.randint(2, 18, (64, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        sys.argv[1], per_device_train_batch_size=2, save_steps=2, **ARGUMENTS
    )
    rows = [{"input_ids": each, "labels": each} for each in tokens]
    transformers.Trainer(model := _language_model(), arguments, train_dataset=rows).train()
    return model.state_dict()


def grpo():
    import datasets
    import tokenizers
    import transformers
    import trl

    names = ["p", "e", *(f"w{i}" for i in range(16))]
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(names)}, "p")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="p", eos_token="e"
    )
    options = {"num_generations": 2, "max_completion_length": 4, "save_strategy": "no"}
    trl.GRPOTrainer(
        model := _language_model(),
        lambda completions, **_: [float(len(each)) for each in completions],
        args=trl.GRPOConfig(sys.argv[1], per_device_train_batch_size=2, **options, **ARGUMENTS),
        train_dataset=datasets.Dataset.from_dict({"prompt": names[2:] * 4}),
        processing_class=tokenizer,
    ).train()
    return model.state_dict()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        first.clear()
        weights = globals()[name]()
        if RANK == 0:
            torch.save([first, weights], os.path.join(sys.argv[1], f"{name}.pt"))
    dist.destroy_process_group()
