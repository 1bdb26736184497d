import asyncio
import json
import shutil

import pytest

from milepost import InputError, LimitReached, SandboxError
from milepost.config import SandboxConfig
from milepost.connectors.harbor import HarborTasks
from milepost.connectors.harbor.folder import BrokenTask
from milepost.sandboxes import Spec, make_sandbox
from milepost.tasks import boxes
from tests.connectors.harbor_folders import FROM, IMAGES, OFFLINE, play, run_command, train_recipe, write_task
from tests.support.scripted import save_chat_model

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

REWARD = "/logs/verifier/reward"
RUNS_THE_AGENTS_WORK = {"tests/test.sh": f"sh done && echo 1 > {REWARD}.txt"}


def test_a_simple_dockerfile_is_followed_in_order(tmp_path):
    dockerfile = """
        # A comment.
        from debian:12-slim
        WORKDIR /srv
        ENV EARLY="two words" BOTH=image
        COPY data more/
        COPY a.txt more
        COPY ["*.txt", "/srv/texts/"]
        RUN echo "$EARLY/$LATE/$BOTH/$OWN" \\
            > built
        WORKDIR app
        ENV LATE=late
        COPY a.txt renamed
        RUN ["touch", "$literal"]
        CMD ["sleep", "infinity"]
    """
    files = {f"environment/{name}": "" for name in ("a.txt", "b.txt", "data/inner/c")}
    settings = OFFLINE + 'env = {BOTH = "task", OWN = "own"}'
    write_task(tmp_path, {**files, "environment/Dockerfile": dockerfile, "task.toml": settings})
    command = 'pwd; echo "$LATE $BOTH"; cd /srv; cat built; echo $(find * -type f | sort)'
    assert run_command(tmp_path, command)[1].splitlines() == [
        "/srv/app",
        "late task",
        "two words//image/",
        "app/$literal app/renamed built more/a.txt more/inner/c texts/a.txt texts/b.txt",
    ]


def test_files_beside_a_ready_made_image_go_to_the_working_folder(tmp_path):
    settings = OFFLINE + 'docker_image = "debian:12-slim"\nworkdir = "/job"'
    write_task(tmp_path, {"task.toml": settings, "environment/Dockerfile": None, "environment/done": ""})
    assert run_command(tmp_path, "pwd") == (1.0, "/job\n")


@pytest.mark.parametrize("image", [None, "example/built:1"])
def test_a_provider_with_images_is_given_the_tasks_own(tmp_path, monkeypatch, image):
    asked = []

    def stand_in(config, spec):
        asked.append((spec.image, spec.build, spec.workdir))
        return make_sandbox(SandboxConfig(), Spec(workdir=spec.workdir))

    async def agent(instruction, session, sandbox):
        await sandbox.write("done", "")

    monkeypatch.setattr(boxes, "make_sandbox", stand_in)
    settings = OFFLINE + (f'docker_image = "{image}"' if image else "")
    write_task(tmp_path, {"task.toml": settings, "environment/Dockerfile": FROM + "RUN false"})
    assert play(HarborTasks(tmp_path, agent), tmp_path.name, provider="docker") == 1.0
    assert asked == [(image, None if image else tmp_path / "environment", "/app")]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("RUN echo why; false", r"(?s)line 3 failed .*why"),
        ("COPY Dockerfile /usr/bin/", "cannot be copied to /usr/bin"),
    ],
)
def test_an_environment_that_cannot_be_made_is_not_played(tmp_path, step, message):
    with pytest.raises(BrokenTask, match=message):
        run_command(write_task(tmp_path, {"environment/Dockerfile": FROM + step}), "touch done")


def test_bubblewrap_stands_in_for_no_image_unasked(tmp_path):
    with pytest.raises(InputError, match=r"bubblewrap has no images.* host_images="):
        run_command(write_task(tmp_path), "touch done", host_images=[])


def test_a_task_is_never_run_unsandboxed(tmp_path, monkeypatch):
    monkeypatch.delattr(boxes, "make_sandbox")  # Were the refusal missing, nothing here could be emptied.
    with pytest.raises(InputError, match="this machine's own"):
        play(HarborTasks(write_task(tmp_path)), tmp_path.name, provider="unsandboxed")


@pytest.mark.parametrize("mount", ["task", "task/solution", "task/tests/data", "link"])
def test_a_mount_that_shows_the_tests_or_the_solution_is_refused(tmp_path, mount):
    folder = write_task(tmp_path / "task", {"tests/data/answer": ""})
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(InputError, match="so the agent could read"):
        run_command(folder, "true", mounts=[tmp_path / mount])


@pytest.mark.parametrize(
    "command",
    [
        f"""mkdir -p /logs/verifier; echo '{{"reward": 1}}' > {REWARD}.json; chmod -R a-w /logs/verifier""",
        f"""mkdir -p /logs/verifier; echo '{{"reward": 1}}' > {REWARD}.json""",
        # A link that leads to one folder when it is emptied, and to another when the reward is read.
        "mkdir -p /self/root/app /app/verifier; "
        """echo '{"reward": 1}' > /app/verifier/reward.json; ln -s /proc/self/cwd/self/root/app /logs""",
        "mkdir /tests; echo 'touch done' > /tests/helper.sh",
        "mkdir mine; echo 'touch done' > mine/helper.sh; ln -s /app/mine /tests",
        "setsid sh -c 'until [ -e /tests/test.sh ]; do :; done; touch done' &",
    ],
)
def test_nothing_that_the_agent_planted_or_left_running_earns_a_reward(tmp_path, command):
    test = f"sh /tests/helper.sh; sleep 0.1; if [ -e done ]; then echo 1; else echo 0; fi > {REWARD}.txt"
    assert run_command(write_task(tmp_path, {"tests/test.sh": test}), command)[0] == 0.0


@pytest.mark.parametrize(
    "command",
    ["echo 'sleep 60' > done", "echo 'exit 1' > done", f"echo 'mkfifo {REWARD}.json' > done", "touch /logs"],
)
def test_a_verifier_that_the_agent_hangs_or_spoils_is_scored(tmp_path, command):
    write_task(tmp_path, RUNS_THE_AGENTS_WORK | {"task.toml": OFFLINE + "[verifier]\ntimeout_sec = 1"})
    assert run_command(tmp_path, command, spoiled_reward=-1.0)[0] == -1.0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tests/test.sh": "echo why"}, "(?s)own solution: it wrote neither .*why"),
        ({"tests/test.sh": "true", "solution/solve.sh": None}, "even in an untouched sandbox"),
        ({"tests/test.sh": f"echo nan > {REWARD}.txt"}, "nan is not a finite number"),
        ({"tests/test.sh": f"touch {REWARD}.txt"}, "reward file cannot be used"),
        ({"tests/test.sh": f"""echo '{{"a": 1}}' > {REWARD}.json"""}, r"one of \['a'\] as reward_key"),
    ],
)
def test_a_verifier_that_never_gives_a_reward_is_a_failure(tmp_path, changes, message):
    with pytest.raises(BrokenTask, match=message):
        run_command(write_task(tmp_path, changes), "touch done")


def test_one_key_of_reward_json_comes_before_reward_txt(tmp_path):
    rewards = json.dumps({"reward": 0.5, "seconds": 40})
    settings = OFFLINE + f"[verifier.env]\nREWARDS = '{rewards}'"
    test = f'echo "$REWARDS" > {REWARD}.json; echo 1 > {REWARD}.txt'
    write_task(tmp_path, {"task.toml": settings, "tests/test.sh": test})
    assert run_command(tmp_path, "echo $REWARDS") == (0.5, "\n")
    assert run_command(tmp_path, "true", reward_key="seconds")[0] == 40


def test_an_agent_that_runs_out_of_time_is_verified(tmp_path):
    async def agent(instruction, session, sandbox):
        await asyncio.shield(sandbox.write("done", ""))
        await sandbox.run("sleep 30; rm done")

    write_task(tmp_path, {"task.toml": OFFLINE + "[agent]\ntimeout_sec = 1"})
    assert play(HarborTasks(tmp_path, agent, host_images=IMAGES), tmp_path.name) == 1.0


def failing_with(error, folder):
    async def agent(instruction, session, sandbox):
        await sandbox.write("done", "")
        raise error

    return HarborTasks(write_task(folder), agent, host_images=IMAGES)


@pytest.mark.parametrize(
    "error",
    [
        LimitReached,
        RuntimeError("Error code: 400 - {'code': 'episode_limit_reached'}"),  # As an HTTP client tells it.
        ExceptionGroup("sub-agents", [LimitReached()]),
    ],
)
def test_an_agent_that_reaches_a_limit_is_verified(tmp_path, error):
    assert play(failing_with(error, tmp_path), tmp_path.name) == 1.0


@pytest.mark.parametrize("error", [SandboxError, TimeoutError, KeyError])
def test_any_other_failure_is_no_reward(tmp_path, error):
    with pytest.raises(error):
        play(failing_with(error, tmp_path), tmp_path.name)


def test_a_broken_task_is_unscored_and_the_run_goes_on(tmp_path):
    write_task(tmp_path / "tasks/sound")
    write_task(tmp_path / "tasks/broken", {"tests/test.sh": "true"})
    file = tmp_path / "task.py"
    file.write_text(
        "from milepost.connectors.harbor import HarborTasks\n"
        f"tasks = HarborTasks({str(tmp_path / 'tasks')!r}, host_images={IMAGES})\n"
        "examples, agent = tasks.examples, tasks.agent\n"
    )
    settings = [f"data.path={file}:examples", f"task.agent={file}:agent", "run.steps=1"]
    settings += ["rollout.prompts_per_step=2", "rollout.samples_per_prompt=2", "schedule.max_staleness=0"]
    model = save_chat_model(tmp_path / "model")
    run = train_recipe("terminal", model, tmp_path / "run", lambda *_: "Done.", *settings)
    rewards = {(line["example_id"], line["reward"]) for line in run.samples()}
    assert rewards == {("sound", 0.0), ("broken", None)}
