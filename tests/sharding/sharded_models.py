"""Small programs, each of which must give the same bits with and without `run.shard`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import samestep

WORDS, WIDTH, LANES = 23, 12, 6


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 3 * width + 1)
        self.down, self.drop = nn.Linear(3 * width + 1, width), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x)))))


class Language(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, width=WIDTH, block=Block, call=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.call = nn.Embedding(WORDS, width), call
        self.blocks = nn.ModuleList(block(width) for _ in range(3))
        self.head = nn.Linear(width, WORDS)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


class Adapted(Block):
    """Frozen, with a low-rank adapter, and with a checkpoint inside."""

    def __init__(self, width):
        super().__init__(width)
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return checkpoint(super().forward, x + self.b(self.a(x)), use_reentrant=False)


class Wayward(Language):
    """Each lane takes its own way, and weights are used outside their modules."""

    def __init__(self):
        super().__init__()
        self.never, self.offset = Block(WIDTH), nn.Parameter(torch.randn(WIDTH))

    def forward(self, tokens):
        x = self.embed(tokens) + self.offset
        for index in torch.randint(3, (samestep.lane().index % 4,)):
            x = self.blocks[index](x)
        return x @ self.embed.weight.T * self.blocks[0].up.weight[0, 0]


class Talking(Block):
    """Its lanes wait for each other in the middle of a unit."""

    def __init__(self, width):
        super().__init__(width)
        self.between = samestep.nn.SyncBatchNorm(5)

    def forward(self, x):
        return super().forward(self.between(x))


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layers = [nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 3, padding=1)]
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, tokens):
        x = self.embed(tokens).unflatten(2, (3, 4)).transpose(1, 2)
        return self.head(self.layers(x).transpose(1, 2).flatten(2))


class Taught(Language):
    """Its frozen encoder takes torch's fused kernels, which also drop the padding."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.TransformerEncoder(attention(WIDTH), 2).requires_grad_(False).eval()

    def forward(self, tokens):
        padding = (torch.arange(5, device=tokens.device) > 2).expand_as(tokens)
        with torch.no_grad():
            hint = self.teacher(self.embed(tokens), src_key_padding_mask=padding)
        return super().forward(tokens) + hint.sum(2, keepdim=True) * self.head.bias


class Shared(Language):
    """Autocast casts each matrix once for all these uses, unless its cache is off or emptied."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, WORDS)
        self.blocks[2].up.weight = self.blocks[0].up.weight

    def forward(self, tokens):
        x, matrix = self.embed(tokens), self.head.weight
        for block in [*self.blocks] * 2:
            x = recomputed(False)(block, block(x))
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            x = self.blocks[0](self.blocks[0](x))
        torch.clear_autocast_cache()
        x = x + F.linear(self.blocks[1](x), matrix) @ matrix + x @ matrix.T @ matrix
        x = x + torch.einsum("blw,vw->blv", x, matrix).mean(2, keepdim=True)
        return torch.cat([self.head(chunk) for chunk in x.split(2, 1)], 1)


def attention(width):
    return nn.TransformerEncoderLayer(width, 2, 16, batch_first=True)


def adamw(model):
    parameters = list(model.parameters())
    groups = [[each for each in parameters if (each.dim() > 1) == wide] for wide in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.003}], 0.01)


def muon_and_adam(model):
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if not any(each is m for m in matrices)]
    return [torch.optim.Muon(matrices, 0.02), torch.optim.Adam(others, 0.01)]


def recomputed(reentrant):
    return lambda block, x: checkpoint(block, x, use_reentrant=reentrant)


def twice(block, x):
    return recomputed(True)(block, recomputed(True)(block, x))


def plain(name, **options):
    return lambda model: getattr(torch.optim, name)(model.parameters(), 0.01, **options)


# What builds the model, what builds its optimizers, and the precision.
PROGRAMS = {
    "tied weights": (Language, adamw, "fp32"),
    "own ways": (Wayward, adamw, "fp32"),
    "adapters": (lambda: Language(block=Adapted, call=recomputed(False)), adamw, "fp32"),
    "reentrant checkpoints": (lambda: Language(call=twice), plain("SGD", momentum=0.9), "fp32"),
    "collectives": (lambda: Language(block=Talking), plain("RMSprop"), "fp32"),
    "channels last": (Image, plain("Adagrad"), "fp32"),
    "torch's transformer": (lambda: Language(block=attention), plain("NAdam"), "fp32"),
    "a fused teacher": (Taught, adamw, "fp32"),
    "Muon": (Language, muon_and_adam, "fp32"),
    "16-bit weights": (lambda: Language().bfloat16(), adamw, "fp32"),
    "bf16": (lambda: Language(call=recomputed(False)), adamw, "bf16"),
    "bf16 adapters": (lambda: Language(block=Adapted), adamw, "bf16"),
    "bf16 with shared matrices": (Shared, adamw, "bf16"),
    "fp16": (Language, adamw, "fp16"),
}


def loss_of(model):
    def loss(part):
        logits = model(part[0]).float()
        mean = F.cross_entropy(logits.flatten(0, 1), part[1].flatten())
        return {"loss": mean, "first": samestep.Cat(logits[:, 0, 0].detach())}

    return loss


def data(run):
    """The last batch leaves some lanes empty."""
    return run.loader(TensorDataset(*torch.randint(WORDS, (2, 30, 5))), 13, shuffle=True)


def train(run, build, optimize, shard, after_step=lambda run: None, epochs=2):
    model, loader = build(), data(run)
    is_tied = model.head.weight is model.embed.weight
    model = run.shard(model) if shard else model.to(run.device)
    if is_tied and not shard:  # torch's move to the simulated device has parted them
        model.head.weight = model.embed.weight
    optimizers = made if isinstance(made := optimize(model), list) else [made]
    run.track(model=model, data=loader, **{f"optimizer{i}": e for i, e in enumerate(optimizers)})
    figures = run.state.setdefault("figures", [])
    for _ in run.epochs(epochs):
        for batch in loader:
            result = run.step(loss_of(model), batch, optimizers, clip=0.5)
            figures.append(repr((result.loss, result.grad_norm, result.metrics["first"].tolist())))
            after_step(run)
    scores = run.evaluate(loss_of(model), loader)
    return samestep.digest(model), figures, scores["loss"], scores["first"].tolist()


def train_all(shard, names=PROGRAMS):
    found = {}
    for name in names:
        build, optimize, precision = PROGRAMS[name]
        with samestep.Run(lanes=LANES, precision=precision) as run:
            found[name] = train(run, build, optimize, shard)
    return found
