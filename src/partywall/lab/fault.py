"""A fault substitutes a part of the server. The parts themselves have no switch for it."""

from typing import ClassVar

from starlette.types import ASGIApp

from partywall.engine.scheduler import Scheduler
from partywall.lab.model_needs import Need
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.protocol import Runtime


class Fault:
    name: ClassVar[str]
    summary: ClassVar[str]
    shown_by: ClassVar[str]  # the probe that is sure to find it
    need: ClassVar[Need | None] = None

    active = True

    def mend(self) -> None:
        self.active = False

    def in_engine(self, sound: LoadedModel) -> Scheduler:
        return sound.scheduler

    def in_runtime(self, sound: Runtime) -> Runtime:
        return sound

    def in_gateway(self, sound: ASGIApp) -> ASGIApp:
        return sound
