"""With no compiler, all but the embedded engine installs. With one, the engine is never lost."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.launching import COMMAND
from harness.models import SMALL
from harness.partywall import altered, audit_command, gateway, upstream
from harness.processes import free_port
from tests.audit.hosted import hosted
from tests.support.clients import call, fresh_text, user
from tests.support.engine import ROOT

STAND_IN = ROOT / "src/partywall/engine/native/not_built.py"
NO_ENGINE = "installed without its embedded engine"


def run(*command, **variables):
    env = {name: value for name, value in os.environ.items() if name != "CXX"}
    env |= {name: str(value) for name, value in variables.items()}
    return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)


def configure(folder, **variables):
    cmake = Path(sys.executable).with_name("cmake")
    make = f"-DCMAKE_MAKE_PROGRAM={shutil.which('make')}"
    return run(cmake, "-S", ROOT, "-B", folder, "-DSKBUILD=1", make, **variables)


@pytest.mark.parametrize(
    "variables",
    [{"PATH": "/none"}, {"PATH": "/none", "CXX": "c++"}, {"PARTYWALL_WITHOUT_ENGINE": 1}],
    ids=str,
)
def test_the_engine_is_left_out_only_with_no_compiler_or_when_asked(tmp_path, variables):
    result = configure(tmp_path, **variables)
    assert result.returncode == 0, result.stderr
    assert STAND_IN.name in (tmp_path / "cmake_install.cmake").read_text()


@pytest.mark.parametrize(
    "variables",
    [
        {"CXX": shutil.which("false"), "PATH": "/none"},
        {"CXX": "/none/c++", "PARTYWALL_WITHOUT_ENGINE": 0},
    ],
    ids=str,
)
def test_a_compiler_that_fails_stops_the_install(tmp_path, variables):
    result = configure(tmp_path, **variables)
    assert (result.returncode, "compiler" in result.stderr) == (1, True)


def check_it_will_not_serve_a_model(command):
    result = run(*command, "serve", SMALL, "--port", free_port())
    assert (result.returncode, NO_ENGINE in result.stderr) == (2, True), result.stderr


def test_what_needs_the_engine_says_so():
    in_its_place = f"""
import runpy, sys, types
sys.modules["partywall.engine._native"] = types.SimpleNamespace(**runpy.run_path("{STAND_IN}"))
"""
    check_it_will_not_serve_a_model(altered(in_its_place))


@pytest.mark.long
def test_pip_install_with_no_compiler(tmp_path, tiny, tiny_llamacpp):
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    broken = run(programs / "pip", "install", "--no-deps", ROOT, CXX=shutil.which("false"))
    assert (broken.returncode, "PARTYWALL_WITHOUT_ENGINE=1" in broken.stderr) == (1, True)
    result = run(programs / "pip", "install", ROOT, PATH=programs)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(programs.parent.glob("lib/*/site-packages/partywall/**/*.so"))
    command = [str(programs / "partywall")]

    with hosted(caches={"anywhere": True}) as provider:
        audit = audit_command(provider, "--yes", "--report", tmp_path / "audit.html")
        audit["args"][: len(COMMAND)] = command
        assert subprocess.run(**audit, capture_output=True).stdout.startswith("LEAK.")

    check_it_will_not_serve_a_model(command)
    request = {"model": tiny.model, "prompt": "a"}
    record = {"request": request, "response": call(tiny, "/v1/completions", request).json()}
    (tmp_path / "record.json").write_text(json.dumps(record))
    for arguments in (["verify", tmp_path / "record.json"], ["lab", "shared-cache"]):
        result = run(*command, *arguments)
        assert (result.returncode, NO_ENGINE in result.stderr) == (2, True), result.stderr

    with (
        tiny_llamacpp() as engine,
        gateway({"tiny": upstream("llamacpp", engine)}, command=command) as server,
    ):
        body = {"model": "tiny", "messages": user(fresh_text(8)), "max_tokens": 4}
        assert call(server, "/v1/chat/completions", body).json()["usage"]["completion_tokens"]
