"""OpenVINO GenAI's continuous batching behind as much of /v1/completions as the loads use.

OpenVINO's own server wraps the same pipeline, but has no Python package. This one does less than
any other contender: it checks no key, and streams token ids in place of text.
"""

import argparse
import itertools
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openvino
import openvino_genai

arrivals = queue.SimpleQueue()


class Completion(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.written = 0
        self.finished = threading.Event()
        self.do_GET()
        arrivals.put(self)
        self.finished.wait()

    def send_tokens(self, tokens):
        self.written += len(tokens)
        usage = {"prompt_tokens": len(self.body["prompt"]), "completion_tokens": self.written}
        self.wfile.write(f"data: {json.dumps({'tokens': tokens, 'usage': usage})}\n\n".encode())
        if self.written == self.body["max_tokens"]:
            self.finished.set()


class ManyAtOnce(ThreadingHTTPServer):
    request_queue_size = 128


def serve_forever(pipeline):
    running = {}
    numbers = itertools.count()
    while True:
        while not (running and arrivals.empty()):
            request = arrivals.get()
            settings = openvino_genai.GenerationConfig(
                max_new_tokens=request.body["max_tokens"], ignore_eos=True
            )
            prompt = openvino.Tensor(np.array([request.body["prompt"]], np.int64))
            running[request] = pipeline.add_request(next(numbers), prompt, settings)
        pipeline.step()
        for request, handle in running.items():
            if handle.can_read():
                for output in handle.read().values():
                    if output.generated_ids:
                        request.send_tokens(output.generated_ids)
        running = {one: handle for one, handle in running.items() if not one.finished.is_set()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("properties", type=json.loads)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 2
    scheduler.max_num_batched_tokens = args.properties.pop("max_num_batched_tokens", 512)
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        args.model, scheduler, "CPU", args.properties
    )
    server = ManyAtOnce((args.host, args.port), Completion)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    serve_forever(pipeline)


if __name__ == "__main__":
    main()
