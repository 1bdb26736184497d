// Is it learning? The runs' diagnoses, their metrics and evaluations, and where their time goes.

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { nthColour } from "./colours.js";
import { duration, element, fill, hideTip, labelled, note, number, search, swatch } from "./dom.js";
import { go } from "./place.js";

const USUAL = [
  "teacher_kl",
  "entropy",
  "reply/tokens_mean",
  "reply/truncated",
  "reward/flat_groups",
  "logprob_gap/max",
  "grad_norm",
  "loss",
  "staleness/mean",
  "cache/hit_rate",
  "time/step",
];
const PARTS_OF_A_STEP = {
  "time/rollout": "waiting for episodes",
  "time/train": "training",
  "time/update": "sending weights",
};
const MOST_CHARTS = 120;

/** By a chart's title, the points of a run's evaluations, each at the step whose weights it measured. */
function evaluations(run) {
  const charts = new Map();
  for (const row of run.evals.toSorted((a, b) => a.step - b.step)) {
    for (const [key, value] of Object.entries(row)) {
      if (typeof value !== "number" || key === "step" || key.endsWith("_stderr")) continue;
      const title = `eval/${row.name}/${key}`;
      if (!charts.has(title)) charts.set(title, []);
      charts.get(title).push({ step: row.step, value, error: row[`${key}_stderr`] ?? 0, lag: row.lag_steps });
    }
  }
  return charts;
}

/** Then `reward/mean` covers only those that are kept, and hides learning. */
function refusesGroups({ settings }) {
  return (
    settings["schedule.buffer"] ||
    (settings["schedule.replace_flat_groups"] ?? settings["algorithm.name"] === "dapo")
  );
}

function pointsOf(columns, name) {
  const values = Object.hasOwn(columns, name) ? columns[name] : [];
  return values
    .map((value, row) => ({ step: columns.step[row], value }))
    .filter(({ value }) => value !== null);
}

function findings(run) {
  const item = (kind, when, text) =>
    element(`li.${kind}`, {}, element("b", {}, swatch(run.colour), `${run.label}, ${when}`), " ", text);
  const skipped = run.evals.filter((row) => row.skipped);
  const lasting = run.diagnoses.filter(({ ended }) => ended === null);
  return {
    lasting: lasting.map(({ step, text }) => item("lasting", `since step ${step}:`, text)),
    past: [
      run.diagnoses
        .filter(({ ended }) => ended !== null)
        .map(({ step, ended, text }) => item("past", `steps ${step} to ${ended}:`, text)),
      skipped.map(({ step, name, skipped: why }) =>
        item("past", `step ${step}:`, `${name} was not evaluated. ${why}`),
      ),
    ].flat(),
  };
}

function timeBar(run, columns, [first, last]) {
  const parts = Object.entries(PARTS_OF_A_STEP).map(([name, text], index) => {
    const points = pointsOf(columns, name).filter(({ step }) => step >= first && step <= last);
    return { text, index, seconds: points.reduce((sum, { value }) => sum + value, 0) / points.length };
  });
  const whole = parts.reduce((sum, { seconds }) => sum + seconds, 0);
  if (!whole) return null;
  const told = ({ text, seconds }) => `${text} ${Math.round((100 * seconds) / whole)}%`;
  const piece = (part) =>
    element("span", {
      title: told(part),
      style: { flexGrow: part.seconds / whole, background: nthColour(part.index + 2) },
    });
  return element(
    "div.times",
    {},
    element("b", {}, swatch(run.colour), run.label),
    element("span.bar", {}, parts.map(piece)),
    element(
      "small",
      {},
      `${duration(whole)} a step:`,
      parts.map((part) => [swatch(nthColour(part.index + 2)), told(part)]),
    ),
  );
}

export class Curves {
  compares = true;
  #runs = [];
  #data = [];
  #titles = [];
  #charts = new Map();
  #zoom = null;
  #asked;
  #filter = search("Find a metric, or * for all", () => this.show(this.#runs));
  #smoothing = element("input", { type: "range", min: 0, max: 3, step: 0.1, oninput: () => this.#draw() });
  #whole = element("button", { hidden: true, onclick: () => this.#zoomTo(null) }, "Show all steps");
  #lasting = element("ul.findings");
  #past = element("details");
  #grid = element("div.charts");
  #times = element("section.card");
  element = element(
    "div",
    {},
    this.#lasting,
    this.#past,
    element(
      "div.toolbar",
      {},
      this.#filter,
      labelled("Smoothing", this.#smoothing),
      this.#whole,
      note("Drag to zoom. Click for that step's episodes."),
    ),
    this.#grid,
    this.#times,
  );

  async show(runs) {
    if (!this.#runs.length)
      this.#smoothing.value = Math.log10(Math.max(1, ...runs.map((run) => run.step / 100)));
    this.#runs = runs;
    const measured = runs.map(evaluations);
    const titles = this.#chooseTitles(measured.flatMap((charts) => [...charts.keys()]));
    const metric = [...titles, ...Object.keys(PARTS_OF_A_STEP)].filter((title) =>
      runs.some((run) => run.metrics.includes(title)),
    );
    const asked = (this.#asked = Promise.all(runs.map((run) => get("curves", { run: run.name, metric }))));
    const columns = await asked;
    if (asked !== this.#asked) return; // More has been typed since.
    this.#data = runs.map((run, index) => ({ run, columns: columns[index], evaluations: measured[index] }));
    this.#arrange(titles);
    this.#showFindings();
    this.#draw();
  }

  #chooseTitles(ofEvaluations) {
    const names = [...new Set([...this.#runs.flatMap((run) => run.metrics), ...ofEvaluations])].filter(
      (name) => name !== "step",
    );
    const words = this.#filter.value.toLowerCase().split(/[\s*]+/);
    if (this.#filter.value)
      return names
        .filter((name) => words.every((word) => name.toLowerCase().includes(word)))
        .sort()
        .slice(0, MOST_CHARTS);
    const rewards = ["reward/mean", this.#runs.some(refusesGroups) && "reward/mean_unfiltered"];
    const held = names.filter((name) => /^eval\/.*\/(reward|loss|teacher_kl)$/.test(name));
    const parts = names.filter((name) => /^(reward\/part\/|dataset\/.*\/reward$)/.test(name));
    return [...rewards, ...held, ...parts, ...USUAL]
      .filter((name) => names.includes(name))
      .slice(0, MOST_CHARTS);
  }

  #arrange(titles) {
    if (this.#grid.children.length && String(titles) === String(this.#titles)) return;
    const open = (run, step) => go({ tab: "episodes", run: run.name, step, episode: null });
    hideTip();
    this.#titles = titles;
    this.#charts = new Map(
      titles.map((title) => [title, new Chart(title, (range) => this.#zoomTo(range), open)]),
    );
    fill(
      this.#grid,
      titles.length
        ? [...this.#charts.values()].map((chart) => chart.element)
        : note("There is no metric to show."),
    );
  }

  #showFindings() {
    const all = this.#runs.map(findings);
    const past = all.flatMap((own) => own.past);
    fill(
      this.#lasting,
      all.map((own) => own.lasting),
    );
    const summary = element("summary", {}, `Past diagnoses and skipped evaluations (${number(past.length)})`);
    fill(this.#past, summary, element("ul.findings", {}, past)).hidden = !past.length;
  }

  #zoomTo(range) {
    this.#zoom = range && [Math.floor(range[0]), Math.max(Math.ceil(range[1]), Math.floor(range[0]) + 1)];
    this.#whole.hidden = !range;
    this.#draw();
  }

  #draw() {
    const range = this.#zoom ?? [
      0,
      Math.max(1, ...this.#data.map(({ columns }) => columns.step.at(-1) ?? 0)),
    ];
    const smoothing = 1 - 10 ** -this.#smoothing.value;
    for (const [title, chart] of this.#charts) {
      const lines = this.#data.map((own) => ({
        run: own.run,
        points: own.evaluations.get(title) ?? pointsOf(own.columns, title),
      }));
      chart.show(lines, range, this.#data.some((own) => own.evaluations.has(title)) ? 0 : smoothing);
    }
    const bars = this.#data.map(({ run, columns }) => timeBar(run, columns, range)).filter(Boolean);
    fill(this.#times, element("b", {}, "Where the time goes"), bars).hidden = !bars.length;
  }
}
