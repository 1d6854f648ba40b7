"""Where a job runs: a domain keeps to its warm cache, unless that replica is the busy one."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from partywall.runtimes.upstream.engine_client import ConnectionLostError
from partywall.runtimes.upstream.engine_instance import paired
from partywall.runtimes.upstream.replica import Replica

# With fewer choices than this under way, a warm cache is worth more than an idle engine.
_BUSY = 4
_TIMES_THE_LEAST = 1.25


class Placement:
    """A job's hold on a replica, or on a decode worker and a prefill worker. It counts as load."""

    def __init__(self, replicas: Sequence[Replica], choices: int) -> None:
        self.replicas = replicas
        self._engines = [engine for one in replicas if (engine := one.engine)]
        # Either half's scorer may be the one to learn of this reply, and so to be suspected.
        scored = random.randrange(len(replicas)) if len(replicas) > 1 else 0
        self.to_score = replicas[scored]
        self.engine = self._engines[0]
        if len(replicas) > 1:
            instance = paired(*(engine.instance for engine in self._engines))
            scorer = self._engines[scored].scorer
            self.engine = replace(self.engine, instance=instance, scorer=scorer)
        self._choices = choices
        self._unprefilled = set(range(choices)) if len(replicas) > 1 else set()
        for replica in replicas:
            replica.under_way += choices

    def __str__(self) -> str:
        return " after ".join(replica.url for replica in self.replicas)

    @property
    def is_still_admitted(self) -> bool:
        return all(one.engine is its for one, its in zip(self.replicas, self._engines, strict=True))

    def note_a_prefill(self, choice: int) -> None:
        """Once a choice has begun, its prefill worker is free for another."""
        if choice in self._unprefilled:
            self._unprefilled.remove(choice)
            self.replicas[1].under_way -= 1

    def lose(self, error: ConnectionLostError) -> None:
        for replica in self.replicas:
            replica.worker.lose(error)

    async def check_the_guards(self) -> bool:
        """Reports any new violation, and returns whether it did."""
        found = False
        for replica in self.replicas:
            with suppress(ConnectionLostError):
                found |= await replica.worker.check_the_guard()
        return found

    def close(self) -> None:
        self.replicas[0].under_way -= self._choices
        for choice in list(self._unprefilled):
            self.note_a_prefill(choice)


def by_affinity(replicas: Iterable[Replica], key: bytes) -> list[Replica]:
    """In the same order on every gateway. A replica that goes moves only its own domains."""
    return sorted(replicas, key=lambda one: hashlib.sha256(key + one.url.encode()).digest())


def choose(replicas: list[Replica], key: bytes) -> Replica:
    """Consistent hashing with bounded loads. What spills always goes the same way, and warms it."""
    if len(replicas) == 1:
        return replicas[0]
    least = min(replica.under_way for replica in replicas)
    return next(
        replica
        for replica in by_affinity(replicas, key)
        if replica.under_way < _room_of(replica) or replica.under_way <= _TIMES_THE_LEAST * least
    )


def _room_of(replica: Replica) -> int:
    """llama.cpp queues whatever its slots cannot take."""
    engine = replica.engine
    return min(_BUSY, (engine and engine.instance.facts.slots) or _BUSY)
