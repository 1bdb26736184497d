"""Compares two runs that take turns in one process, since a host's speed drifts by more than they differ."""

import statistics
import time


def compare_in_pairs(name, work, one, other, pairs):
    """Prints what `one` adds to the time of `work(bench, number)`. A first pair warms both up."""
    times = {one: [], other: []}
    for number in range(pairs + 1):
        for bench in list(times)[:: (-1) ** number]:
            began = time.perf_counter()
            work(bench, number)
            times[bench].append(time.perf_counter() - began)
    with_s, without_s = (own[1:] for own in times.values())
    low, median, high = statistics.quantiles(a / b - 1 for a, b in zip(with_s, without_s, strict=True))
    print(f"With {name} {statistics.median(with_s):.3f} s, and without {statistics.median(without_s):.3f} s")
    print(f"It adds {median:.1%} in the median of {pairs} pairs (quartiles {low:.1%} and {high:.1%})")
