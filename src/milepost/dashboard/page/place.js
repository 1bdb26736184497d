// What is being looked at lives in the address, so that the back button and bookmarks work.

import { element, labelled } from "./dom.js";

export function here() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** The address with these changes. A null removes a key. */
export function linkTo(changes) {
  const kept = Object.entries({ ...here(), ...changes }).filter(([, value]) => value !== null);
  return `#${new URLSearchParams(kept)}`;
}

export function go(changes) {
  location.hash = linkTo(changes);
}

/** Chooses among the steps that have something saved. With none in the address, it follows the latest. */
export class StepPicker {
  #steps = [];
  #slider = element("input", { type: "range", min: 0, ariaLabel: "Step", oninput: () => this.#slide() });
  #box = element("input", { type: "number", min: 0, onchange: () => this.#choose(this.#box.value || null) });
  #latest = element("button", { onclick: () => this.#choose(null) }, "Follow the latest");
  element = element("span.controls", {}, labelled("Step", this.#box), this.#slider, this.#latest);

  /** Returns the step to show, if there is any. */
  among(steps) {
    const wanted = Number(here().step ?? Infinity);
    const index = Math.max(
      0,
      steps.findLastIndex((step) => step <= wanted),
    );
    this.#steps = steps;
    Object.assign(this.#slider, { max: steps.length - 1, value: index });
    if (document.activeElement !== this.#box) this.#box.value = steps[index] ?? "";
    this.#latest.disabled = wanted === Infinity;
    return steps[index];
  }

  #choose(step) {
    go({ step, episode: null });
  }

  #slide() {
    location.replace(linkTo({ step: this.#steps[this.#slider.value], episode: null }));
  }
}
