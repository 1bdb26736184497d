// A diffusion model's grids: a step's samples, and each held-out set beside its first.

import { get, picture } from "./api.js";
import { element, fill, hideTip, note, number, showTip } from "./dom.js";
import { go, StepPicker } from "./place.js";

function figure(caption, image) {
  return element("figure.card.grid", {}, element("figcaption", {}, element("b", {}, caption)), image);
}

async function samples(run, step) {
  const caption = `Samples of step ${step}`;
  const [image, { episodes }] = await Promise.all([
    picture("grid", { run, step }, caption),
    get("episodes", { run, step }),
  ]);
  const under = ({ offsetX, offsetY }) =>
    episodes.find(
      ({ tile, grid }) =>
        tile?.[0] === Math.floor((offsetY / image.height) * grid[0]) &&
        tile[1] === Math.floor((offsetX / image.width) * grid[1]),
    );
  image.onpointerleave = hideTip;
  image.onpointermove = (event) => {
    const episode = under(event);
    if (episode) showTip(event, episode.prompt, element("b", {}, `reward ${number(episode.reward)}`));
    else hideTip();
  };
  image.onclick = (event) => under(event) && go({ tab: "episodes", step, episode: under(event).episode_id });
  return figure(caption, image);
}

function heldOut(run, set, steps, step) {
  const shown = new Set([steps[0], steps.findLast((own) => own <= step) ?? steps[0]]);
  return [...shown].map(async (own) => {
    const caption = `Held-out ${decodeURIComponent(set)} at step ${own}`;
    return figure(caption, await picture("grid", { run, step: own, set }, caption));
  });
}

export class Images {
  #picker = new StepPicker();
  #grids = element("div.grids");
  element = element("div", {}, element("div.toolbar", {}, this.#picker.element), this.#grids);

  async show({ name }) {
    const { grids, held_out: sets } = await get("saved", { run: name });
    const step = this.#picker.among(
      [...new Set([...grids, ...Object.values(sets).flat()])].sort((a, b) => a - b),
    );
    const measured = Object.entries(sets).filter(([, steps]) => steps.length);
    const figures = await Promise.all([
      grids.includes(step) && samples(name, step),
      ...measured.flatMap(([set, steps]) => heldOut(name, set, steps, step)),
    ]);
    const none =
      "Only a diffusion model's run has grids. The images that a language model was shown are in its episodes.";
    fill(this.#grids, step === undefined ? note(none) : figures);
  }
}
