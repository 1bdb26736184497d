// Builds the page. Every string becomes a text node here, so nothing that a model wrote can become markup.

// Control characters but tab and newline, and what overrides the direction of the text around it.
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function printable(text) {
  return text.replace(UNSEEN, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** An element, from a name such as "div.card.wide", its properties, and children. Empty ones are left out. */
export function element(name, { style, ...properties } = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes.filter(Boolean));
  Object.assign(made.style, style);
  return fill(made, children);
}

export function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child === null || child === undefined || child === false) continue;
    parent.append(child instanceof Node ? child : printable(String(child)));
  }
  return parent;
}

export function number(value, digits = 3) {
  if (typeof value !== "number" || Number.isNaN(value)) return "–";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(value) < 0.001 ? rounded.toExponential() : String(rounded);
}

export function duration(seconds) {
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ].find(([s]) => seconds >= s) ?? [0.001, "ms"];
  return `${Number((seconds / size).toPrecision(2))} ${unit}`;
}

export function counted(count, noun, plural = `${noun}s`) {
  return `${number(count)} ${count === 1 ? noun : plural}`;
}

export function swatch(colour) {
  return element("span.swatch", { style: { background: colour } });
}

export function note(text) {
  return element("p.note", {}, text);
}

export function labelled(text, ...controls) {
  return element("label", {}, text, controls);
}

/** `options` maps each value to its text. */
export function choice(options, value, onChoose) {
  const entries = Object.entries(options).map(([own, text]) => element("option", { value: own }, text));
  return Object.assign(element("select", {}, entries), {
    value,
    onchange: (event) => onChoose(event.target.value),
  });
}

export function search(placeholder, onInput) {
  return element("input", { type: "search", placeholder, ariaLabel: placeholder, oninput: onInput });
}

export function showTip(event, ...lines) {
  const tip = fill(
    document.getElementById("tip"),
    lines.map((line) => line && element("div", {}, line)),
  );
  tip.hidden = false;
  const [x, y] = [event.clientX + 14, event.clientY + 14];
  tip.style.left = `${Math.max(0, Math.min(x, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${y + tip.offsetHeight > innerHeight ? y - tip.offsetHeight - 28 : y}px`;
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}
