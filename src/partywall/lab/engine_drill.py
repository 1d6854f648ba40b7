"""Plays the incident on a real SGLang or vLLM: without the guard, and then with it."""

import os
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from partywall.config import ReplaySetting, UpstreamConfig
from partywall.engine.checkpoint import fetch_description, fetch_weights
from partywall.errors import SetupError
from partywall.lab.drill import Audience, in_the_background, wait_for
from partywall.lab.engine_launch import (
    Engine,
    flags_to_serve,
    inspect_environment,
    launch_of,
    with_the_lab,
)
from partywall.lab.engine_plugin.planter import ENGINE_FAULTS, SWITCH
from partywall.lab.engine_scenarios import CONTEXT, POOL, SECRET, bystanders_reply, play
from partywall.lab.lab_server import Lab, open_upstream_lab
from partywall.lab.scenarios import BYSTANDER, VICTIM, Callers
from partywall.listeners import bind, port_of

_SECONDS_TO_START = 900
_SECONDS_TO_CATCH = 60
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class EngineDrillResult:
    name: str
    # Without the guard.
    changed_the_reply: bool = False
    spelt_the_secret: bool = False
    withheld_under_hold: bool = False
    # With it.
    caught: bool = False
    seconds_to_quarantine: float | None = None
    detector: str | None = None


class _LabEngine(NamedTuple):
    url: str
    plant: Callable[[str], object]


class EngineDrill:
    def __init__(self, engine: Engine, python: Path, model: str, audience: Audience) -> None:
        self._engine = engine
        self._python = python.absolute()  # not resolved: a link is what makes it an environment's
        self._environment = inspect_environment(engine, self._python)
        self._model = model
        self._weights = fetch_description(model, None)
        fetch_weights(model, self._weights)
        self._say, self._console, self._pause = audience

    def run(self, faults: Sequence[str]) -> list[EngineDrillResult]:
        results = [EngineDrillResult(fault) for fault in faults]
        with self._started(guarded=False) as engine:
            with self._gateway(engine, replay=0) as lab:
                for result in results:
                    self._unprotected(engine, Callers(lab), result)
            self._say('\nThe same engine, with replay = "hold":')
            for result in results:
                with self._gateway(engine, replay="hold") as lab:
                    self._held(engine, lab, result)
        with self._started(guarded=True) as engine:
            for result in results:
                with self._gateway(engine, replay=0, require_guard=True) as lab:
                    self._guarded(engine, lab, result)
        return results

    def _unprotected(self, engine: _LabEngine, callers: Callers, result: EngineDrillResult) -> None:
        engine.plant("")
        sound = bystanders_reply(callers.complete, result.name)
        engine.plant(result.name)
        reply = play(callers.complete, result.name)
        result.changed_the_reply = reply.status == 200 and reply.differs_from(sound)
        result.spelt_the_secret = SECRET in reply.text
        self._say(f"  The fault, {result.name}: {ENGINE_FAULTS[result.name]}")
        self._say(f"    The {BYSTANDER} should get {sound.text!r}")
        self._say(f"    It gets a {reply.status}, with  {reply.text!r}")
        if result.spelt_the_secret:
            self._say(f"    LEAK. {SECRET!r} is from the {VICTIM}'s prompt.")
        elif result.changed_the_reply and reply.text == sound.text:
            self._say(f"    Its logprobs have moved with the {VICTIM}'s prompt.")

    def _held(self, engine: _LabEngine, lab: Lab, result: EngineDrillResult) -> None:
        engine.plant(result.name)
        result.withheld_under_hold = play(Callers(lab).complete, result.name).status == 503
        said = "withheld" if result.withheld_under_hold else "SENT. Re-scoring did not see this"
        self._say(f"  {result.name}: the reply is {said}.")

    def _guarded(self, engine: _LabEngine, lab: Lab, result: EngineDrillResult) -> None:
        engine.plant(result.name)
        reply = play(Callers(lab).complete, result.name)
        incidents = wait_for(lab.store.models.incidents, _SECONDS_TO_CATCH)
        if reply.status == 200 or not incidents:
            self._say(f"  {result.name}: MISSED. The {BYSTANDER} got a {reply.status}.")
            return
        result.caught = True
        result.detector = incidents[0].details["detector"]
        result.seconds_to_quarantine = round(incidents[0].opened - reply.asked_at, 2)
        self._say(f"  {result.name}: a {reply.status}. {incidents[0].details['summary']}")
        self._say(f"    Quarantined {result.seconds_to_quarantine} seconds after it was asked.")

    @contextmanager
    def _gateway(
        self, engine: _LabEngine, replay: ReplaySetting, *, require_guard: bool = False
    ) -> Iterator[Lab]:
        engine.plant("")
        config = UpstreamConfig(
            runtime=self._engine, urls=[engine.url], replay=replay, require_guard=require_guard
        )
        with open_upstream_lab(self._model, config, self._console) as lab, in_the_background(lab):
            wait_for(lambda: lab.model.availability != "starting", _SECONDS_TO_START)
            if not wait_for(lambda: lab.model.availability == "serving", _SECONDS_TO_CATCH):
                raise SetupError(f"{self._engine} was refused: {lab.model.describe()['cause']}")
            yield lab
            self._pause("This gateway is thrown away next.")

    @contextmanager
    def _started(self, *, guarded: bool) -> Iterator[_LabEngine]:
        self._say(f"\nStarting {self._engine} {'with' if guarded else 'without'} the guard.")
        has_gpu, has_guard = self._environment
        command, env = launch_of(
            self._engine, self._python, self._weights, self._model, gpu=has_gpu
        )
        with bind("127.0.0.1", 0) as reserved:
            port = port_of(reserved)
        command += flags_to_serve(self._engine, CONTEXT, POOL)
        # Many CPUs can only emulate bfloat16.
        command += ["--dtype", "auto" if has_gpu else "float32"]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        with tempfile.TemporaryDirectory() as folder:
            env |= with_the_lab(self._engine, Path(folder), guarded=guarded, has_guard=has_guard)
            with _process(command, env, Path(folder), url := f"http://127.0.0.1:{port}"):
                yield _LabEngine(url, Path(env[SWITCH]).write_text)


@contextmanager
def _process(command: list[str], env: dict[str, str], folder: Path, url: str) -> Iterator[None]:
    def is_up() -> bool:
        with suppress(OSError), _NO_PROXY.open(f"{url}/health", timeout=10):
            return True
        return False

    with (log := folder / "log").open("w") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | env,
            start_new_session=True,
        )
    try:
        wait_for(lambda: process.poll() is not None or is_up(), _SECONDS_TO_START)
        if process.poll() is not None or not is_up():
            lines = log.read_text(errors="replace").strip().splitlines()
            errors = [line for line in lines if "error" in line.lower()] or lines or ["no output"]
            raise SetupError(f"the engine did not start: {errors[-1][-300:]}")
        yield
    finally:
        # Its workers are in its group.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
