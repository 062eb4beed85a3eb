"""throughput.py's report as Markdown."""

from rounds import describe


def markdown(header, rows):
    rule = "|---|" + "--:|" * (len(header) - 1)
    first, *others = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    return "\n".join([first, rule, *others]) + "\n"


def fastest_peer(workload):
    """The name of the fastest distributed peer, or None."""
    rows = workload["contestants"]
    peers = (name for name in rows if rows[name]["kind"] == "peer")
    return max(peers, key=lambda name: rows[name]["samples_per_s"], default=None)


def caption(report):
    link = report["link"]
    where = f" on two hosts (link: {link})" if link else ""
    return (
        f"Samples a second, 2 processes{where}, "
        f"median of {report['rounds']} interleaved round{'s' * (report['rounds'] > 1)}"
    )


def summary(report):
    rows = []
    for name, workload in report["workloads"].items():
        row = {"Workload": f"{name}: {workload['title']}"}
        for each in workload["contestants"].values():
            row[each["title"]] = f"{each['samples_per_s']:,.0f}"
        ratios = workload["samestep_over"]
        if over := ratios.get(fastest_peer(workload)):
            row["Over the fastest peer (by round)"] = (
                f"{over['of_medians']:.2f}× ({over['by_round']:.2f}×)"
            )
        if over := ratios.get("limit"):
            row["Of the limit (by round)"] = f"{over['of_medians']:.0%} ({over['by_round']:.0%})"
        rows.append(row)
    return markdown(list(rows[0]), [row.values() for row in rows])


def details(name, workload):
    found, ratios = workload["contestants"], workload["samestep_over"]
    header = [
        "Contestant",
        "Samples/s",
        "Range",
        "samestep over it",
        "Peak resident MB",
        "Counted once MB",
        "Loss",
    ]
    rows = [
        [
            each["title"],
            f"{each['samples_per_s']:,.0f}",
            f"{min(each['rounds']):,.0f} to {max(each['rounds']):,.0f}",
            describe(ratios[key]) if key in ratios else "",
            f"{each['resident_mb']:.0f}",
            f"{each['counted_once_mb']:.0f}",
            "" if each["kind"] == "limit" else f"{each['first_loss']:.4f} to {each['loss']:.4f}",
        ]
        for key, each in found.items()
    ]
    text = f"## {name}: {workload['title']}\n\n{markdown(header, rows)}"
    text += "".join(f"\n{pair}: {describe(each)}.\n" for pair, each in workload["pairs"].items())
    if {"samestep", "ddp"} <= found.keys():
        resident, once = (
            found["samestep"][k] / found["ddp"][k] for k in ("resident_mb", "counted_once_mb")
        )
        text += (
            f"\nsamestep's peak is {resident:.2f}× DDP's resident, and {once:.2f}× counted once.\n"
        )
    return text


def page(report):
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    opening = (
        f"# Throughput\n\n{caption(report)}, on {report['hardware']}, with {versions}.\n"
        'Memory is the peak of the largest process. "Counted once" is its private memory,\n'
        "its helpers' and its share of shared buffers, without the libraries' pages.\n"
    )
    return "\n".join(
        [opening, summary(report), *(details(*each) for each in report["workloads"].items())]
    )
