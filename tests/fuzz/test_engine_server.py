"""Any body gets strict JSON with a 200 or a 400, and leaves an engine sound, with whole weights."""

import copy
import json
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import torch

from milepost.engines.http.weight_routes import WeightRoutes
from milepost.models import Pretrained
from milepost.runtime.http import serving_routes
from milepost.weights import TransportError
from milepost.weights.delta import Mirror
from tests.engines.http.served import TOKEN, Served, served, url_of
from tests.fuzz.mutation import as_json, mutated_json, mutated_value
from tests.support.sighted import picture
from tests.weights.publishing import Publisher

DRAWING = {"max_new_tokens": 2, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "sampling_seed": 1}
STOPPING = {"max_new_tokens": 2, "stop": ["a"], "stop_token_ids": [7], "ignore_eos": False}
CUSTOM = {"only_listed_stop_tokens": True, "kept_version": 0, "routes_from": 1}
SCORING = {"max_new_tokens": 0, "custom_params": {"scored_ids": [[4, 5], [6, 7]]}}
LOGPROBS = {"input_ids": [5, 6, 7], "return_logprob": True}
GENERATE = [
    LOGPROBS | {"sampling_params": DRAWING, "return_sampling_mask": True, "rid": "a"},
    LOGPROBS | {"sampling_params": STOPPING | {"custom_params": CUSTOM}},
    LOGPROBS | {"sampling_params": SCORING, "logprob_start_len": 0, "top_logprobs_num": 2},
    {"text": ["Hi", "é"], "sampling_params": [DRAWING, STOPPING], "rid": ["a", "b"]},
    {"input_ids": [[5], [6, 7]], "sampling_params": DRAWING},
]
CONTROLS = [
    ("/detokenize", {"tokens": [[5, 6], []], "skip_special_tokens": False}),
    ("/abort_request", {"rid": "a", "abort_all": False}),
    ("/pause_generation", {"mode": "retract"}),
    ("/pause_generation", {"mode": "abort"}),
    ("/release_memory_occupation", {"tags": ["kv_cache"]}),
    ("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}),
]


@pytest.fixture
def enter(run):
    stack = AsyncExitStack()
    yield lambda context: run(stack.enter_async_context(context))
    run(stack.aclose())


def is_accepted(status, reply):
    assert status in (200, 400), reply
    json.dumps(reply, allow_nan=False)
    assert status == 200 or reply["error"]["message"]
    return status == 200


def fuzz_server(fuzz, run, server, valid, quick_count):
    def draw(rng):
        route, body = rng.choice(valid)
        return route, mutated_json(rng, body, [other for path, other in valid if path == route])

    def check(route, body):
        status, reply = run(server.call(route, body))
        run(server.engine.resume())
        run(server.engine.wake())
        assert not server.engine.fault
        assert not server.engine.requests
        return is_accepted(status, reply)

    fuzz(draw, check, quick_count)


def test_generation_and_controls(fuzz, run, enter, tiny_mixture):
    server = enter(served(tiny_mixture, max_context_tokens=32))
    fuzz_server(fuzz, run, server, [*(("/generate", body) for body in GENERATE * 2), *CONTROLS], 60)


def test_images(fuzz, run, enter, tiny_sighted):
    server, image = enter(served(tiny_sighted, max_context_tokens=32)), picture("red")
    tokens = Pretrained(str(tiny_sighted)).architecture.vision.tokens_of(image).tolist()
    params = DRAWING | {"custom_params": {"image_spans": [[1, 1 + len(tokens)]]}}
    drawing = LOGPROBS | {
        "input_ids": [5, *tokens, 6, 7],
        "image_data": [image.url],
        "sampling_params": params,
    }
    scoring = drawing | {
        "sampling_params": params | {"max_new_tokens": 0},
        "logprob_start_len": 1 + len(tokens),
    }
    fuzz_server(fuzz, run, server, [("/generate", drawing), ("/generate", scoring)], 30)


class TwoTensors:
    """A served model, its engine and its network in one. Unlike an engine, it can go back to version 0."""

    device = torch.device("cpu")

    def __init__(self, trained):
        self.engine = self.network = self
        self.trained = trained
        self.reset()

    def reset(self):
        self.weights = {name: torch.zeros_like(tensor) for name, tensor in self.trained.items()}
        self.end_update(0)

    def published_weights(self):
        return self.weights

    async def stop(self, version):
        self.updating = True

    def end_update(self, version):
        self.version, self.updating = version, False

    def read_folder(self, folder):
        return self.trained.items()

    def open_mirror(self):
        return Mirror(None)


def test_weight_routes(fuzz, run, enter, tmp_path, monkeypatch):
    def refuse_to_connect(*_):
        raise TransportError("nothing may connect to a mutated address")

    monkeypatch.setattr("milepost.weights.inlet.Member", refuse_to_connect)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = TwoTensors({"matrix": torch.arange(12.0).view(4, 3), "scalar": torch.tensor(2.0).bfloat16()})
    parcel = Publisher("disk", tmp_path).publish(1, model.trained.items()).model_dump(mode="json")
    pieces = [{key: own for key, own in entry.items() if key != "offset"} for entry in parcel["manifest"]]
    specs = [{key: piece[key] for key in ("name", "dtype", "shape")} for piece in pieces]
    group = {"name": "g", "address": "trainer.invalid", "port": 1, "size": 2, "backend": "gloo"}
    address = parcel.pop("address")
    valid = [
        *[("/update_weights", {"parcels": [parcel]})] * 6,
        ("/update_weights_from_disk", {"weight_version": "1"}),
        ("/update_weights_from_delta", {"version": 1}),
        (
            "/update_weights_from_peers",
            {"version": 1, "group_name": "g", "arrivals": [{"rank": 0, "pieces": pieces}]},
        ),
        ("/join_update_group", {"group": group, "rank": 1, "timeout_s": 1.0}),
        ("/leave_update_group", {"group_name": "g"}),
        ("/receive_broadcast", {"version": 1, "group_name": "g", "buckets": [specs]}),
        ("/commit_broadcast", {"version": 1, "pieces": pieces}),
    ]

    def draw(rng):
        """Places are added afterwards, so that the server opens nothing outside this test's folder."""
        route, body = rng.choice(valid)
        if rng.random() < 0.7:
            body, folder = mutated_value(rng, body), tmp_path
        else:
            body, folder = copy.deepcopy(body), tmp_path / rng.choice(["", ".", "none", "\0", "x" * 300])
        if isinstance(body, dict):
            key = {"/update_weights_from_disk": "model_path", "/update_weights_from_delta": "folder"}.get(
                route
            )
            body |= {key: str(folder)} if key else {}
            for own in body["parcels"] if isinstance(body.get("parcels"), list) else ():
                if isinstance(own, dict):
                    own["address"] = {"path": str(folder / Path(address["path"]).name)}
        return route, as_json(body).encode()

    def check(route, body):
        model.reset()
        accepted = is_accepted(*run(server.call(route, body)))
        for name, tensor in model.trained.items():
            assert torch.equal(model.weights[name], tensor * bool(model.version))
        return accepted

    with socket.create_server(("127.0.0.1", 0)) as listener:
        routes, server = WeightRoutes(model, "127.0.0.1"), Served(url_of(listener), model, None)
        enter(serving_routes(routes.table(), listener.dup(), TOKEN))
    fuzz(draw, check, 80)
    run(routes.close())
