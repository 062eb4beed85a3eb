"""They rest on how CPython closes and wraps iterators, and need no torch."""

import contextlib
import gc
import itertools

import pytest

from samestep.position import guards


def wrapped(iterator):
    yield from iterator


def leave(how, wrap):
    found, kept = [], []

    def loop():
        try:
            yield
        finally:
            found.append(guards.is_failing())

    try:
        try:
            raise KeyError
        except KeyError as error:
            kept.append(error)
        for _ in wrap(loop()):
            if how == "raise":
                raise ValueError
            with contextlib.ExitStack():
                try:
                    if how == "raise through blocks":
                        raise ValueError
                except KeyError:
                    continue
            break
    except ValueError:
        pass
    return found


@pytest.mark.parametrize("wrap", [iter, enumerate, wrapped])
@pytest.mark.parametrize("how", ["break", "raise", "raise through blocks"])
def test_an_exception_is_told_from_a_break(how, wrap):
    assert leave(how, wrap) == [how != "break"]


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (wrapped, ""),
        (lambda each: zip(each, wrapped([1]), itertools.count(), strict=False), ""),
        (lambda each: enumerate(wrapped(each)), "enumerate"),
        (lambda each: enumerate(itertools.islice(wrapped(each), 2)), "islice"),
        (lambda each: zip(range(2), each, strict=False), "zip"),
    ],
)
def test_what_counts_a_pass_is_found(wrap, name, is_old):
    counters, bystander = guards.Counters(), itertools.islice(wrapped([1]), 1)
    found = []

    def batches():
        if is_old:
            gc.collect(1)
        found.append(counters.find())
        yield

    next(iter(wrap(batches())))
    assert found == [name] and next(bystander) == 1
