"""How much a mixture's step time says of a neighbour's tokens: two sequences, alike or not."""

import argparse
import random
import statistics
import time

from harness.models import MIXTURE, folder_of
from partywall.engine.host import usable_cores
from partywall.isolation.lease import Lease
from tests.support.engine import domain_of, load, new_pool


def seconds_for(model, pool, tenants, tokens):
    leases = [
        Lease(pool, domain_of(tenant), [token], reuse=0)
        for tenant, token in zip(tenants, tokens, strict=True)
    ]
    batch = [lease.chunk(1, 0) for lease in leases]
    began = time.perf_counter()
    model.step(pool.memory, batch)
    seconds = time.perf_counter() - began
    for lease in leases:
        lease.release()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    model = load(folder_of(MIXTURE), threads=usable_cores(), weights="q8")
    pool = new_pool(model, 2)
    for name, tenants in {"One domain": "aa", "Two domains": "ab"}.items():
        alike = []
        unlike = []
        for _ in range(args.rounds):
            one, other = random.sample(range(1000, 40_000), 2)
            alike.append(seconds_for(model, pool, tenants, [one, one]))
            unlike.append(seconds_for(model, pool, tenants, [one, other]))
        same, different = (1000 * statistics.median(times) for times in (alike, unlike))
        print(f"{name}: {same:.1f} ms with the same token, and {different:.1f} with another")


if __name__ == "__main__":
    main()
