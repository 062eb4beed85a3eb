"""Models that were written for DDP, unedited, beside real DDP on as many ranks as lanes."""

import random
from dataclasses import dataclass

import numpy as np
import real_ddp
import torch
import torch.distributed as dist
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from loop_checks import fork_jobs_from_here
from processes import results
from rank_layers import LAYERS, Stack

GENERATED = 12


def generated():
    found = []

    @seed(0)
    @settings(max_examples=GENERATED, database=None, deadline=None, phases=[Phase.generate])
    @given(st.lists(st.sampled_from(list(LAYERS)), min_size=3, max_size=7))
    def collect(names):
        found.append(Stack(tuple(names)))

    collect()
    return found


class Centre(torch.nn.Module):
    centre, calls = 0.0, 0

    def forward(self, x):
        self.centre, self.calls = 0.5 * self.centre + x.detach().mean(0), self.calls + 1
        return (x - self.centre).square().mean() / self.calls


class Pool:
    def __init__(self):
        self.images, self.random = [], random.Random(0)

    def swap(self, x):
        self.images.append(x.detach())
        return self.random.choice(self.images[: 1 + dist.get_rank()])


last_mean = 0.0


class Untracked(Stack):
    """Its loss keeps state in a module, a helper, a closure and a global, and none is tracked."""

    def build(self):
        global last_mean
        centre, pool, generator = Centre(), Pool(), np.random.default_rng(0)
        baseline = last_mean = 0.0

        @torch.enable_grad()
        def loss(x):
            global last_mean
            nonlocal baseline
            noise = generator.random(1 + dist.get_rank()).sum()
            value = (
                centre(x) * noise + (x * pool.swap(x)).mean() + x.mean() * (baseline + last_mean)
            )
            baseline, last_mean = 0.5 * baseline + value.item(), x.mean().item()
            return value

        vars(self)["own"] = loss
        return super().build()

    def loss(self, model, part):
        return self.own(model(part))


def test_generated_models(tmp_path):
    programs = [Stack(tuple(LAYERS)), Untracked(("ByRank",)), *generated()]
    programs.append(Stack(("CachedTargets", "OwnStatistics", "OneRankWrites", "Rollouts")))
    programs.append(Stack(("ResetsThatLaneZeroHides",)))
    assert "needs a gradient" not in real_ddp.compare(programs, 4, tmp_path)


@dataclass
class Quantised:
    def build(self):
        from vector_quantize_pytorch import VectorQuantize

        # It casts its input to float32, where gloo's order of a sum would show at 1e-9.
        torch.Tensor.float = torch.Tensor.double
        quantiser = VectorQuantize(4, 8, sync_codebook=True, decay=0.5)
        return torch.nn.ModuleList([torch.nn.Linear(4, 4), quantiser]).double()

    def loss(self, model, part):
        codes, _, commitment = model[1](model[0](part))
        return (codes - part).square().mean() + commitment.sum()

    def batch(self, step):
        return torch.randn(8, 5, 4, generator=torch.Generator().manual_seed(step)).double()


@dataclass
class Language:
    kind: str

    def build(self):
        import transformers

        sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
        if self.kind == "dynamic RoPE":
            rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
            config = transformers.LlamaConfig(
                **sizes, max_position_embeddings=4, rope_parameters=rope
            )
            return transformers.LlamaForCausalLM(config).double()
        config = transformers.MixtralConfig(
            **sizes, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5
        )
        config._experts_implementation = "eager"  # the grouped kernel has no float64
        return transformers.MixtralForCausalLM(config).double()

    def loss(self, model, part):
        return model(part, labels=part).loss

    def batch(self, step):
        """The cache grows, is kept over the resume for a shorter batch, and is reset."""
        return torch.randint(
            20, (8, [6, 9, 7, 3][step]), generator=torch.Generator().manual_seed(step)
        )


def test_other_people_s_models(tmp_path):
    def compare():
        import vector_quantize_pytorch  # noqa: F401
        from transformers import LlamaForCausalLM, MixtralForCausalLM  # noqa: F401

        fork_jobs_from_here()
        real_ddp.compare([Language("dynamic RoPE"), Language("experts"), Quantised()], 4, tmp_path)

    results(1, compare)
