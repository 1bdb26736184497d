// Keeps the list of runs fresh, and shows one view of them.

import { get, keepToken } from "./api.js";
import { nthColour } from "./colours.js";
import { Curves } from "./curves.js";
import { counted, duration, element, fill, hideTip, note, number, swatch } from "./dom.js";
import { Episodes } from "./episodes.js";
import { Images } from "./images.js";
import { here, linkTo } from "./place.js";
import { Settings } from "./settings.js";
import { Timeline } from "./timeline.js";

const POLL_MS = 2000;
const MOST_COMPARED_AT_FIRST = 7;
// A view has an `element`, and `show`, which takes the ticked runs if it `compares`, and otherwise one.
const VIEWS = { curves: Curves, timeline: Timeline, episodes: Episodes, images: Images, settings: Settings };

const part = (id) => document.getElementById(id);
const views = new Map(); // Kept, so that each has its zoom and search when the reader comes back.
let runs = new Map();
let coloursGiven = 0;
let view, shown, isRefreshing, isOutdated;

async function readRuns() {
  const pulses = (await get("runs")).runs;
  const recent = pulses.toSorted((a, b) => a.quiet_s - b.quiet_s).slice(0, MOST_COMPARED_AT_FIRST);
  const labels = withoutSharedFolders(pulses.map((pulse) => pulse.name));
  const earlier = runs;
  runs = new Map();
  pulses.forEach((pulse, index) => {
    const run = earlier.get(pulse.name) ?? {
      colour: nthColour(coloursGiven++),
      isTicked: recent.includes(pulse),
    };
    runs.set(pulse.name, Object.assign(run, pulse, { label: labels[index] }));
  });
  await Promise.all([...runs.values()].filter((run) => run.read !== run.revision).map(readRun));
}

/** One that cannot be read does not hide the others. */
async function readRun(run) {
  try {
    Object.assign(run, await get("run", { run: run.name }), { read: run.revision, problem: null });
  } catch (error) {
    run.problem = error.message;
  }
}

function withoutSharedFolders(names) {
  let paths = names.map((name) => name.split("/"));
  while (paths.length && paths.every((path) => path.length > 1 && path[0] === paths[0][0])) {
    paths = paths.map((path) => path.slice(1));
  }
  return paths.map((path) => path.join("/"));
}

function showRuns(chosen) {
  const rows = [...runs.values()].map((run) => {
    if (run.problem)
      return element("p", {}, element("b", {}, run.label), " ", element("small.warning", {}, run.problem));
    const lasting = run.diagnoses.filter((diagnosis) => diagnosis.ended === null).length;
    const toggle = () => {
      if (view.compares) run.isTicked = !run.isTicked;
      else location.hash = linkTo({ run: run.name, episode: null });
      refresh();
    };
    return element(
      "label.run",
      { title: run.name },
      element("input", {
        type: view.compares ? "checkbox" : "radio",
        checked: chosen.includes(run),
        onchange: toggle,
      }),
      element("b", {}, swatch(run.colour), run.label),
      element("small", {}, `step ${number(run.step)} of ${number(run.settings["run.steps"])}`),
      element(
        "small",
        {},
        run.is_finished ? "finished" : `last wrote ${duration(Math.max(1, run.quiet_s))} ago`,
      ),
      lasting > 0 && element("small.warning", {}, counted(lasting, "diagnosis", "diagnoses")),
    );
  });
  const focused = [...part("runs").querySelectorAll("input")].indexOf(document.activeElement);
  fill(part("runs"), rows.length ? rows : note("No run has started here yet."));
  part("runs").querySelectorAll("input")[focused]?.focus();
}

function showTabs() {
  const current = Object.hasOwn(VIEWS, here().tab) ? here().tab : "curves";
  if (!part("tabs").children.length)
    fill(
      part("tabs"),
      Object.keys(VIEWS).map((tab) => element("a", {}, tab)),
    );
  for (const link of part("tabs").children) {
    const tab = link.textContent;
    Object.assign(link, { href: linkTo({ tab }), ariaCurrent: tab === current ? "page" : null });
  }
  if (view instanceof VIEWS[current]) return;
  hideTip();
  view = views.get(current) ?? new VIEWS[current]();
  views.set(current, view);
  fill(part("view"), view.element);
}

async function showAll() {
  keepToken();
  await readRuns();
  showTabs();
  const sound = [...runs.values()].filter((run) => !run.problem);
  const ticked = sound.filter((run) => run.isTicked);
  const one = here().run ? sound.find((run) => run.name === here().run) : (ticked[0] ?? sound[0]);
  const chosen = view.compares ? ticked : [one].filter(Boolean);
  showRuns(chosen);
  const wanted = JSON.stringify([location.hash, chosen.map((run) => [run.name, run.revision])]);
  if (wanted === shown) return;
  shown = null;
  try {
    if (!view.compares && !one) throw new Error(`There is no run ${here().run ?? "here"} to show.`);
    await view.show(view.compares ? chosen : one);
    shown = wanted;
  } finally {
    view.element.classList.toggle("failed", !shown); // Or what it showed before would pass for this.
  }
}

/** One at a time, so that a slow answer never overwrites a newer one. */
async function refresh() {
  isOutdated = true;
  if (isRefreshing) return;
  isRefreshing = true;
  while (isOutdated) {
    isOutdated = false;
    const problem = await showAll().catch((error) => error.message);
    fill(part("problem"), problem).hidden = !problem;
  }
  isRefreshing = false;
}

addEventListener("hashchange", refresh);
setInterval(() => document.hidden || refresh(), POLL_MS);
refresh();
