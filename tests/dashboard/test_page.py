"""The dashboard in Chromium, on real runs. With SCREENSHOTS set to a folder, it saves what it saw there."""

import os
import re
import shutil
from pathlib import Path

import PIL.Image
import pytest
from playwright.sync_api import expect

import milepost
from tests.dashboard import markup_task
from tests.dashboard.markup_task import MARKUP
from tests.support import pipelines
from tests.support.runs import PROMPTS, REWARDS, Finished, write_config, write_lines
from tests.support.scripted import TOKENIZER, save_chat_model, scripted

pytestmark = pytest.mark.integration
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markup")
    config = {
        "run": {"dir": folder / "<b>agent", "steps": 5},
        "model": {"path": str(save_chat_model(folder / "model", 2048)), "device": "cpu", "precision": "fp32"},
        "data": {"path": f"{markup_task.__file__}:prompts"},
        "task": {"agent": f"{markup_task.__file__}:agent"},
        "rollout": {"prompts_per_step": 1, "samples_per_prompt": 4, "max_new_tokens": 400},
        "schedule": {"max_staleness": 2},
        "train": {"lr": 1e-3},
    }
    with scripted(markup_task.script):
        return Finished(milepost.train(config))


@pytest.fixture(scope="module")
def evaluated(tiny, tmp_path_factory):
    config = write_config(tmp_path_factory.mktemp("evaluated"), tiny, PROMPTS)
    held_out = write_lines(config.with_name("unseen.jsonl"), [{"prompt": "five"}, {"prompt": "six"}])
    settings = ["run.steps=4", f"eval.data={held_out}", "eval.every=2", f"task.reward={REWARDS}:varied"]
    return Finished(milepost.train(config, settings))


def look(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def open_tab(page, name):
    page.get_by_role("link", name=name).click()


def point(page, canvas, share, y=60):
    """At a share of the way along its axis. Returns the place."""
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    place = box["x"] + 52 + share * (box["width"] - 64), box["y"] + y
    page.mouse.move(*place)
    return place


def shown(value):
    return f"{value:.3g}"


def test_runs_are_compared_and_evaluations_stand_at_their_own_step(show, agent, evaluated):
    page = show(agent.path, evaluated.path)
    tip, rewards = page.get_by_role("tooltip"), page.get_by_role("img", name="reward/mean")
    point(page, rewards, 3 / 5)
    for run in (agent, evaluated):
        expect(tip).to_contain_text(f"{run.path.name}: {shown(run.column('reward/mean')[2])} at step 3")
    point(page, page.get_by_role("img", name="eval/unseen/reward"), 2.6 / 5)
    expect(tip).to_have_text(re.compile(rf"run: {shown(evaluated.evals()[1]['reward'])}( ± .*)? at step 2$"))
    look(page, "curves")

    page.get_by_role("checkbox").first.uncheck()
    expect(page.get_by_role("img", name="reward/part/effort")).to_have_count(0)
    page.get_by_role("searchbox").fill("queue")
    expect(page.locator("figcaption b")).to_have_text(["queue/finished", "queue/running"])
    page.mouse.click(*point(page, page.get_by_role("img").first, 2 / 4))
    expect(page.locator(".facts")).to_contain_text(evaluated.samples(2)[0]["episode_id"])


def test_diagnoses_and_differing_settings_are_shown(show, agent, evaluated):
    page = show(agent.path, evaluated.path)
    expect(page.locator(".findings").first).to_contain_text("since step 5: Most replies are truncated")
    open_tab(page, "settings")
    expect(page.locator("tr.differs", has_text="schedule.max_staleness").locator("td")).to_have_text(
        ["2", "0"]
    )
    expect(page.locator("tr.differs", has_text="run.seed")).to_have_count(0)


def test_markup_and_script_stay_text_wherever_they_come_from(show, agent):
    page = show(agent.path)
    expect(page.locator("figcaption", has_text=f"reward/part/<u>{MARKUP}")).to_be_visible()
    step, failed = next((n, line) for n in range(1, 6) for line in agent.samples(n) if line["failure"])
    open_tab(page, "episodes")
    page.get_by_role("spinbutton").fill(str(step))
    page.get_by_role("spinbutton").press("Enter")
    page.get_by_role("combobox").first.select_option("unscored")
    expect(page.locator(".episode").first).to_have_attribute("href", re.compile(f"step={step}"))
    page.locator(".episode").first.click()
    expect(page.locator(".facts")).to_contain_text(failed["episode_id"])
    expect(page.locator("pre.warning")).to_contain_text(f"RuntimeError: {MARKUP}")
    asked, reasoning, call, result, reply = page.locator(".message pre").all_text_contents()
    assert [asked[-len(MARKUP) :], reasoning, result] == [MARKUP, MARKUP, f"found {MARKUP}"]
    assert call.startswith('look {"page": "<img src=x')
    assert reply == f"{MARKUP} é→\\u001b[31m\\u202eend"
    look(page, "markup")
    assert page.evaluate("window.ran") is None
    assert page.locator("body :is(img, script, i, u)").count() == 0


def test_an_episodes_branches_and_tokens_are_those_that_were_trained(show, agent):
    page = show(agent.path)
    open_tab(page, "episodes")
    main, aside = agent.samples(5)[:2]
    expect(page.locator(".facts")).to_contain_text(main["episode_id"])
    expect(page.get_by_role("button", name="Turn")).to_have_text(["Turn 1 → 2", "Turn 3"])
    expect(page.locator(".tokens")).to_contain_text(TOKENIZER.decode(main["tokens"][:8]).replace("\n", "↵\n"))
    page.get_by_role("button", name="Turn 3").click()
    tokens = page.locator(".tokens span")
    kinds, shades = zip(
        *tokens.evaluate_all("all => all.map(t => [t.className, t.style.background])"), strict=True
    )
    assert list(kinds) == ["trained" if live else "given" for live in aside["loss_mask"]]
    assert list(map(bool, shades)) == list(map(bool, aside["loss_mask"]))
    alphas = [float(shade.split()[-1].rstrip(")")) for shade in shades if shade]
    logprobs = aside["logprobs"][-len(alphas) :]
    assert alphas == pytest.approx([0.08 + 0.72 * min(1, -logprob / 8) for logprob in logprobs], abs=0.01)
    tokens.last.hover()
    expect(page.get_by_role("tooltip")).to_contain_text(f"log {shown(logprobs[-1])}")
    look(page, "tokens")


def test_the_timeline_shows_tool_waits_and_colours_by_version(show, agent):
    page = show(agent.path)
    open_tab(page, "timeline")
    expect(page.locator(".legend")).to_contain_text("waiting for tools")
    look(page, "timeline")
    read_rows = """(canvas, ys) => ys.map(y => {
        const row = canvas.getContext("2d").getImageData(0, y, canvas.width, 1).data;
        return Array.from({length: canvas.width}, (_, x) => `rgb(${row.slice(4 * x, 4 * x + 3).join(", ")})`);
    })"""
    trainer, episode = page.locator("canvas").evaluate(read_rows, [10, 50])
    colours = page.locator(".legend .swatch").evaluate_all(
        "all => all.map(s => getComputedStyle(s).backgroundColor)"
    )
    assert [colour for colour in dict.fromkeys(trainer) if colour in colours[:5]] == colours[:5]

    box, tip = page.locator("canvas").bounding_box(), page.get_by_role("tooltip")
    page.mouse.move(box["x"] + trainer.index(colours[2]) + 4, box["y"] + 20)
    expect(tip).to_contain_text("weights of version 2")
    sampling = episode.index(colours[0])
    waiting = episode.index("rgb(180, 187, 198)", sampling)
    page.mouse.move(box["x"] + waiting + 2, box["y"] + 50)
    expect(tip).to_contain_text("waiting for tools")
    episode_id = re.search(r"episode (.*), trained", tip.text_content())[1]
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(".facts")).to_contain_text(episode_id)


def test_a_run_is_followed_as_it_goes_on(show, evaluated, tmp_path):
    shutil.copytree(evaluated.path, tmp_path / "run")
    page = show(tmp_path)
    open_tab(page, "episodes")
    expect(page.locator("#runs")).to_contain_text("step 4 of 4")
    longer = Finished(milepost.train(tmp_path / "run/config.toml", ["run.steps=6"]))
    expect(page.locator("#runs")).to_contain_text("step 6 of 6")
    expect(page.locator(".facts")).to_contain_text(longer.samples(6)[0]["episode_id"])


def test_a_diffusion_models_grids_lead_to_its_samples(show, tmp_path):
    config = pipelines.write_config(tmp_path, pipelines.save_pipeline(tmp_path / "model", "sd3"))
    run = Finished(
        milepost.train(config, [f"run.dir={tmp_path / 'run'}", f"eval.data={tmp_path / 'prompts.jsonl'}"])
    )
    page = show(run.path, color_scheme="dark")
    open_tab(page, "images")
    captions = ["Samples of step 2", "Held-out prompts at step 0", "Held-out prompts at step 2"]
    expect(page.locator("figcaption")).to_have_text(captions)
    look(page, "grids")
    grid, last = page.get_by_role("img").first, run.samples(2)[-1]
    grid.click(position={"x": grid.bounding_box()["width"] - 3, "y": 3})
    expect(page.locator(".facts")).to_contain_text(last["seed"])
    expect(page.get_by_role("img", name=last["prompt"])).to_be_visible()
    look(page, "sample")


def test_the_images_in_a_prompt_are_shown(show, tiny_sighted, tmp_path):
    config = write_config(tmp_path, tiny_sighted, PROMPTS)
    PIL.Image.new("RGB", (48, 32), "red").save(tmp_path / "red.png")
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": "What is this?", "image": "red.png"}])
    page = show(milepost.train(config, ["run.steps=1", "rollout.prompts_per_step=1"]))
    open_tab(page, "episodes")
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 48)


def test_a_supervised_runs_tokens_claim_no_probability(show, tiny, tmp_path):
    config = write_config(tmp_path, tiny, PROMPTS)
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": "one", "completion": "two"}])
    page = show(
        milepost.train(config, ["algorithm.name=sft", "data.apply_chat_template=false", "run.steps=1"])
    )
    open_tab(page, "episodes")
    page.locator(".tokens .trained").first.hover()
    expect(page.get_by_role("tooltip")).to_have_text(
        re.compile(r"id \d+written in the data, and in the loss$")
    )


def test_a_run_that_cannot_be_read_hides_no_other_and_shows_no_others_episodes(show, evaluated, tmp_path):
    for name in ("sound", "torn", "unreadable"):
        shutil.copytree(evaluated.path, tmp_path / name)
    (tmp_path / "torn/samples/step-000004.jsonl").write_text("{\n")
    (tmp_path / "unreadable/metrics.jsonl").unlink()
    (tmp_path / "unreadable/metrics.jsonl").mkdir()
    page = show(tmp_path)
    open_tab(page, "episodes")
    expect(page.locator(".facts")).to_be_visible()
    expect(page.locator("#runs")).to_contain_text("Is a directory")
    page.get_by_role("radio").last.click()
    expect(page.get_by_role("alert")).to_contain_text("step-000004.jsonl, line 1 is damaged")
    expect(page.locator(".facts")).to_be_hidden()

    shutil.copytree(evaluated.path, tmp_path / "later")
    expect(page.locator("#runs .swatch")).to_have_count(3)
    assert (
        len(set(page.locator("#runs .swatch").evaluate_all("all => all.map(s => s.style.background)"))) == 3
    )


def test_without_its_token_the_page_says_what_to_open(show, evaluated):
    page = show(evaluated.path)
    expect(page.locator("#runs")).to_contain_text("finished")
    assert "token" not in page.url
    page.evaluate("localStorage.clear()")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("with its token")
    expect(page.locator("#runs")).to_be_empty()
