// One episode: its reward, and for each of its branches the conversation and the tokens.

import { picture } from "./api.js";
import { element, fill, note, number } from "./dom.js";
import { describeTokens } from "./tokens.js";

/** Stands in for an image until that has loaded. */
function pending(loading, missing) {
  const holder = element("div.picture");
  loading.then(
    (image) => fill(holder, image),
    () => fill(holder, note(missing)),
  );
  return holder;
}

function facts(line) {
  const pairs = [
    ["reward", line.reward === null ? "none" : number(line.reward)],
    ...Object.entries(line.reward_parts ?? {}).map(([name, value]) => [`part: ${name}`, number(value)]),
    ["by turn", line.turn_rewards?.map(number).join(", ")],
    ["advantage", number(line.advantage)],
    ["finish", line.limit ? `${line.limit} limit` : line.finish],
    ["dataset", line.dataset],
    ["seed", line.seed],
    ["episode", line.episode_id],
  ];
  const fact = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl.facts", {}, pairs.filter(([, value]) => value).map(fact));
}

function message({ role, content, reasoning_content: reasoning, tool_calls: calls }, run) {
  const parts = Array.isArray(content) ? content : [{ text: content }];
  const shown = ({ text, image }) =>
    image
      ? pending(
          picture("image", { run, name: image }, "An image in the message"),
          "This image was not saved.",
        )
      : text && element("pre", {}, text);
  const call = ({ function: { name, arguments: given } }) =>
    element(
      "pre.call",
      {},
      element("b", {}, name),
      " ",
      typeof given === "string" ? given : JSON.stringify(given),
    );
  return element(
    `div.message.${role === "assistant" ? "own" : ""}`,
    {},
    element("small", {}, role),
    element(
      "div",
      {},
      reasoning && element("pre.reasoning", {}, reasoning),
      parts.map(shown),
      calls?.map(call),
    ),
  );
}

function branches(lines, run) {
  const body = element("div");
  const buttons = lines.map((line, index) => {
    const turns = new Set(line.spans.filter((span) => "turn" in span).map((span) => span.turn + 1));
    return element("button", { onclick: () => choose(index) }, `Turn ${[...turns].join(" → ")}`);
  });
  const choose = (chosen) => {
    const line = lines[chosen];
    buttons.forEach((button, index) => (button.ariaPressed = String(index === chosen)));
    fill(
      body,
      element(
        "section.card",
        {},
        line.messages.map((own) => message(own, run)),
      ),
      line.tokens.length > 0 && describeTokens(line),
    );
  };
  choose(0);
  return [lines.length > 1 && element("div.toolbar", {}, "Branches", buttons), body];
}

/** A diffusion model's sample is one tile of its step's grid. */
function drawing({ prompt, tile, grid }, { run, step }) {
  const cropped = (image) => {
    const [rows, columns] = grid;
    Object.assign(image.style, {
      width: `${100 * columns}%`,
      translate: `${(-100 * tile[1]) / columns}% ${(-100 * tile[0]) / rows}%`,
    });
    return element(
      "div.tile",
      { style: { aspectRatio: image.naturalWidth / columns / (image.naturalHeight / rows) } },
      image,
    );
  };
  const missing = "This sample is not in its step's grid.";
  const shown = tile ? pending(picture("grid", { run, step }, prompt).then(cropped), missing) : note(missing);
  return element("section.card", {}, element("pre", {}, prompt), shown);
}

/** `place` has the run's name and the step. */
export function describeEpisode(place, lines) {
  const [first] = lines;
  return [
    element("section.card", {}, facts(first), first.failure && element("pre.warning", {}, first.failure)),
    first.spans ? branches(lines, place.run) : drawing(first, place),
  ];
}
