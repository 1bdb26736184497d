// One metric against the step, with a line for each run.

import { Plot, ticks } from "./canvas.js";
import { themed } from "./colours.js";
import { counted, element, fill, number, showTip, swatch } from "./dom.js";

const MOST_DOTS = 40;

/** An exponential mean that does not lean towards its first value. */
function smoothed(points, weight) {
  let [sum, mass] = [0, 0];
  return points.map(({ step, value }) => {
    [sum, mass] = [sum * weight + value, mass * weight + 1];
    return { step, value: sum / mass };
  });
}

function nearest(points, step) {
  return points.reduce((best, point) =>
    Math.abs(point.step - step) < Math.abs(best.step - step) ? point : best,
  );
}

export class Chart extends Plot {
  #lines = [];
  #latest = element("span.latest");
  #onPick;

  /** `onPick` takes the run and the step that were clicked. */
  constructor(title, onZoom, onPick) {
    super(onZoom);
    this.#onPick = onPick;
    this.canvas.ariaLabel = title;
    this.element = element(
      "figure.card",
      {},
      element("figcaption", {}, element("b.excerpt", { title }, title), this.#latest),
      this.canvas,
    );
  }

  /** A line has its `run` and `points`, each with a `step` and a `value`. An evaluation's has `error` and `lag`. */
  show(lines, range, smoothing) {
    const inRange = (points) => points.filter(({ step }) => step >= range[0] - 1 && step <= range[1] + 1);
    this.range = range;
    this.#lines = lines
      .map(({ run, points }) => ({
        run,
        points: inRange(points),
        trend: inRange(smoothed(points, smoothing)),
      }))
      .filter(({ points }) => points[0]?.step <= range[1]);
    fill(
      this.#latest,
      this.#lines.map(({ run, points }) =>
        element(
          "span",
          {},
          swatch(run.colour),
          number(points.findLast(({ step }) => step <= range[1]).value),
        ),
      ),
    );
    this.draw();
  }

  paint(pen) {
    let [low, high] = [Infinity, -Infinity];
    for (const { value, error = 0 } of this.#lines.flatMap((line) => line.points)) {
      [low, high] = [Math.min(low, value - error), Math.max(high, value + error)];
    }
    if (low > high) return;
    const room = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
    [low, high] = [low === 0 ? 0 : low - room, high + room];
    this.yOf = (value) => this.bottom - ((value - low) / (high - low)) * (this.bottom - this.margin.top);

    pen.textAlign = "right";
    for (const value of ticks(low, high, 5)) {
      pen.fillStyle = themed("rule");
      pen.fillRect(this.margin.left, Math.round(this.yOf(value)), this.right - this.margin.left, 1);
      pen.fillStyle = themed("faint");
      pen.fillText(number(value, 5), this.margin.left - 7, this.yOf(value));
    }
    this.paintAxis(
      pen,
      ticks(...this.range, this.width / 70, 1).map((step) => [step, number(step)]),
    );
    this.clip(pen);
    for (const line of this.#lines)
      this.#stroke(pen, line.points, line.run.colour, { globalAlpha: 0.25, lineWidth: 1 });
    for (const line of this.#lines) {
      this.#stroke(pen, line.trend, line.run.colour, { globalAlpha: 1, lineWidth: 1.75 });
      if (line.points.length === 1 || ("error" in line.points[0] && line.points.length <= MOST_DOTS))
        this.#dot(pen, line);
    }
  }

  point(event) {
    const step = this.valueAt(event.offsetX);
    const rows = this.#lines.map(({ run, points }) => {
      const { step: own, value, error, lag } = nearest(points, step);
      const amount = number(value) + (error ? ` ± ${number(error)}` : "");
      return [
        swatch(run.colour),
        `${run.label}: `,
        element("b", {}, amount),
        ` at step ${number(own)}`,
        lag > 0 && `, known ${counted(lag, "step")} later`,
      ];
    });
    if (rows.length) showTip(event, ...rows);
  }

  pick(event) {
    const near = this.#lines.map(({ run, points }) => ({
      run,
      ...nearest(points, this.valueAt(event.offsetX)),
    }));
    const away = ({ step, value }) =>
      Math.hypot(this.xOf(step) - event.offsetX, this.yOf(value) - event.offsetY);
    const [closest] = near.sort((a, b) => away(a) - away(b));
    if (closest) this.#onPick(closest.run, closest.step);
  }

  /** Through the least and the most of each pixel's column, so that no spike is lost among many steps. */
  #stroke(pen, points, strokeStyle, style) {
    const columns = Map.groupBy(points, ({ step }) => Math.round(this.xOf(step)));
    Object.assign(pen, style, { strokeStyle }).beginPath();
    for (const [x, column] of columns) {
      const values = column.map(({ value }) => value);
      const ends = [Math.min(...values), Math.max(...values)];
      for (const value of values[0] <= values.at(-1) ? ends : ends.reverse()) pen.lineTo(x, this.yOf(value));
    }
    pen.stroke();
  }

  #dot(pen, { run, points }) {
    pen.fillStyle = run.colour;
    for (const { step, value, error = 0 } of points) {
      const [x, top] = [Math.round(this.xOf(step)), this.yOf(value + error)];
      pen.fillRect(x - 0.5, top, 1, this.yOf(value - error) - top);
      pen.beginPath();
      pen.arc(x, this.yOf(value), 3, 0, 2 * Math.PI);
      pen.fill();
    }
  }
}
