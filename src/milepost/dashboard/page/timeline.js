// Where does the time go? The trainer above, and below it the episodes that it trained on.

import { get } from "./api.js";
import { Plot, ticks } from "./canvas.js";
import { themed, versionColour } from "./colours.js";
import { choice, duration, element, fill, hideTip, labelled, note, number, showTip, swatch } from "./dom.js";
import { go, StepPicker } from "./place.js";

const TRAINER_PX = 26;
const EPISODES_TOP_PX = 46;
// What each kind of stretch is called. One without a `shade` has the colour of its weights' version.
const KINDS = {
  sampling: { text: "sampling" },
  train: { text: "training" },
  rollout: { text: "waiting for episodes", shade: "waiting" },
  tools: { text: "waiting for tools", shade: "tools" },
  reward: { text: "reward", shade: "ink" },
  update: { text: "sending weights" },
  teacher: { text: "teacher", shade: "tools" },
  checkpoint: { text: "checkpoint", shade: "aside" },
  evaluation: { text: "evaluation", shade: "aside" },
};

function read(lane, step) {
  const stretches = lane.stretches.map(([kind, began, ended, versions]) => ({
    kind,
    began,
    ended,
    versions,
  }));
  const ended = stretches.reduce((latest, stretch) => Math.max(latest, stretch.ended), 0);
  return { episode: lane.episode_id, step, stretches, began: stretches[0].began, ended };
}

async function lanesOf(run, steps) {
  const files = await Promise.all(steps.map((step) => get("timeline", { run: run.name, step })));
  return files.flatMap(({ lanes }, index) => lanes.map((lane) => read(lane, steps[index])));
}

/** Each in the first row that is free, so that the rows in use are the episodes under way. */
function intoRows(episodes) {
  const rows = [];
  for (const episode of episodes.toSorted((a, b) => a.began - b.began)) {
    const row = rows.find((own) => own.at(-1).ended <= episode.began);
    if (row) row.push(episode);
    else rows.push([episode]);
  }
  return rows;
}

class Lanes extends Plot {
  margin = { left: 70, right: 12, top: 8, bottom: 22 };
  #trainer = [];
  #rows = [];
  #arrivals = new Map();

  show(lanes, zoom) {
    this.#trainer = lanes.filter((lane) => lane.episode === null);
    this.#rows = intoRows(lanes.filter((lane) => lane.episode !== null));
    const updates = this.#trainer.flatMap((lane) => lane.stretches).filter(({ kind }) => kind === "update");
    this.#arrivals = new Map(updates.map(({ versions, ended }) => [versions[0], ended]));
    this.origin = lanes.reduce((first, lane) => Math.min(first, lane.began), Infinity);
    this.range = zoom ?? [this.origin, lanes.reduce((last, lane) => Math.max(last, lane.ended), 0)];
    this.rowPx = Math.max(2, Math.min(14, Math.floor(520 / this.#rows.length)));
    this.canvas.style.height = `${EPISODES_TOP_PX + this.#rows.length * this.rowPx + this.margin.bottom}px`;
    this.draw();
  }

  paint(pen) {
    const seconds = ticks(...this.range.map((time) => time - this.origin), this.width / 110);
    this.paintAxis(
      pen,
      seconds.map((second) => [this.origin + second, `${Number(second.toPrecision(6))} s`]),
    );
    pen.textAlign = "left";
    pen.fillText("trainer", 0, this.margin.top + TRAINER_PX / 2);
    if (this.#rows.length) pen.fillText("episodes", 0, EPISODES_TOP_PX + 7);
    this.clip(pen);
    const shades = Object.fromEntries(
      Object.entries(KINDS).map(([kind, { shade }]) => [kind, shade && themed(shade)]),
    );
    const paintLane = (lane, top, height) => {
      for (const { kind, began, ended, version } of lane.stretches.flatMap((stretch) =>
        this.#byVersion(stretch),
      )) {
        pen.fillStyle = shades[kind] ?? versionColour(version);
        const [left, width] = [this.xOf(began), this.xOf(ended) - this.xOf(began)];
        if (kind === "update")
          pen.fillRect(left, top - 6, Math.max(2, width), height + 12); // It may be brief.
        else pen.fillRect(left, top, Math.max(0.5, width), height);
      }
    };
    for (const lane of this.#trainer) paintLane(lane, this.margin.top, TRAINER_PX);
    this.#rows.forEach((row, index) => {
      for (const lane of row)
        paintLane(lane, EPISODES_TOP_PX + index * this.rowPx, this.rowPx - (this.rowPx > 2));
    });
    Object.assign(pen, { fillStyle: "#fff", textAlign: "center" });
    for (const { step, stretches } of this.#trainer) {
      for (const { began, ended } of stretches.filter(({ kind }) => kind === "train")) {
        const [left, right] = [this.xOf(began), this.xOf(ended)];
        if (right - left > 56)
          pen.fillText(`step ${step}`, (left + right) / 2, this.margin.top + TRAINER_PX / 2);
      }
    }
  }

  point(event) {
    const { lane, stretch } = this.#under(event);
    if (!stretch) return hideTip();
    const { kind, began, ended, versions } = stretch;
    const what = element("b", {}, `${KINDS[kind]?.text ?? kind}: ${duration(ended - began)}`);
    const who =
      lane.episode === null
        ? `the trainer, at step ${lane.step}`
        : `episode ${lane.episode}, trained in step ${lane.step}`;
    showTip(event, what, who, versions && `weights of version ${[...new Set(versions)].join(" to ")}`);
  }

  pick(event) {
    const { lane } = this.#under(event);
    if (lane?.episode) go({ tab: "episodes", step: lane.step, episode: lane.episode });
  }

  #under(event) {
    const time = this.valueAt(event.offsetX);
    const row =
      event.offsetY < EPISODES_TOP_PX
        ? this.#trainer
        : this.#rows[Math.floor((event.offsetY - EPISODES_TOP_PX) / this.rowPx)];
    const holds = ({ began, ended }) => began <= time && time <= ended;
    const lane = row?.find((own) => own.stretches.some(holds));
    return { lane, stretch: lane?.stretches.findLast(holds) };
  }

  /** Cuts a request where the weights changed under it. An update that is not in view is placed evenly. */
  #byVersion({ kind, began, ended, versions }) {
    const [first, last] = versions ?? [0, 0];
    const arrival = (version) => {
      const guess = began + ((ended - began) * (version - first)) / (last - first + 1);
      return version === first || version > last
        ? guess
        : Math.min(ended, Math.max(began, this.#arrivals.get(version) ?? guess));
    };
    return Array.from({ length: Math.max(1, last - first + 1) }, (_, index) => {
      const version = first + index;
      return { kind, version, began: arrival(version), ended: arrival(version + 1) };
    });
  }
}

function legend(lanes) {
  const stretches = lanes.flatMap((lane) => lane.stretches);
  const kinds = new Set(stretches.map(({ kind }) => kind));
  const coloured = stretches.filter(({ kind }) => !KINDS[kind]?.shade);
  const versions = [...new Set(coloured.flatMap((stretch) => stretch.versions ?? []))].sort((a, b) => a - b);
  const shaded = Map.groupBy(
    Object.entries(KINDS).filter(([kind, { shade }]) => shade && kinds.has(kind)),
    ([, { shade }]) => shade,
  );
  return [
    element(
      "div",
      {},
      "Sampling, training and updates (taller) by version",
      versions.map((own) => [swatch(versionColour(own)), number(own)]),
    ),
    element(
      "div",
      {},
      [...shaded].map(([shade, own]) => [
        swatch(`var(--${shade})`),
        own.map(([, { text }]) => text).join(", or "),
      ]),
    ),
  ];
}

export class Timeline {
  #run;
  #lanes = [];
  #count = 5;
  #shown;
  #picker = new StepPicker();
  #plot = new Lanes((range) => this.#zoomTo(range));
  #whole = element("button", { hidden: true, onclick: () => this.#zoomTo(null) }, "Zoom out");
  #legend = element("div.legend");
  #body = element("div");
  #card = element("figure.card", {}, this.#plot.canvas, this.#legend);
  #counts = choice(
    { 1: "1 step", 3: "3 steps", 5: "5 steps", 10: "10 steps", 20: "20 steps" },
    this.#count,
    (count) => {
      this.#count = Number(count);
      this.show(this.#run);
    },
  );
  element = element(
    "div",
    {},
    element(
      "div.toolbar",
      {},
      this.#picker.element,
      labelled("Show", this.#counts),
      this.#whole,
      note("Drag to zoom. Click an episode to read it."),
    ),
    this.#body,
  );

  async show(run) {
    this.#run = run;
    const { timeline } = await get("saved", { run: run.name });
    const end = timeline.indexOf(this.#picker.among(timeline)) + 1;
    const steps = timeline.slice(Math.max(0, end - this.#count), end);
    const lanes = await lanesOf(run, steps);
    // Stale episodes began earlier, and the trainer was not idle then.
    const versions = lanes.flatMap((lane) => lane.stretches.flatMap((stretch) => stretch.versions ?? []));
    const oldest = versions.reduce((least, version) => Math.min(least, version), Infinity);
    const before = await lanesOf(
      run,
      timeline.filter((step) => step > oldest && step < steps[0]),
    );
    this.#lanes = [...before.filter((lane) => lane.episode === null), ...lanes];
    fill(this.#body, this.#lanes.length ? this.#card : note("This run has no timeline yet."));
    fill(this.#legend, legend(this.#lanes));
    const shown = JSON.stringify([run.name, steps]);
    this.#zoomTo(shown === this.#shown && !this.#whole.hidden ? this.#plot.range : null);
    this.#shown = shown;
  }

  #zoomTo(range) {
    this.#whole.hidden = !range;
    if (this.#lanes.length) this.#plot.show(this.#lanes, range?.[0] < range?.[1] ? range : null);
  }
}
