// A canvas with a horizontal axis that can be pointed at, clicked, and zoomed by dragging.

import { themed } from "./colours.js";
import { element, hideTip } from "./dom.js";

const LEAST_DRAG_PX = 6;

/** Round values between two, about `count` of them. */
export function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

/** A subclass has `paint(pen)`, `point(event)` and `pick(event)`, and sets `range` before it draws. */
export class Plot {
  range = [0, 1];
  margin = { left: 52, right: 12, top: 8, bottom: 22 };
  canvas = element("canvas", { role: "img" });
  #dragFrom = null;

  /** `onZoom` takes a range, or null for all. */
  constructor(onZoom) {
    const isDrag = (event) =>
      this.#dragFrom !== null && Math.abs(event.offsetX - this.#dragFrom) > LEAST_DRAG_PX;
    Object.assign(this.canvas, {
      onpointerdown: (event) => {
        this.#dragFrom = event.button === 0 ? event.offsetX : null;
        this.canvas.setPointerCapture(event.pointerId);
      },
      onpointermove: (event) => (isDrag(event) ? this.#shade(event.offsetX) : this.point(event)),
      onpointerup: (event) => {
        if (isDrag(event))
          onZoom([this.#dragFrom, event.offsetX].map((x) => this.valueAt(x)).sort((a, b) => a - b));
        else if (this.#dragFrom !== null) this.pick(event);
        this.#dragFrom = null;
      },
      onpointerleave: hideTip,
    });
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  get right() {
    return this.width - this.margin.right;
  }

  get bottom() {
    return this.height - this.margin.bottom;
  }

  xOf(value) {
    const [low, high] = this.range;
    return this.margin.left + ((value - low) / (high - low)) * (this.right - this.margin.left);
  }

  valueAt(x) {
    const [low, high] = this.range;
    return (
      low + Math.min(1, Math.max(0, (x - this.margin.left) / (this.right - this.margin.left))) * (high - low)
    );
  }

  draw() {
    [this.width, this.height] = [this.canvas.clientWidth, this.canvas.clientHeight];
    if (!this.width) return;
    Object.assign(this.canvas, {
      width: this.width * devicePixelRatio,
      height: this.height * devicePixelRatio,
    });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", lineJoin: "round" });
    this.paint(pen);
  }

  /** `marks` holds each tick's value and text. */
  paintAxis(pen, marks) {
    Object.assign(pen, { fillStyle: themed("faint"), textAlign: "center" });
    for (const [value, text] of marks) {
      const half = pen.measureText(text).width / 2;
      pen.fillText(text, Math.min(this.xOf(value), this.width - half), this.bottom + 13);
    }
  }

  clip(pen) {
    pen.beginPath();
    pen.rect(this.margin.left - 4, 0, this.right - this.margin.left + 8, this.bottom + 4);
    pen.clip();
  }

  #shade(x) {
    this.draw();
    const pen = Object.assign(this.canvas.getContext("2d"), { fillStyle: "#8884" });
    pen.fillRect(this.#dragFrom, 0, x - this.#dragFrom, this.bottom);
  }
}
