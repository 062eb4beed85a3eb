"""argparse's parser, with a suggestion for each word that it doesn't know."""

import argparse
import difflib
from collections.abc import Iterable
from typing import Any


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question that names the closest of `known`, after a space; or nothing if none is close."""
    by_letters = {_letters(each): each for each in reversed(list(known))}
    typed = _letters(word)
    close = difflib.get_close_matches(typed, by_letters, n=1, cutoff=0.7)
    close += [each for each in by_letters if len(typed) > 2 and each.startswith(typed)]
    close += [each for each in by_letters if each == _initials(word)]  # learning_rate
    return f" Did you mean {by_letters[close[0]]}?" if close else ""


def _letters(word: str) -> str:
    return word.lower().replace("-", "").replace("_", "")


def _initials(word: str) -> str:
    return "".join(part[0] for part in word.lower().replace("-", " ").replace("_", " ").split())


def require_choice(action: argparse.Action, value: object) -> None:
    if action.choices is not None and value not in action.choices:
        choices = [str(each) for each in action.choices]
        hint = suggestion(str(value), choices)
        if str(value).endswith(".py"):
            hint = f" To run a script: samestep run {value}"
        raise argparse.ArgumentTypeError(f"needs one of {', '.join(choices)}, not {value!r}.{hint}")


class Parser(argparse.ArgumentParser):
    """It takes no abbreviations, since each new flag would break some."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "allow_abbrev": False})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown words here, where the flags of the command in question are known."""
        options, unknown = super().parse_known_args(args, namespace)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            hint = suggestion(flags[0], self._option_string_actions)
            self.error(f"there is no flag {flags[0]}.{hint or ' --help lists them.'}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag. --help lists them.")
        return options, []

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        try:
            require_choice(action, value)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(action, str(error)) from None
