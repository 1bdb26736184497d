"""Real SGLang servers on the CPU, for tests that `tests/environments/run sglang` runs with no network.

Run as a module, it downloads what the long tests need.
"""

import functools
import json
import socket
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import torch

from milepost.config import RolloutConfig
from milepost.engines.sglang.attached import AttachedServer
from milepost.engines.sglang.terms import Keys, Terms
from milepost.models import Pretrained
from milepost.runtime.local import LocalProcess
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from tests.engines.contract import save_contract_model
from tests.support.models import save_model
from tests.support.runs import REPOSITORY, wait_for

PROGRAMS = REPOSITORY / ".venv/environments/sglang/bin"
COMMAND = [str(PROGRAMS / "python"), str(Path(__file__).with_name("sglang_on_cpu.py"))]
ROUTER = [str(PROGRAMS / "smg"), "launch"]
ARGS = [
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--grammar-backend", "none"),
    *("--disable-overlap-schedule", "--sleep-on-idle"),
]
KEYS = Keys(admin="the-admin-key", api="the-api-key")
KEY_VARIABLES = {"SGLANG_ADMIN_API_KEY": KEYS.admin, "SGLANG_API_KEY": KEYS.api}
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # It is installed uncompiled, and each start imports it three times.
}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|0"}
"""Without it, SGLang wants a NUMA node for each rank."""
ROUTES = "--enable-return-routed-experts"
CONTEXT = 512
LAUNCHED = [
    "rollout.backend=sglang",
    f"sglang.command={json.dumps(COMMAND)}",
    f"sglang.args={json.dumps(ARGS)}",
]


def require_isolation():
    """SGLang and its router contact outside addresses by default."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use tests/environments/run sglang"


class Server:
    """One that a user has started. It ends with `kill`, or with this process."""

    def __init__(self, model, port, *options):
        require_isolation()
        self.model, self.url, self._log = model, f"http://127.0.0.1:{port}", model.parent / f"{port}.log"
        self._options = [
            *("--model-path", str(model), "--device", "cpu", "--dtype", "float32", "--api-key", KEYS.api),
            *("--host", "127.0.0.1", "--port", str(port), "--max-total-tokens", "8192"),
            *("--context-length", str(CONTEXT + 16), *ARGS, *options),
        ]
        self.start()

    def start(self):
        environment = (
            ENVIRONMENT | KEY_VARIABLES | TWO_RANKS | {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
        )
        with self._log.open("ab") as log:
            self._process = LocalProcess(
                [*COMMAND, *self._options], environment=environment, stdout=log, stderr=log
            )

    def kill(self):
        self._process.end()

    def scheduler(self):
        family = psutil.Process(self._process._guard.pid).children(recursive=True)
        return next(process for process in family if process.name().startswith("sglang::schedul"))

    def wait(self):
        def is_ready():
            assert self._process.poll() is None, self._log.read_text()
            try:
                return self.call("/ready")[0] == 200
            except OSError:
                return time.sleep(0.25)

        wait_for(is_ready, 600)
        return self

    def call(self, path, body=None):
        """Its status and reply, by a client that shares nothing with Milepost's."""
        key = KEYS.api if path in ("/generate", "/model_info", "/v1/models") else KEYS.admin
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            self.url + path, None if body is None else json.dumps(body).encode(), headers
        )
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    @property
    def is_paused(self):
        return self.call("/ready")[0] != 200

    @property
    def label(self):
        return self.call("/model_info")[1]["weight_version"]

    def checksum(self):
        """SGLang's own, of all that it holds."""
        return self.call("/weights_checker", {"action": "raw_checksum"})[1]["per_engine_checksum"]

    def load(self, folder, label="default"):
        body = {"model_path": str(folder), "weight_version": label}
        assert self.call("/update_weights_from_disk", body)[0] == 200

    def reset(self):
        """As if it had just started."""
        self.call("/end_weight_update", {})
        self.call("/continue_generation", {})
        self.wait().load(self.model)
        return self


def attached_to(*servers):
    return ["rollout.backend=sglang", f"sglang.urls={json.dumps([server.url for server in servers])}"]


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def shared_model():
    return save_contract_model(Path(_scratch().name, "model"))


@functools.cache
def _shared_server():
    return Server(shared_model(), 30100).wait()


def shared_server():
    """A start takes half a minute, so tests in any file share this one."""
    return _shared_server().reset()


def save_mixture(folder, family="glm4_moe", seed=0, **settings):
    """Without what SGLang ignores in some of the families."""
    plain = {"head_dim": 16, "tie_word_embeddings": family == "granitemoe"}
    return save_model(folder, family, seed, **plain | settings)


def save_in_blocks(folder, family="qwen3", **settings):
    """Two ranks get whole blocks of FP8, and matrices of different kinds have different numbers of them."""
    sizes = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 768, "initializer_range": 0.03}
    experts = {"moe_intermediate_size": 256} if family in ("qwen3_moe", "glm4_moe") else {}
    tied = {"tie_word_embeddings": family in ("qwen3", "llama", "granitemoe")}
    return save_model(folder, family, **sizes | experts | tied | settings)


@functools.cache
def _mixture_server():
    return Server(save_mixture(Path(_scratch().name, "mixture")), 30103, ROUTES).wait()


def mixture_server():
    """Shared too. GLM's mixture has the most parts, and a dense layer."""
    return _mixture_server().reset()


def terms_for(
    model, transport="broadcast", warn=print, keys=KEYS, dtype=torch.float32, routes=False, **rollout
):
    return Terms(Pretrained(str(model)), dtype, RolloutConfig(**rollout), transport, keys, warn, routes)


def attach(url, terms, relay=None, wait_s=0):
    return AttachedServer(url, wait_s, terms, relay, Slot(Machine()), 1, Path(_scratch().name, "engine.log"))


if __name__ == "__main__":
    dict(Pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").weights())
