"""The dashboard's page, and the routes that it reads. A request names a run and a step, never a path."""

import asyncio
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from socket import socket

from aiohttp import web

from milepost.dashboard.episodes import list_episodes, read_episode
from milepost.dashboard.runs import Runs, ViewedRun
from milepost.images import FORMATS
from milepost.observe.run_folder import SAMPLES, TIMELINE
from milepost.observe.samples import GRID_SUFFIX, HELD_OUT, IMAGES
from milepost.observe.steps import list_steps, step_name
from milepost.observe.text import json_line
from milepost.runtime.http import serving_routes, url_of

Handler = Callable[[web.Request], Awaitable[web.Response]]
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_IMAGE_NAME = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(FORMATS)})")
_HEADERS = {
    # Should a model's text ever reach the page as markup, it could run nothing and fetch nothing.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def serve_dashboard(folders: Sequence[Path], listener: socket, show: Callable[[str], None]) -> None:
    """Until the process ends."""
    runs, token, page = Runs(folders), secrets.token_hex(16), _page()

    async def serve() -> None:
        routes = [web.get(path, handler) for path, handler in (page | _api(runs)).items()]
        async with serving_routes(routes, listener, token, open_paths=page):
            # A browser sends no fragment, so the token reaches no proxy's log.
            show(f"Open {url_of(listener)}/#token={token}\nCtrl-C stops the dashboard.")
            await asyncio.Event().wait()

    asyncio.run(serve())


def _page() -> dict[str, Handler]:
    """Its files hold nothing of any run, and so need no token."""

    def serving(body: bytes, kind: str) -> Handler:
        async def handler(_: web.Request) -> web.Response:
            return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

        return handler

    return {
        f"/{file.name}".replace("index.html", ""): serving(file.read_bytes(), kind)
        for file in (files(__package__) / "page").iterdir()
        if (kind := _TYPES.get(Path(file.name).suffix))
    }


def _api(runs: Runs) -> dict[str, Handler]:
    async def pulses(_: web.Request) -> web.Response:
        return _reply({"runs": [{"name": name, **run.pulse()} for name, run in runs.look().items()]})

    def of_a_run(read: Callable[[ViewedRun, web.Request], web.Response]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            if not (run := runs.named(request.query.get("run", ""))):
                raise web.HTTPNotFound(text="There is no such run.")
            try:
                return read(run, request)
            except (FileNotFoundError, KeyError):
                raise web.HTTPNotFound(text="This run has not saved that.") from None
            except (OSError, ValueError) as error:
                raise web.HTTPUnprocessableEntity(text=ascii(str(error))[1:-1]) from None

        return handler

    return {
        "/api/runs": pulses,
        "/api/run": of_a_run(_run),
        "/api/curves": of_a_run(_curves),
        "/api/saved": of_a_run(_saved),
        "/api/timeline": of_a_run(_timeline),
        "/api/episodes": of_a_run(_episodes),
        "/api/episode": of_a_run(_episode),
        "/api/grid": of_a_run(_grid),
        "/api/image": of_a_run(_image),
    }


def _run(run: ViewedRun, _: web.Request) -> web.Response:
    return _reply(run.describe())


def _curves(run: ViewedRun, request: web.Request) -> web.Response:
    columns = run.metrics.columns()
    return _reply(
        {name: columns[name] for name in ["step", *request.query.getall("metric", [])] if name in columns}
    )


def _saved(run: ViewedRun, _: web.Request) -> web.Response:
    """The steps that have each thing."""
    samples = run.path / SAMPLES
    return _reply(
        {
            "timeline": list(list_steps(run.path / TIMELINE, ".jsonl")),
            "episodes": list(list_steps(samples, ".jsonl")),
            "grids": list(list_steps(samples, GRID_SUFFIX)),
            "held_out": {name: list(list_steps(folder, GRID_SUFFIX)) for name, folder in _sets(run).items()},
        }
    )


def _timeline(run: ViewedRun, request: web.Request) -> web.Response:
    lanes = []
    for line in _of_step(run.path / TIMELINE, request, ".jsonl").read_bytes().splitlines():
        with suppress(ValueError):  # It is being written, or was torn by a kill.
            lanes.append(json.loads(line))
    return _reply({"lanes": lanes})


def _episodes(run: ViewedRun, request: web.Request) -> web.Response:
    path = _of_step(run.path / SAMPLES, request, ".jsonl")
    return _reply({"episodes": list_episodes(path, request.query.get("find", ""))})


def _episode(run: ViewedRun, request: web.Request) -> web.Response:
    return _reply(
        {"lines": read_episode(_of_step(run.path / SAMPLES, request, ".jsonl"), request.query["id"])}
    )


def _grid(run: ViewedRun, request: web.Request) -> web.Response:
    folder = _sets(run)[request.query["set"]] if "set" in request.query else run.path / SAMPLES
    return _picture(_of_step(folder, request, GRID_SUFFIX))


def _image(run: ViewedRun, request: web.Request) -> web.Response:
    if not _IMAGE_NAME.fullmatch(name := request.query["name"]):
        raise FileNotFoundError(name)
    return _picture(run.path / IMAGES / name)


def _sets(run: ViewedRun) -> dict[str, Path]:
    return {folder.name: folder for folder in sorted((run.path / SAMPLES / HELD_OUT).glob("*"))}


def _of_step(folder: Path, request: web.Request, suffix: str) -> Path:
    return folder / f"{step_name(int(request.query['step']))}{suffix}"


def _picture(path: Path) -> web.Response:
    return web.Response(body=path.read_bytes(), content_type=f"image/{path.suffix[1:]}", headers=_HEADERS)


def _reply(content: dict[str, object]) -> web.Response:
    return web.Response(body=json_line(content), content_type="application/json", headers=_HEADERS)
