"""One run under soak: its config, its successive launchers, and what the faults wait for."""

import json
import re
import sys
import time
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection

import psutil
import tomli_w

from tests.soak.forms import MAX_STALENESS, PROMPTS_PER_STEP
from tests.soak.orders import VARIABLE, Orders
from tests.support.runs import REPOSITORY, Launched, survivors, write_lines
from tests.support.scripted import save_chat_model

_PATIENCE_S = 300
_POLL_S = 0.02


class SoakedRun:
    """The `with` block starts the first launcher, and kills the last."""

    def __init__(self, form, seed, home, namespace):
        self.form, self.namespace, self.folder = form, namespace, namespace.run_folder
        self.orders, self.temporary = Orders(home / "orders"), home / "tmp"
        self.orders.folder.mkdir()
        self.temporary.mkdir()
        self.outputs, self.survivors = [], []
        """What each launcher that has ended printed, and the commands of the processes that outlived one."""
        self._config = _write_config(form, seed, home)

    def __enter__(self):
        self.launch()
        return self

    def __exit__(self, *_):
        self.launcher.__exit__()

    def launch(self):
        """Always the same command."""
        variables = [f"TMPDIR={self.temporary}", f"{VARIABLE}={self.orders.folder}", "OMP_NUM_THREADS=1"]
        wrapper = [*self.namespace.enter, "env", f"--chdir={REPOSITORY}", *variables]
        self.launcher = Launched(self._config, wrapper=wrapper)

    def wait_for_exit(self, meanwhile=lambda: None):
        """Returns the launcher's status."""
        self.wait_until(lambda: self.launcher.process.poll() is not None, meanwhile)
        self.outputs.append(self.launcher.output)
        for process in survivors(self.namespace.processes()):
            self.survivors.append(process.cmdline())
            process.kill()
        return self.launcher.process.returncode

    def wait_until(self, condition, meanwhile=lambda: None):
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            meanwhile()
            has_ended = self.launcher.process.poll() is not None
            if value := condition():
                return value
            assert not has_ended, f"The launcher has ended:\n{self.launcher.output[-3000:]}"
            assert time.monotonic() < deadline, f"The run is stuck:\n{self.launcher.output[-3000:]}"
            time.sleep(_POLL_S)

    def step(self):
        """The latest that the present launcher has done, or 0."""
        latest = re.match(r"(?s).*\nstep (\d+)/", self.launcher.output)
        return int(latest[1]) if latest else 0

    def wait_for_step(self, step):
        self.wait_until(lambda: self.step() >= step)

    def watch_output(self, pattern):
        """Gives a function that finds the pattern in what the launcher prints from now on."""
        start = len(self.launcher.output)
        return lambda: re.search(pattern, self.launcher.output[start:])

    def rows(self, name):
        """Without a last line that is still being written."""
        path = self.folder / name
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    @contextmanager
    def held(self):
        """Stalls the agents' tool, so that a wait for the clock uses up no steps, however fast they are."""
        self.orders.hold.touch()
        try:
            yield
        finally:
            self.orders.hold.unlink()

    def serving_engines(self):
        """All of them, oldest first, once those that are being restarted are back at work."""

        def all_answering():
            engines = self.launcher.engines()
            return len(engines) == self.form.engines and all(map(_answers, engines)) and engines

        with self.held():
            engines = self.wait_until(all_answering)
        self.wait_for_step(self.step() + 1)
        return sorted(engines, key=psutil.Process.create_time)


def _answers(engine):
    """The request waits while the engine loads."""
    try:
        [(host, port)] = [
            each.laddr for each in engine.net_connections() if each.status == psutil.CONN_LISTEN
        ]
        with closing(HTTPConnection(host, port, timeout=_PATIENCE_S)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
    except (psutil.NoSuchProcess, ValueError, ConnectionError):  # It is on its way out.
        return False


def _write_config(form, seed, home):
    prompts = write_lines(home / "prompts.jsonl", [{"prompt": f"Say {n}."} for n in range(form.prompts)])
    evaluator = [sys.executable, "-m", "tests.soak.evaluator", "{folder}"]
    config = {
        "run": {"steps": form.steps, "seed": seed},
        "model": {"path": str(save_chat_model(home / "model", 512)), "device": "cpu", "precision": "fp32"},
        "data": {"path": str(prompts)},
        "task": {
            "agent": "tests.soak.agent:agent",
            "reward": "tests.soak.reward:reward",
            "reward_workers": 2,
            "reward_timeout_s": 2.0,
        },
        "rollout": {
            "prompts_per_step": PROMPTS_PER_STEP,
            "samples_per_prompt": 2,
            "max_new_tokens": 3,
            "engines": form.engines,
            "engine_timeout_s": 4.0,
            # It is full within the warm-up. A larger one would pass for growth as its pages are first used.
            "kv_cache_tokens": 2048,
        },
        "schedule": {"max_staleness": MAX_STALENESS},
        "train": {"lr": 1e-4},
        "weights": {"transport": "disk"},
        "checkpoint": {"every": form.every, "keep": 2},
        "eval": {"mode": "external", "command": evaluator, "every": form.every, "timeout_s": 6.0},
    }
    (home / "config.toml").write_text(tomli_w.dumps(config))
    return home / "config.toml"
