"""ReplicaSet owns a model's workers and their replicas, as the config and the engines change them.

A worker that leaves the config takes no new request, and is closed once it has been idle for a
while. If nothing else can serve in its role yet, it stands in until something has been admitted.
"""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from partywall.config import KnownBad, UpstreamConfig
from partywall.runtimes.job import Job
from partywall.runtimes.protocol import Role
from partywall.runtimes.upstream.admission import UnprovenError
from partywall.runtimes.upstream.placement import by_affinity, choose
from partywall.runtimes.upstream.replica import Replica, ReplicaParts
from partywall.runtimes.upstream.worker import EngineRun, Worker
from partywall.supervisor import cancel_and_wait

# Its last replies may yet have to be scored on it.
_SECONDS_KEPT_IDLE = 30
_OTHER_HALF: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


@dataclass
class _Member:
    worker: Worker
    replicas: list[Replica] = field(default_factory=list)
    is_draining: bool = False  # by the config
    leaving: asyncio.Task[None] | None = None


class ReplicaSet:
    def __init__(self, config: UpstreamConfig, key: str | None) -> None:
        # The one that replies comes first.
        self.roles: list[Role] = ["decode", "prefill"] if config.prefill_urls else ["whole"]
        self.held_back: Collection[str] = ()
        self.drained_by_hand: Collection[str] = ()
        self.parts: ReplicaParts | None = None  # while it is running
        self._key = key
        self._members: dict[tuple[Role, str], _Member] = {}

    def configure(self, config: UpstreamConfig, known_bad: Sequence[KnownBad]) -> None:
        if (parts := self.parts) is None:
            return
        wanted = [(self.roles[0], url) for url in config.urls]
        wanted += [("prefill", url) for url in config.prefill_urls]
        listed = {place: self._members.get(place) or self._join(parts, *place) for place in wanted}
        for (_, url), member in listed.items():
            member.is_draining = url in config.draining
            if member.leaving:
                member.leaving.cancel()
                member.leaving = None
        gone = {place: member for place, member in self._members.items() if place not in listed}
        for place, member in gone.items():
            leave = partial(self._leave, place)
            member.leaving = member.leaving or parts.tasks.start("draining a replica", leave)
        self._members = listed | gone
        for member in self._members.values():
            member.worker.judge_by(known_bad)

    async def close(self) -> None:
        self.parts = None
        members = list(self._members.values())
        await cancel_and_wait(*(member.leaving for member in members if member.leaving))
        for member in members:
            await _close(member)

    def everyone(self) -> Iterator[Replica]:
        return (replica for member in self._members.values() for replica in member.replicas)

    def listed(self) -> Iterator[tuple[Replica, bool]]:
        """Those that an operator should see, and whether each is draining."""
        for member in self._members.values():
            for replica in member.replicas:
                if not member.leaving or replica.under_way or self._stands_in(member):
                    yield replica, self._is_draining(member) or member.leaving is not None

    def choices_for(self, job: Job) -> Iterator[list[Replica]]:
        """A replica for each role, again and again for as long as one of them is untried."""
        if job.probe:
            for replica in [one for one in self.everyone() if one.url == job.probe.replica][:1]:
                if members := replica.ready_to_probe():
                    yield members
            return
        key = job.domain.digest + job.affinity.encode()
        tried: set[Replica] = set()
        while all(halves := list(map(self.open_to_tenants, self.roles))):
            untried = [[one for one in half if one not in tried] for half in halves]
            if not any(untried):
                return
            chosen = [choose(new or half, key) for new, half in zip(untried, halves, strict=True)]
            tried.update(chosen)
            yield chosen

    def open_to_tenants(self, role: Role) -> list[Replica]:
        return self._open(role, leaving=False) or [
            replica for replica in self._open(role, leaving=True) if self.awaits_a_newcomer(role)
        ]

    def is_held_back(self, replica: Replica) -> bool:
        """An engine that comes back with other ranks than it had is held back as a whole."""
        if not self.held_back:
            return False
        worker = replica.worker
        known = {one.url for one in self._members[worker.role, worker.url].replicas}
        unknown = (url for url in self.held_back if url not in known)
        return replica.url in self.held_back or worker.url in (u.partition("#")[0] for u in unknown)

    def to_test_with(self, replica: Replica, failures: int) -> Replica | None:
        """Every gateway chooses alike, and so shares the test. After a failure, the next one."""
        role = replica.worker.role
        halves = [self._configured(role), self._configured(_OTHER_HALF[role])]
        if any(not (one.worker.run or one.worker.cause) for half in halves for one in half):
            return None
        own, others = ([one for one in half if one.may_be_tested] for half in halves)
        if not others:
            raise UnprovenError(f"no {_OTHER_HALF[role]} worker is fit to be tested with it")
        return others[(own.index(replica) + failures) % len(others)] if replica in own else None

    def to_probe_with(self, replica: Replica) -> Replica | None:
        """The same one for every domain, or probes could not find a cache that they share."""
        role = _OTHER_HALF[replica.worker.role]
        admitted = self.open_to_tenants(role) or [r for r in self._configured(role) if r.engine]
        return next(iter(by_affinity(admitted, replica.url.encode())), None)

    def _configured(self, role: Role) -> list[Replica]:
        members = (member for (its, _), member in self._members.items() if its == role)
        return [replica for member in members if not member.leaving for replica in member.replicas]

    def _open(self, role: Role, *, leaving: bool) -> list[Replica]:
        return [
            replica
            for (its, _), member in self._members.items()
            if its == role
            and not self._is_draining(member)
            and (member.leaving is not None) == leaving
            for replica in member.replicas
            if replica.engine and not self.is_held_back(replica)
        ]

    def _is_draining(self, member: _Member) -> bool:
        return member.is_draining or member.worker.url in self.drained_by_hand

    def awaits_a_newcomer(self, role: Role) -> bool:
        return any(replica.is_starting for replica in self._configured(role))

    def _stands_in(self, member: _Member) -> bool:
        return any(one in member.replicas for one in self.open_to_tenants(member.worker.role))

    def _join(self, parts: ReplicaParts, role: Role, url: str) -> _Member:
        on_run = partial(self._match_ranks, parts, (role, url))
        worker = Worker(url, role, parts.config, self._key, parts.tasks, on_run)
        return _Member(worker, [Replica(worker, None, parts, self)])

    def _match_ranks(self, parts: ReplicaParts, place: tuple[Role, str], run: EngineRun) -> None:
        member = self._members[place]
        ranks: Sequence[int | None] = range(run.facts.ranks) if run.facts.ranks > 1 else [None]
        earlier = {replica.rank: replica for replica in member.replicas}
        member.replicas = [
            earlier.pop(rank) if rank in earlier else Replica(member.worker, rank, parts, self)
            for rank in ranks
        ]
        for replica in earlier.values():
            replica.stop()

    async def _leave(self, place: tuple[Role, str]) -> None:
        member = self._members[place]
        idle = 0
        while idle < _SECONDS_KEPT_IDLE:
            await asyncio.sleep(1)
            is_in_use = any(one.under_way for one in member.replicas) or self._stands_in(member)
            idle = 0 if is_in_use else idle + 1
        del self._members[place]
        await _close(member)


async def _close(member: _Member) -> None:
    stopping = [task for replica in member.replicas for task in replica.stop()]
    await member.worker.close()
    await cancel_and_wait(*stopping)
