import contextlib
import os
import signal

from small_model import LIBRARIES, network, sgd

import samestep


def a_stream_with_state(example):
    def start(last_step):
        """Gives the samples that were trained on, and how many the dataset was asked for."""

        def loss(part):
            return {"loss": model.bias.sum(), "samples": samestep.Cat(part)}

        def counting(dataset):
            for sample in plain_iter(dataset):
                read.append(sample)
                yield sample

        trained, read = [], []
        with contextlib.suppress(SystemExit), samestep.Run("runs/squares", lanes=4) as run:
            model = network()
            run.track(model=model, optimizer=(optimizer := sgd(model.parameters())))
            names = example(**LIBRARIES, run=run)
            plain_iter, names["Squares"].__iter__ = names["Squares"].__iter__, counting
            for _ in run.epochs(2):
                for batch in names["train"]:
                    trained += run.step(loss, batch, optimizer).metrics["samples"].tolist()
                    if run.steps == last_step:
                        os.kill(os.getpid(), signal.SIGTERM)
        return trained, len(read)

    squares = [number**2 for number in range(20)]
    assert start(1) == (squares[:8], 12)  # a stop comes after the next step, and tries one more
    # The resume brings both lists back, and its trial of the state takes three batches.
    assert start(None) == (squares * 2, 40 + 3 * 4)
