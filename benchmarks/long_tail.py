"""`milepost`, with replies of seeded log-normal lengths, which a random model would not give by itself."""

import dataclasses
import random

MEDIAN_TOKENS, SIGMA = 256, 1.0


def reply_tokens(seed, cap):
    return max(1, min(cap, round(MEDIAN_TOKENS * random.Random(seed).lognormvariate(0, SIGMA))))


def main():
    from milepost import cli
    from milepost.engines.fleet import Fleet

    generate = Fleet.generate

    # Below the scheduler and the router, which learn a reply's length only when it ends.
    def generate_drawn_length(fleet, request, placement=None):
        length = reply_tokens(request.seed, request.sampling.max_new_tokens)
        sampling = dataclasses.replace(request.sampling, max_new_tokens=length, stop_tokens=frozenset())
        return generate(fleet, dataclasses.replace(request, sampling=sampling), placement)

    Fleet.generate = generate_drawn_length
    cli.main()


if __name__ == "__main__":
    main()
