"""`--config FILE.toml`: the file's keys become flags, ahead of those that were typed."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.cli.parser import Parser, require_choice, suggestion

_LARGEST_BYTES = 1 << 20


class _Mistake(Exception):
    """Its message follows the file's name."""


class ConfigParser(Parser):
    """It leaves all flags in `options.flags`, so that other processes needn't read the file."""

    def add_config(self) -> None:
        """Call this after the other flags are added."""
        self._by_key = {
            _key(name): action
            for action in self._actions
            for name in (action.dest, *action.option_strings)
            if action.dest != "help"
        }
        for action in list(self._actions):
            if action.const is True:
                self.add_argument(
                    f"--no-{action.option_strings[0][2:]}",
                    dest=action.dest,
                    action="store_false",
                    help=argparse.SUPPRESS,
                )
        self.add_argument(
            "--config",
            action="append",
            metavar="FILE.toml",
            help="take flags from this file; typed ones win, and --no-NAME turns a switch off",
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        typed, _ = super().parse_known_args(args)
        flags = _without_config(args)
        for path in reversed(typed.config or []):
            try:
                flags = self._flags_of(_read(Path(path).expanduser()), flags) + flags
            except _Mistake as mistake:
                self.error(f"{path}: {mistake}")
        options, _ = super().parse_known_args(flags, namespace)
        options.flags = flags
        return options, []

    def _flags_of(self, table: dict[str, Any], winners: list[str]) -> list[str]:
        if not table:
            raise _Mistake("it sets nothing. Add lines such as lr = 0.01, or leave --config out.")
        flags: dict[argparse.Action, str] = {}
        keys: dict[argparse.Action, str] = {}
        for key, value in table.items():
            if isinstance(value, dict):
                raise _Mistake(f"it has a table [{key}]. Remove that line: all keys go at the top.")
            action = self._by_key.get(_key(key))
            if action is None:
                hint = suggestion(key, self._by_key) or " The keys are the flags in --help."
                raise _Mistake(f"there is no key {key!r}.{hint}")
            if clash := [keys[each] for each in self._rivals(action) if each in keys]:
                raise _Mistake(f"it sets both {clash[0]} and {key}. Keep one.")
            keys[action], flags[action] = key, _flag(action, key, value)
        overruled = {self._option_string_actions.get(word.partition("=")[0]) for word in winners}
        return [flag for action, flag in flags.items() if not overruled & self._rivals(action)]

    def _rivals(self, action: argparse.Action) -> set[argparse.Action]:
        """The flag itself, and those that exclude it."""
        groups = (group._group_actions for group in self._mutually_exclusive_groups)
        return {action}.union(*(group for group in groups if action in group))


def _key(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _without_config(words: list[str]) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if "--config" not in (before, word.partition("=")[0])
    ]


def _flag(action: argparse.Action, key: str, value: object) -> str:
    name = next(each for each in action.option_strings if each.startswith("--"))
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise _Mistake(f"{key} needs true or false without quotes, not {value!r}.")
        return name if value else f"--no-{name[2:]}"
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise _Mistake(f"{key} needs one number, or one text in quotes, not {value}.")
    text = str(value)
    if re.search(r"[\x00-\x1f]", text):
        raise _Mistake(f"{key} is read as {text!r}. Put a path with backslashes in single quotes.")
    try:
        require_choice(action, action.type(text) if callable(action.type) else text)
    except argparse.ArgumentTypeError as error:
        raise _Mistake(f"{key} {error}") from None
    except ValueError:
        raise _Mistake(f"{key} can't be {text!r}. --help says what it takes.") from None
    return f"{name}={text}"


def _read(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        try:
            import tomli as tomllib
        except ImportError:
            raise _Mistake("Python 3.10 needs a package for TOML. Run: pip install tomli") from None

    text = _text_of(path)
    try:
        # Counted first, since the parser's time grows with the square of a dotted key's length.
        if any(
            key.count(".") > limits.NESTING
            for key in re.findall(r"^[^=#\n]*|[{,][^={,]*", text, re.M)
        ):
            raise limits.too_deep("it")
        limits.require_shallow(table := tomllib.loads(text), "it")
        return table
    except (RecursionError, limits.LimitError):
        raise _Mistake(
            f"{limits.too_deep('it')}. All keys go at the top, with one value."
        ) from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.rstrip().split("\n")[int(place[1]) - 1 if place else -1]
        raise _Mistake(
            f"it isn't TOML: {error}: {line[:80]!r}. Write each key once, on a line such as "
            "lr = 0.01, sync_batchnorm = true or data = 'my folder'."
        ) from None


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except IsADirectoryError:
        raise _Mistake(f"it is a folder. A run's own file is {path / 'settings.toml'}.") from None
    except OSError as error:
        raise _Mistake(f"it can't be read ({error.strerror}). Check the path.") from None
    if len(data) > _LARGEST_BYTES:
        raise _Mistake("it has more than 1 MB, so it is no config file. Check the path.")
    try:
        # This tells UTF-8, -16 and -32 apart, with a byte-order mark or without.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Mistake(f"line {line} isn't UTF-8. Save the file as UTF-8.") from None
    return re.sub(r"\r*\n|\r", "\n", text)
