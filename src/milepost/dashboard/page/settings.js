// The runs' settings side by side, with those that differ first.

import { element, fill, swatch } from "./dom.js";

export class Settings {
  compares = true;
  element = element("table.card.settings");

  show(runs) {
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
    const rows = keys.map((key) => {
      const values = runs.map((run) => JSON.stringify(run.settings[key]) ?? "unset");
      return { key, values, differs: new Set(values).size > 1 };
    });
    const row = ({ key, values, differs }) =>
      element(
        `tr.${differs ? "differs" : ""}`,
        {},
        element("th", {}, key),
        values.map((value) => element("td", {}, value)),
      );
    fill(
      this.element,
      element(
        "tr",
        {},
        element("th"),
        runs.map((run) => element("th", {}, swatch(run.colour), run.label)),
      ),
      rows.sort((a, b) => b.differs - a.differs).map(row),
    );
  }
}
