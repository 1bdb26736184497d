"""The `milepost` command. Each command imports its heavy parts itself, so that help and errors are quick."""

import os
import signal
import socket
import sys
import tomllib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import milepost
from milepost.config import ModelConfig, RolloutConfig, load_config, load_runs
from milepost.errors import InputError, RunError
from milepost.observe.text import discard_output, json_line, print_text

app = typer.Typer(
    help="Post-train language and diffusion models with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings over the file's, such as train.lr=1e-5."),
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face folder or hub name.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu or cuda.")]
Port = Annotated[int, typer.Option(metavar="N", help="0 picks a free one.")]
Host = Annotated[str, typer.Option(metavar="H", help="The address to listen on.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python files that come with the model.")
]
ImageArgs = Annotated[
    str,
    typer.Option(metavar="TABLE", help="Settings for its image processor: '{do_image_splitting = false}'."),
]


def main() -> None:
    app(prog_name="milepost")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"milepost {version('milepost')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write them.")] = Path(),
) -> None:
    """Write a commented config and a task file that run as they are."""
    with _reporting_failures():
        from milepost.starter import write_starter

        print_text(write_starter(folder), sys.stdout)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model as a config file describes. The same command again resumes."""
    with _reporting_failures():
        milepost.train(config, overrides or ())


@app.command()
def view(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR", help="Runs, or folders of runs.")],
    port: Port = 8642,
    host: Host = "127.0.0.1",
) -> None:
    """Show live and finished runs in a browser: curves, diagnoses, a timeline and episodes."""
    with _serving(host, port) as listener:
        from milepost.dashboard import serve_dashboard

        serve_dashboard(run_dirs, listener, lambda text: print_text(text, sys.stdout))


@app.command("eval")
def evaluate(config: ConfigFile, overrides: Overrides = None) -> None:
    """Measure a config's model on its held-out sets, one JSON line each."""
    with _reporting_failures():
        settings = load_config(config, overrides or ())

        from milepost.assembly import evaluate_model
        from milepost.evaluation import Skipped, describe_result

        print_text(f"Measuring {settings.model.path}", sys.stderr)
        if (final := settings.run.dir / "final").exists() and str(final) != settings.model.path:
            merge = f"run `milepost export {final.parent} OUT --merge fp32`, and add model.path=OUT"
            merge += " to a config without rollout.precision" * bool(settings.rollout.precision)
            how = merge if settings.lora else f"add model.path={final}"
            print_text(f"To measure this run's trained model instead, {how}", sys.stderr)
        results = evaluate_model(settings)
        for result in results:
            print_text(describe_result(result), sys.stderr)
        _write_until_closed(json_line(result.row()) for result in results)
        if skipped := [result.name for result in results if isinstance(result, Skipped)]:
            raise RunError(f"Not measured: {', '.join(skipped)}.")


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME|GIB", help="Such as H100, or 79. Unless given, this machine's."),
    ] = None,
    machine_gpus: Annotated[int | None, typer.Option(metavar="N", help="The GPUs in a machine.")] = None,
    server_gpus: Annotated[
        int | None, typer.Option(metavar="N", help="The GPUs of each server in sglang.urls.")
    ] = None,
    host_gib: Annotated[float | None, typer.Option(metavar="GIB", help="A machine's host memory.")] = None,
) -> None:
    """Show a run's placement, memory and batches, without weights. The status is 1 if it does not fit."""
    with _reporting_failures():
        configs = load_runs(config, given := overrides or [])

        from milepost import planning

        model = next(iter(configs.values())).model
        machines = planning.Machines.of(model, gpu, machine_gpus, server_gpus, host_gib)
        planner = planning.Planner(configs)
        forecast = planner.forecast(machines)
        print_text(planning.describe_forecast(forecast, planner.caveats(machines)), sys.stdout)
        if not forecast.fits:
            advice = planning.advise(planner, forecast, lambda more: load_runs(config, [*given, *more]))
            print_text(planning.describe_advice(advice), sys.stdout)
    raise typer.Exit(0 if forecast.fits else 1)


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for the model.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="The newest unless given.")] = None,
    merge: Annotated[
        str | None, typer.Option(metavar="fp32|bf16", help="Add an adapter to its base, in this precision.")
    ] = None,
    packed: Annotated[bool, typer.Option("--packed", help="Quantise it as the run's engines did.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a checkpoint as a Hugging Face model folder, or as a PEFT adapter."""
    with _reporting_failures():
        if merge not in (None, "fp32", "bf16"):
            raise InputError(f"--merge is {merge!r}, but must be fp32 or bf16.")
        if merge and packed:
            raise InputError(
                "--merge is for an adapter, and --packed for a whole model. Give one of the two."
            )
        from milepost.checkpoints import export_run
        from milepost.hardware import DTYPES

        def warn(text: str) -> None:
            print_text(f"warning: {text}", sys.stderr)

        step = export_run(
            run_dir, out, step, warn, DTYPES[merge] if merge else None, trust_remote_code, packed
        )
        print_text(f"The model of step {step} is in {out}", sys.stdout)


@app.command()
def verify(
    model: Model,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Use a small random copy, made from the config alone.")
    ] = False,
    device: Device = "auto",
    trust_remote_code: TrustRemoteCode = False,
    image_args: ImageArgs = "{}",
) -> None:
    """Check that a model is safe to train here. The status is 1 if it is not."""
    with _reporting_failures():
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"--device is {device!r}, but must be auto, cpu or cuda.")
        if not model.strip():
            raise InputError("MODEL is empty. Give a Hugging Face folder or hub name.")
        config = ModelConfig.model_validate(
            {
                "path": model,
                "device": device,
                "trust_remote_code": trust_remote_code,
                "image_args": _read_image_args(image_args),
            }
        )

        from milepost import verification

        report = verification.verify(config, shrink)
        print_text(str(report), sys.stdout)
    raise typer.Exit(1 if report.failed else 0)


@app.command()
def data(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file or Arrow folder.")],
    prompt_key: Annotated[str | None, typer.Option(metavar="K", help="The prompt's column.")] = None,
    label_key: Annotated[str | None, typer.Option(metavar="K", help="The label's column.")] = None,
    image_key: Annotated[str | None, typer.Option(metavar="K", help="The images' column.")] = None,
    sft: Annotated[bool, typer.Option("--sft", help="Read it as supervised training does.")] = False,
    diffusion: Annotated[bool, typer.Option("--diffusion", help="Read it as a diffusion run does.")] = False,
) -> None:
    """Print a data file's examples as understood, one JSON line each."""
    with _reporting_failures():
        from milepost.data import describe_skipped, read_examples

        dataset = read_examples(
            file,
            prompt_key=prompt_key,
            label_key=label_key,
            image_key=(image_key or "") if diffusion and not sft else image_key,
            demonstrations=sft and not diffusion,
            captions=diffusion,
        )
        fields = ("id", "messages", "label", "tools", "metadata")
        _write_until_closed(
            json_line({name: getattr(example, name) for name in fields}) for example in dataset.examples
        )
        if dataset.skipped:
            print_text(describe_skipped(dataset.path, dataset.skipped), sys.stderr)


@app.command()
def serve(
    model: Model,
    port: Port = 30000,
    host: Host = "127.0.0.1",
    device: Device = "auto",
    precision: Annotated[
        str, typer.Option(metavar="P", help="auto, bf16, fp32, fp8, int4, mxfp8, mxfp4 or nvfp4.")
    ] = "auto",
    keep_bf16: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="Leave matrices with this in their names unquantised."),
    ] = None,
    max_context_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The longest prompt plus reply, if not the model's.")
    ] = None,
    max_running_requests: Annotated[
        int, typer.Option(metavar="N", help="Requests worked on at once. The rest wait.")
    ] = RolloutConfig().max_running_requests,
    kv_cache_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The cache's size, if not chosen from free memory.")
    ] = None,
    kv_on_update: Annotated[
        str, typer.Option(metavar="WHAT", help="recompute or keep running requests' context.")
    ] = RolloutConfig().kv_on_update,
    trust_remote_code: TrustRemoteCode = False,
    image_args: ImageArgs = "{}",
) -> None:
    """Serve a model over HTTP, in SGLang's format. The token is $MILEPOST_TOKEN, or else is printed."""
    with _serving(host, port) as listener:
        from milepost.engines.http.command import serve_from_flags

        serve_from_flags(
            listener,
            model={
                "path": model,
                "device": device,
                "precision": precision,
                "keep_bf16": keep_bf16 or (),
                "trust_remote_code": trust_remote_code,
                "image_args": _read_image_args(image_args),
            },
            rollout={
                "max_context_tokens": max_context_tokens,
                "max_running_requests": max_running_requests,
                "kv_cache_tokens": kv_cache_tokens,
                "kv_on_update": kv_on_update,
            },
            show=lambda text: print_text(text, sys.stdout),
        )


def _read_image_args(table: str) -> dict[str, object]:
    try:
        return dict(tomllib.loads(f"table = {table}")["table"].items())
    except (tomllib.TOMLDecodeError, AttributeError, RecursionError):
        raise InputError(
            "--image-args must be a TOML table, such as '{do_image_splitting = false}'."
        ) from None


@contextmanager
def _serving(host: str, port: int) -> Iterator[socket.socket]:
    for number in (signal.SIGINT, signal.SIGTERM):
        # A server has nothing to save, and an orderly exit would wait for a download or a read of weights.
        signal.signal(number, lambda *_: os._exit(0))
    from milepost.runtime.http import listen

    with _reporting_failures(), listen(host, port) as listener:
        yield listener


def _write_until_closed(lines: Iterable[bytes]) -> None:
    """A reader that has seen enough, such as `head`, is no failure."""
    try:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        discard_output(sys.stdout)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    """Failures end here, because typer would pass off an EOFError or a broken pipe as the user's wish."""
    try:
        yield
    except InputError as error:
        message, status = f"error: {error}", 2
    except RunError as error:
        message, status = f"error: {error}", 1
    except KeyboardInterrupt:
        message, status = "Interrupted.", 1
    except Exception:
        message, status = traceback.format_exc().rstrip(), 1
    else:
        return
    print_text(message, sys.stderr)
    raise typer.Exit(status)
