"""Sums, token means and Hugging Face outputs as losses; and backward calls of `fn`'s own."""

import pytest
import torch
import torch.nn.functional as F
from processes import Job, results, same_everywhere
from torch import nn

import samestep

LAYOUTS = [(1, "alone"), (3, "shared")]


def beside_plain(run, model, fn, batch, plain=None):
    """`plain` gives the whole batch's loss."""
    model.zero_grad()
    loss = (plain or fn)(batch)
    expected = torch.autograd.grad(loss, list(model.parameters()))
    result = run.backward(fn, run.split(batch))
    torch.testing.assert_close(
        tuple(p.grad for p in model.parameters()), expected, rtol=1e-5, atol=1e-6
    )
    assert result.loss == pytest.approx(loss.item())
    return result


@pytest.mark.parametrize(("lanes", "rows"), [(1, 5), (4, 10), (4, 3)])
def test_a_sum_is_the_whole_batch_s(lanes, rows):
    def job():
        run, model, x = samestep.Run(lanes=lanes), nn.Linear(4, 2), torch.randn(rows, 4)
        run.track(model=model)
        plain = lambda x: model(x).square().sum()  # noqa: E731
        return beside_plain(run, model, lambda x: samestep.Sum(model(x).square()), x, plain).loss

    same_everywhere(job, layouts=LAYOUTS[: 1 + (lanes > 1)])


def test_a_hugging_face_output_counts_its_tokens():
    def job():
        import transformers

        run = samestep.Run(lanes=4)
        sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
        run.track(model=model)
        labels = (tokens := torch.randint(20, (4, 9))).clone()
        labels[0, 3:] = labels[1] = -100
        batch = {"input_ids": tokens, "labels": labels}
        result = beside_plain(run, model, lambda b: model(**b), batch, lambda b: model(**b).loss)
        assert result.metrics == {}
        scores = run.evaluate(lambda b: model(**b), run.split(batch))
        assert scores == {"loss": pytest.approx(model(**batch).loss.item())}
        with pytest.raises(samestep.SamestepError, match="Pass it the labels"):
            run.backward(lambda b: model(b["input_ids"]), run.split(batch))

    results(1, job)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked(logits, labels):
    kept = labels >= 0
    return (logits[..., 0] * kept).sum() / kept.sum()


def test_a_cross_entropy_counts_by_its_targets_in_training_and_evaluation():
    def job():
        from torch.nn.functional import cross_entropy, nll_loss

        run, model, weight = samestep.Run(lanes=4), nn.Linear(3, 5), torch.rand(5)
        run.track(model=model)
        x, y = torch.randn(7, 4, 3), torch.randint(5, (7, 4))
        y[:2] = y[2:5, 1:] = -100
        losses = [
            lambda b: cross_entropy(model(b[0]).flatten(0, 1), b[1].flatten()),
            lambda b: nn.CrossEntropyLoss(weight)(model(b[0]).mT, b[1]).mean(),
            lambda b: nll_loss(model(b[0]).log_softmax(2).mT, b[1]),
            lambda b: entropy(model(b[0]), b[1], label_smoothing=0.1),
        ]
        for loss in losses:
            whole = pytest.approx(beside_plain(run, model, loss, (x, y)).loss)
            assert (
                run.evaluate(lambda b, f=loss: {"loss": f(b)}, run.split((x, y)))["loss"] == whole
            )
            for mode in (torch.enable_grad, torch.no_grad):
                with mode():
                    for part in run.parts(run.split((x, y))):
                        value = loss(part)
                        value.backward() if value.requires_grad else run.record(loss=value)
                assert run.figures()["loss"] == whole

        beside_plain(run, model, lambda b: losses[0](b) / 3, (x, y))

        def padded(rows):
            pad = nn.utils.rnn.pad_sequence
            return pad([r[0] for r in rows], True), pad([r[1] for r in rows], True, -100)

        rows = [(torch.randn(n, 3), torch.randint(5, (n,))) for n in (1, 2, 3, 3, 7, 2, 5, 5)]
        (batch,) = run.loader(rows, 8, collate_fn=padded)
        whole = pytest.approx(losses[0](padded(rows)).item())
        assert run.evaluate(lambda b: {"nll": losses[0](b).item()}, [batch])["nll"] == whole
        assert run.backward(losses[0], batch).loss == whole
        with pytest.raises(samestep.SamestepError, match="one by its samples"):
            run.backward(lambda b: losses[0](b) if b[1].shape[1] > 2 else model(b[0]).sum(), batch)
        return model.weight.grad.tolist()

    same_everywhere(job, layouts=LAYOUTS)


def test_any_other_loss_is_that_of_ranks_without_a_notice():
    losses = [
        masked,
        lambda z, y: z[y >= 0].square().mean(),
        lambda z, y: entropy(z, y, reduction="sum"),
        lambda z, y: entropy(z, y) - F.logsigmoid(z[:, 0, 0]).mean(),
        lambda z, y: entropy(z, y).add_(z.norm()),
    ]

    def job():
        run, model, labels = samestep.Run(lanes=2), nn.Linear(3, 5), torch.randint(5, (4, 4))
        labels[:2, 1:], x = -100, torch.randn(4, 4, 3)
        run.track(model=model)
        for loss in losses:

            def fn(batch, loss=loss):
                return {"loss": loss(model(batch[0]), batch[1])}

            def on_ranks(batch, fn=fn):
                return sum(fn([e[at : at + 2] for e in batch])["loss"] for at in (0, 2)) / 2

            trained = beside_plain(run, model, fn, (x, labels), on_ranks).loss
            assert run.evaluate(fn, run.split((x, labels)))["loss"] == pytest.approx(trained)

        def weighted(batch):
            logits, count = model(batch[0]), (batch[1] >= 0).sum()
            weight = count / samestep.all_reduce(count.float(), "mean")
            return entropy(logits, batch[1]) * weight + logits.square().mean()

        beside_plain(run, model, weighted, (x, labels))

    (outcome,) = Job(1, job).wait()
    assert outcome.status == 0 and "mean" not in outcome.output, outcome.error


def test_a_cross_entropy_counts_alike_when_it_is_compiled():
    def job():
        run, model, weight = samestep.Run(lanes=2), nn.Linear(3, 5), torch.rand(5)
        run.track(model=model)
        x, y = torch.randn(4, 4, 3), torch.randint(5, (4, 4))
        y[:2, 1:] = -100
        criterion = nn.CrossEntropyLoss(weight, label_smoothing=0.1)

        def scaled(batch):
            return {"loss": entropy(model(batch[0]), batch[1]) / 3}

        def with_metric(batch):
            return {"loss": criterion(z := model(batch[0]).mT, batch[1]), "size": z.abs().mean()}

        def with_term(batch):
            loss = entropy(z := model(batch[0]), batch[1])
            loss += z.square().mean()
            return {"loss": loss}

        def figures(fn):
            result, scores = run.backward(fn, batch := run.split((x, y))), run.evaluate(fn, batch)
            return pytest.approx((result.loss, result.grad_norm, scores["loss"]))

        for fn in (scaled, with_metric, with_term):
            compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
            assert figures(compiled).expected == figures(fn), fn

    results(1, job)


def test_mistakes_name_their_fix():
    def job():
        run, model = samestep.Run(lanes=2), nn.Linear(3, 5)
        run.track(model=model)
        batch = run.split((torch.randn(2, 1, 3), torch.tensor([[1], [-100]])))
        with pytest.raises(samestep.SamestepError, match=r"(?s)in lane 1.*samestep\.Mean"):
            run.backward(lambda b: masked(model(b[0]), b[1]), batch)
        picked = run.split((torch.randn(2, 2, 3), torch.tensor([[1, 2], [3, -100]])))
        with pytest.raises(samestep.SamestepError, match=r"2 targets .* lane 0, and 1 in lane 1"):
            run.backward(lambda b: F.cross_entropy(model(b[0])[b[1] > 0], b[1][b[1] > 0]), picked)
        kinds = samestep.Sum, torch.mean
        with pytest.raises(samestep.SamestepError, match="a Sum in lane 0 and a plain loss"):
            run.backward(lambda b: kinds[samestep.lane().index](model(b[0])), batch)

    results(1, job)


def test_a_backward_call_in_fn_counts_as_on_a_rank():
    def job():
        run, model, x = samestep.Run(lanes=4), nn.Linear(4, 2), torch.randn(10, 4)
        run.track(model=model)

        def in_two_halves(x):
            (first := model(x).sin().mean()).backward()
            samestep.all_reduce(torch.ones(()))
            return first.detach() + model(x).cos().mean()

        def all_inside(x):
            (loss := plain(x)).backward()
            return loss.detach()

        def adversarial(x):
            model(probe := x.clone().requires_grad_()).sum().backward()
            model.zero_grad()
            return plain(x + 0 * probe.grad)

        def plain(x):
            return model(x).sin().mean() + model(x).cos().mean()

        fns = in_two_halves, all_inside, adversarial
        return [beside_plain(run, model, fn, x, plain).grad_norm for fn in fns]

    same_everywhere(job, layouts=LAYOUTS)


def test_a_hook_on_an_input_runs():
    def job():
        run, model, seen = samestep.Run(lanes=2), nn.Linear(4, 2), []
        run.track(model=model)
        run.ignore(seen)

        def fn(x):
            x.requires_grad_().register_hook(seen.append)
            return model(x).mean()

        run.backward(fn, run.split(torch.ones(4, 4)))
        return len(seen)

    assert results(1, job) == [2]
