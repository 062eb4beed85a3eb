"""Interleaved rounds, and the statistics that suit them."""

from statistics import median, quantiles


def interleave(names, rounds, measure):
    """`measure(name)` for each name in each round. The order rotates, so no one always leads."""
    names = list(names)
    found = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            found[name].append(measure(name))
    return found


def ratio(above, below):
    """Two series compared. Ratios within a round cancel a machine's slow drifts in speed."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    low, _, high = quantiles(each, method="inclusive") if len(each) > 1 else each * 3
    return {
        "of_medians": median(above) / median(below),
        "by_round": median(each),
        "quartiles": [low, high],
    }


def describe(compared):
    low, high = compared["quartiles"]
    return (
        f"{compared['of_medians']:.2f}× "
        f"(by round {compared['by_round']:.2f}×, quartiles {low:.2f} to {high:.2f})"
    )
