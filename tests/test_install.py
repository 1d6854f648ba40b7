"""Each way of installing gives a server that answers, and its pages, with no PyTorch.

It needs a package index.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.models import SMALL
from harness.processes import free_port, running
from tests.support.browser import browser_page, sign_in
from tests.support.clients import sdk, user
from tests.support.engine import ROOT


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def check_it_answers(venv, command, port, **options):
    with running(command, port, **options) as server:
        client = sdk(server, re.search(r"pw_\w+", server.output())[0])
        (model,) = client.models.list()
        stream = client.chat.completions.create(
            model=model.id,
            messages=user("What is the capital of France?"),
            temperature=0,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        console, file = re.search(r"Console at (.+);.* key in (.+)", server.output()).groups()
        with browser_page() as page:
            sign_in(page, console, Path(file).read_text().strip())
            page.get_by_role("link", name=model.id).wait_for()
            sign_in(page, f"{server.origin}/account", client.api_key)
            assert model.id in page.inner_text("#statement")
    assert list(venv.glob("lib/*/site-packages/numpy"))
    assert not list(venv.glob("lib/*/site-packages/torch"))
    return model.id


def check_install(venv, requirement):
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", requirement)
    port = free_port()
    check_it_answers(venv, [venv / "bin/partywall", "serve", SMALL, "--port", port], port)


@pytest.mark.long
def test_a_wheel_built_from_the_source_archive(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    check_install(tmp_path / "venv", *tmp_path.glob("*.whl"))


@pytest.mark.long
def test_pip_install_from_git(tmp_path):
    check_install(tmp_path / "venv", f"git+file://{ROOT}")


@pytest.mark.long
def test_make_serve_on_a_clean_clone(tmp_path):
    run("git", "clone", ROOT, clone := tmp_path / "clone")
    port = free_port()
    command = ["make", "serve", f"ARGS=--port {port}"]
    model = check_it_answers(clone / ".venv", command, port, cwd=clone)
    assert model == "HuggingFaceTB/SmolLM2-360M-Instruct"
