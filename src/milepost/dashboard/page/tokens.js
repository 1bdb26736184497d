// A sequence exactly as the trainer saw it: which tokens are in the loss, and how likely each was.

import { versionColour } from "./colours.js";
import { choice, element, hideTip, labelled, note, number, showTip, swatch } from "./dom.js";

const DARKEST_LOGPROB = -8;
const WRITTEN = "#0072b233"; // A supervised run's tokens were not sampled.
const surprise = (logprob) => `rgb(230 120 0 / ${0.08 + 0.72 * Math.min(1, logprob / DARKEST_LOGPROB)})`;
const SHADINGS = {
  probability: (line, index) => surprise(line.logprobs[index]),
  version: (line, index) => `${versionColour(line.versions[index])}66`,
};

function describe(line, index, span) {
  const [logprob, id] = [line.logprobs[index], `token ${index}, id ${line.tokens[index]}`];
  if (!("turn" in span)) return [id, "given to the model, and not in the loss"];
  if (logprob === null) return [id, "written in the data, and in the loss"];
  const role = line.loss_mask[index] ? `advantage ${number(span.advantage)}` : "trained in an earlier branch";
  return [
    id,
    element("b", {}, `probability ${number(Math.exp(logprob))}, log ${number(logprob)}`),
    `turn ${span.turn + 1}, weights of version ${line.versions[index]}`,
    line.reward === null ? "unscored, and so not trained" : role,
  ];
}

export function describeTokens(line) {
  const spans = line.spans.flatMap((span) => Array(span.length).fill(span));
  const tokens = line.tokens.map((id, index) => {
    const kind = line.loss_mask[index] ? "trained" : "turn" in spans[index] ? "shared" : "given";
    return element(
      `span.${kind}`,
      { place: index },
      line.pieces ? line.pieces[index].replaceAll("\n", "↵\n") : `${id} `,
    );
  });
  const shade = (how) => {
    for (const token of tokens.filter((own) => own.className !== "given"))
      token.style.background =
        line.logprobs[token.place] === null ? WRITTEN : SHADINGS[how](line, token.place);
  };
  shade("probability");
  const point = (event) =>
    "place" in event.target
      ? showTip(event, ...describe(line, event.target.place, spans[event.target.place]))
      : hideTip();
  return element(
    "section.card",
    {},
    element(
      "div.toolbar",
      {},
      element("b", {}, "Tokens"),
      labelled(
        "Shade by",
        choice({ probability: "log-probability", version: "weights' version" }, "probability", shade),
      ),
      element(
        "small",
        {},
        swatch(surprise(0)),
        "certain",
        swatch(surprise(DARKEST_LOGPROB)),
        `log-probability ${DARKEST_LOGPROB} or less`,
      ),
      note("Grey ones are masked. Underlined ones count in an earlier branch."),
    ),
    !line.pieces && note("These are ids, since this run has no samples/tokenizer.json that can be read."),
    element("pre.tokens", { onpointermove: point, onpointerleave: hideTip }, tokens),
  );
}
