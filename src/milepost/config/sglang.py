"""The settings of SGLang servers. The options named here are those of SGLang 1.0."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import field_validator, model_validator

from milepost.config.values import URL, Section, Words

_ALIASES = {
    "tensor-parallel-size": "tp-size",
    "pipeline-parallel-size": "pp-size",
    "data-parallel-size": "dp-size",
    "attention-data-parallel-size": "attn-dp-size",
    "expert-parallel-size": "ep-size",
    "ep": "ep-size",
    "model": "model-path",
}
_SIZES = ("tp-size", "pp-size", "dp-size", "attn-dp-size", "ep-size")
_OURS = {
    **dict.fromkeys(["model-path", "tokenizer-path", "revision"], "Set model.path instead"),
    "dtype": "Set model.precision instead",
    "trust-remote-code": "Set model.trust_remote_code instead",
    "device": "Set model.device instead",
    "mm-process-config": "Set model.image_args instead",
    "context-length": "Set rollout.max_context_tokens instead",
    "max-running-requests": "Set rollout.max_running_requests instead",
    "max-total-tokens": "Set rollout.kv_cache_tokens instead",
    **dict.fromkeys(["base-gpu-id", "gpu-id-step"], "Set rollout.gpus instead"),
    **dict.fromkeys(["host", "port", "weight-version", "config"], "Milepost sets it"),
    **dict.fromkeys(
        ["nnodes", "node-rank", "use-ray", "ssl-certfile", "grpc-mode"],
        "Milepost starts plain HTTP servers, each on one machine. Start others yourself, and set sglang.urls",
    ),
    "enable-dp-attention": "SGLang 1.0 takes --attn-dp-size N for it, in the place of --dp-size N",
}
UNSOUND_OPTIONS = {
    **dict.fromkeys(
        [
            "preferred-sampling-params",
            "enable-watermark",
            "speculative-accept-threshold-single",
            "speculative-accept-threshold-acc",
            "dllm-algorithm",
        ],
        "tokens would not be drawn from the distribution that is trained",
    ),
    **dict.fromkeys(
        ["json-model-override-args", "training-free-loop", "is-embedding"],
        "the server would not run the model that is trained",
    ),
    **dict.fromkeys(
        [
            "hicache-storage-backend",
            "enable-lmcache",
            "enable-flexkv",
            "enable-unified-cache-external-linker",
        ],
        "that cache would outlive the weights which filled it",
    ),
    "kt-weight-path": "some experts would come from that path, and never be updated",
    "disaggregation-mode": "such a server does only half of each request",
    "skip-tokenizer-init": "stop strings would go unseen",
}
"""No server may run with these, whoever started it."""
_KNOWN = [*_ALIASES, *_SIZES, *_OURS, *UNSOUND_OPTIONS, "mem-fraction-static", "speculative-algorithm"]


class Parallelism(NamedTuple):
    """Of one server. Expert parallelism and data-parallel attention divide its tensor-parallel ranks."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    attention_data: int = 1

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def takes_broadcasts(self) -> bool:
        """SGLang refuses them for replicas, and gives the stages of a pipeline the same ranks in a group."""
        return self.data == self.pipeline == 1

    @property
    def caches(self) -> int:
        """Its data-parallel ranks, of either kind. Each has a cache of its own."""
        return self.data * self.attention_data


def split_options(args: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each option's name and values. SGLang takes aliases, `--name=value`, and any unique start of a name."""
    options: list[tuple[str, list[str]]] = []
    for word in args:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            meant = {_ALIASES.get(known, known) for known in _KNOWN if known.startswith(name)}
            name = meant.pop() if len(meant) == 1 else _ALIASES.get(name, name)
            options.append((name, [value] if equals else []))
        elif options:
            options[-1][1].append(word)
        else:
            raise ValueError('must start with an option, as in ["--tp-size", "2"]')
    return options


class SglangConfig(Section):
    command: Words = ()
    """The program that starts a server. Unless given, `python -m sglang.launch_server` with this Python."""
    args: Words = ()
    """Passed on to each server, such as `["--tp-size", "2"]`."""
    urls: Words = ()
    """Servers that already run, which take the place of those that the run would start."""
    router_command: Words = ()
    """Starts SGLang's own router, such as `["smg", "launch"]`. Unless given, Milepost routes by itself."""

    @property
    def options(self) -> dict[str, list[str]]:
        return dict(split_options(self.args))

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(*(_size(self.options, name) for name in _SIZES[:4]))

    @property
    def expert_ranks(self) -> int:
        return _size(self.options, "ep-size")

    @property
    def gpus_per_engine(self) -> int:
        return self.parallelism.gpus

    def without_speculation(self) -> Self:
        kept = (option for option in split_options(self.args) if "speculative" not in option[0])
        args = tuple(word for name, values in kept for word in (f"--{name}", *values))
        return self.model_copy(update={"args": args})

    def check_against(self, backend: str, engines: int, gpus: tuple[int, ...]) -> None:
        """Raises ValueError unless these settings of `[rollout]` go with this section."""
        if backend != "sglang" and self != SglangConfig():
            raise ValueError('[sglang] has no effect unless rollout.backend is "sglang"')
        for_launching = {
            "sglang.command": self.command,
            "sglang.args": self.args,
            "rollout.gpus": gpus,
            "rollout.engines": engines not in (1, len(self.urls)),
        }
        for key, is_set in for_launching.items():
            if self.urls and is_set:
                raise ValueError(f"{key} has no effect on the running servers of sglang.urls. Remove one")

    def check_precision(self, key: str, name: str) -> None:
        """Raises ValueError unless servers can take updates in the low precision that `key` is set to."""
        if name != "fp8":
            why = (
                "implements only for Intel's GPUs in the layout that Milepost writes"
                if name == "mxfp8"
                else "repacks for its kernels as it loads, so that Milepost cannot prove what a server holds"
            )
            raise ValueError(
                f'{key} is "{name}", which SGLang {why}. Use "fp8", or set rollout.backend to "native"'
            )
        if self.urls:
            raise ValueError(
                f'{key} is "fp8", for which servers must start from weights that the run packs. '
                "Remove it, or sglang.urls"
            )

    @model_validator(mode="before")
    @classmethod
    def _holds_no_secret(cls, table: object) -> object:
        """Before any other check, whose message would repeat the value."""
        for name, words in table.items() if isinstance(table, dict) else ():
            if re.search(r"[@?#]" if name == "urls" else r"--(admin-)?api|api-key", str(words)):
                raise ValueError(
                    f"sglang.{name} must hold no key, password or query, since the config is saved. Servers "
                    "that the run starts get random keys. "
                    "For others, set SGLANG_ADMIN_API_KEY and SGLANG_API_KEY"
                )
        return table

    @field_validator("args")
    @classmethod
    def _can_be_passed_on(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        options = dict(split_options(args))
        for name in options:
            if any(map(str.isspace, name)):
                raise ValueError('must hold each word by itself, as in ["--tp-size", "2"]')
            if name in _OURS:
                raise ValueError(f"must not hold --{name}. {_OURS[name]}")
            if name in UNSOUND_OPTIONS:
                raise ValueError(f"must not hold --{name}: {UNSOUND_OPTIONS[name]}")
        sizes = {name: _size(options, name) for name in _SIZES}
        for name in ("attn-dp-size", "ep-size"):
            if sizes["tp-size"] % sizes[name]:
                raise ValueError(
                    f"must give a --tp-size that is a multiple of --{name}, which divides those GPUs"
                )
        return args

    @field_validator("urls")
    @classmethod
    def _are_plain_and_distinct(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(URL.fullmatch, urls)):
            raise ValueError('must look like ["http://host:30000"]')
        urls = tuple(url.rstrip("/") for url in urls)
        if len(set(urls)) < len(urls):
            raise ValueError("must name each server once")
        return urls


def _size(options: dict[str, list[str]], name: str) -> int:
    match options.get(name, ["1"]):
        case [digits] if digits.isdecimal() and int(digits):
            return int(digits)
    raise ValueError(f"must give --{name} one whole number, of at least 1")
