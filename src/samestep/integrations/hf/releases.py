"""The front stands on Trainer's inner methods, so it takes only releases that it was run with."""

import re

import transformers

from samestep.base.errors import SamestepError

# As the extra `hf` in pyproject.toml has them.
OLDEST, NEWEST = (5, 17), (5, 27)


def minor_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_known_release() -> None:
    if not OLDEST <= minor_release(found := transformers.__version__) <= NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise SamestepError(
            f"samestep.hf works with transformers {oldest} to {newest}, and this is {found}. "
            f"Run `pip install 'transformers=={newest}.*'`, or keep the stock Trainer and start "
            "the script with `samestep run --ranks R`."
        )
