import json
import subprocess

import pytest

from harness.installing import installed
from harness.models import folder_of

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses"])
def test_it_runs_as_it_is(server, tmp_path, route):
    backend = f"target={server.origin},api_key={server.keys[0]},request_format=/v1/{route}"
    options = {
        "backend": f"openai_http,{backend}",
        "profile": "concurrent,streams=4",
        "constraint": "max_requests,count=8",
        "tokenizer": f"huggingface_auto,model={folder_of()}",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": "json,path=report.json",
    }
    command = [installed("guidellm") / "venv/bin/guidellm", "run", "--disable-console"]
    command += [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run(command, cwd=tmp_path, check=True)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert [request["info"]["error"] for request in requests["errored"]] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 8
