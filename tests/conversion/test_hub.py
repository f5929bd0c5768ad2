"""What is downloaded, and why a download fails, against a mock hub on loopback."""

import hashlib
import http.server
import json
import shutil
import socket
import threading

import pytest
import torch
from safetensors.torch import save_file

import quantised_files
import support
from gguf_files import write_gguf
from ovspec.utils.files import read_json, write_json

COMMIT = "c" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves each folder of `server.root` as owner/FOLDER."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        name, _, rest = path.partition("/owner/")[2].partition("/")
        folder = self.server.root / name
        if not folder.is_dir():
            self.reply(*((403, b"", "GatedRepo") if name == "gated" else (404, b"", "RepoNotFound")))
        elif path.startswith("/api/"):
            files = [file for file in folder.rglob("*") if file.is_file()]
            listed = [{"rfilename": f.relative_to(folder).as_posix(), "size": f.stat().st_size} for f in files]
            self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": listed} | self.server.info).encode())
        else:
            file = rest.removeprefix(f"resolve/{COMMIT}/")
            self.server.fetched.add(file)
            self.reply(200, (folder / file).read_bytes())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            is_cut_off = self.path.endswith(self.server.cut_off)
            self.wfile.write(b"" if is_cut_off else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.info = tmp_path / "hub", set(), {}
        server.cut_off = ()  # files whose connection closes after the headers
        server.root.mkdir()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run(port, tmp_path, *arguments):
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(tmp_path / "home"),
        "OVSPEC_CACHE": str(tmp_path / "cache"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    return support.run_command(*arguments, env=env)


def fail_to_convert(model, port, tmp_path):
    done = run(port, tmp_path, "convert", model)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("model", "message"), [("owner/gated", "hf auth login"), ("owner/absent", "no Hugging Face model")]
)
def test_a_refused_download_says_why(hub, tmp_path, model, message):
    assert message in fail_to_convert(model, hub.server_port, tmp_path)


def test_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "out of reach" in fail_to_convert("owner/model", closed.getsockname()[1], tmp_path)


def test_a_connection_that_is_lost_while_downloading_names_the_network(zoo, hub, tmp_path):
    shutil.copytree(zoo.source("llama"), hub.root / "M")
    hub.cut_off = ("model.safetensors",)
    assert "Check the network" in fail_to_convert("owner/M", hub.server_port, tmp_path)
    assert "model.safetensors" in hub.fetched


def test_a_type_fetches_only_its_files_and_then_runs_with_no_hub(zoo, hub, tmp_path):
    repo = hub.root / "M-GGUF"
    (repo / "Q4_0").mkdir(parents=True)
    write_gguf(zoo.source("llama"), repo / "M-Q8_0.gguf", "Q8_0")
    write_gguf(zoo.source("llama"), repo / "Q4_0" / "M-Q4_0.gguf", "Q4_0", part_size=30)
    assert "one of Q8_0, Q4_0" in fail_to_convert("owner/M-GGUF:Q5_K_M", hub.server_port, tmp_path)

    generate = ["generate", "-m", "owner/M-GGUF:q4_0", "-n", 5, "Hi"]
    first = run(hub.server_port, tmp_path, *generate)
    assert first.returncode == 0, first.stderr
    assert hub.fetched == {f"Q4_0/M-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)}
    shutil.rmtree(repo)
    shutil.rmtree(tmp_path / "cache")
    assert run(hub.server_port, tmp_path, *generate).stdout == first.stdout


def test_a_gguf_architecture_that_cannot_be_read_is_refused_before_the_download(hub, tmp_path):
    (hub.root / "M-GGUF").mkdir()
    (hub.root / "M-GGUF" / "M-Q4_K_M.gguf").write_bytes(b"GGUF")
    hub.info = {"gguf": {"architecture": "mamba"}}
    assert "architecture 'mamba'" in fail_to_convert("owner/M-GGUF", hub.server_port, tmp_path)
    assert not hub.fetched


def test_a_quantisation_that_cannot_be_read_is_refused_before_the_download(zoo, hub, tmp_path):
    settings, module = quantised_files.awq()
    quantised_files.write_quantised(zoo.source("llama"), hub.root / "M", (settings | {"version": "gemv"}, module))
    assert "AWQ with version='gemv'" in fail_to_convert("owner/M", hub.server_port, tmp_path)
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_an_adapter_on_the_hub_brings_its_base(zoo, hub, tmp_path):
    shutil.copytree(zoo.source("llama"), hub.root / "base")
    adapter = hub.root / "tuned"
    adapter.mkdir()
    save_file({"base_model.model.model.norm.weight": torch.ones(support.WIDTH)}, adapter / "adapter_model.safetensors")
    write_json(adapter / "adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "owner/base"})
    done = run(hub.server_port, tmp_path, "convert", "owner/tuned", "-o", tmp_path / "bundle")
    assert done.returncode == 0, done.stderr
    manifest = read_json(tmp_path / "bundle" / "ovspec.json")
    assert (manifest["source"], manifest["lora"]) == ("owner/base", "owner/tuned")
