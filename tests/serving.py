"""A real server process on loopback, with the official clients; and the app in this process, around an engine."""

import contextlib
import http.client
import json
import re
import subprocess
import threading
import time

import anthropic
import openai

import support
from ovspec.pipelines.options import RunOptions
from ovspec.serve.app import create_app
from ovspec.serve.models import Catalog, ChatModel
from ovspec.serve.service import Settings
from support import HELLO


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port
        self.log = []
        self.reader = threading.Thread(target=lambda: [self.log.append(line) for line in process.stderr])
        self.reader.start()
        local = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0, http_client=local
        )
        self.anthropic = anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{port}",
            api_key="secret",
            max_retries=0,
            timeout=600,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def send(self, path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(
                "GET" if body is None else "POST", path, data, {"Authorization": "Bearer secret"} | headers
            )
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        return float(re.search(rf"^ovspec_{re.escape(name)} (\S+)", self.send("/metrics")[1], re.MULTILINE)[1])

    def logged(self, pattern):
        """The lines that match, once there is one."""
        deadline = time.monotonic() + 30
        while not (lines := [line for line in self.log if re.search(pattern, line)]) and time.monotonic() < deadline:
            time.sleep(0.05)
        return lines

    def wait_until_idle(self):
        deadline = time.monotonic() + 30
        while self.metric("requests_pending") and time.monotonic() < deadline:
            time.sleep(0.05)


def app_of(engine, api_keys=()):
    model = ChatModel("tiny", engine.bundle, RunOptions(), {"sampling": "model"})
    model.engine = engine
    return create_app(Catalog([model]), Settings(api_keys))


@contextlib.contextmanager
def serving(*models_and_options):
    arguments = support.command("serve", *models_and_options, "--port", 0, "--api-key", "secret")
    process, log = subprocess.Popen(arguments, stderr=subprocess.PIPE, encoding="utf-8"), ""
    server = None
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
            line = process.stderr.readline()
            assert line, log
            log += line
        yield (server := Server(process, int(address[1])))
    finally:
        process.terminate()
        process.wait()
        if server:
            server.reader.join()
            assert "Traceback" not in "".join(server.log)
        process.stderr.close()
