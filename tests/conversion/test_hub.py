"""Download failures, against a mock hub on loopback."""

import http.server
import socket
import threading

import pytest

import support


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def fail_to_convert(model, port, tmp_path):
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(tmp_path),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    done = support.run_command("convert", model, env=env)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("model", "message"), [("owner/gated", "hf auth login"), ("owner/absent", "no Hugging Face model")]
)
def test_a_refused_download_says_why(tmp_path, model, message):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        assert message in fail_to_convert(model, hub.server_port, tmp_path)
        hub.shutdown()


def test_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "out of reach" in fail_to_convert("owner/model", closed.getsockname()[1], tmp_path)
