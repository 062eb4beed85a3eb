"""They rest on how CPython closes and wraps iterators, and need no torch."""

import contextlib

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
