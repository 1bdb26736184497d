// What is the model saying? A step's episodes by group, and beside them the one that is chosen.

import { get } from "./api.js";
import { choice, counted, element, fill, labelled, note, number, search } from "./dom.js";
import { describeEpisode } from "./episode.js";
import { here, linkTo, StepPicker } from "./place.js";

const KINDS = {
  all: () => true,
  truncated: (episode) => episode.is_truncated,
  unscored: (episode) => episode.reward === null,
  reinforced: (episode) => episode.advantage > 0,
  discouraged: (episode) => episode.advantage < 0,
};

function row(episode, step, isChosen) {
  const facts = [
    episode.tokens > 0 && counted(episode.tokens, "token"),
    episode.turns > 1 && counted(episode.turns, "turn"),
    episode.branches > 1 && counted(episode.branches, "branch", "branches"),
    episode.is_truncated && "truncated",
    episode.has_failed && "failed",
  ];
  const credit = episode.advantage > 0 ? "good" : episode.advantage < 0 ? "bad" : "";
  return element(
    "a.episode",
    { href: linkTo({ step, episode: episode.episode_id }), ariaCurrent: isChosen ? "true" : null },
    element(`span.reward.${credit}`, {}, number(episode.reward)),
    element("span.excerpt", {}, episode.text || episode.episode_id),
    element("small", {}, facts.filter(Boolean).join(", ")),
  );
}

export class Episodes {
  #run;
  #asked;
  #episodes = [];
  #step;
  #chosen;
  #described;
  #picker = new StepPicker();
  #filter = search("Find in the conversations", () => this.show(this.#run));
  #kind = choice(Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, kind])), "all", () =>
    this.#list(),
  );
  #groups = element("div.groups");
  #detail = element("article");
  element = element(
    "div",
    {},
    element("div.toolbar", {}, this.#picker.element, labelled("Show", this.#kind), this.#filter),
    element("div.browser", {}, this.#groups, this.#detail),
  );

  async show(run) {
    this.#run = run;
    const step = this.#picker.among((await get("saved", { run: run.name })).episodes);
    if (step === undefined) {
      this.#described = null;
      fill(this.#detail);
      return fill(
        this.#groups,
        note("There is no episode yet. A Workbench saves none, and nor does run.saved_episodes = 0."),
      );
    }
    const asked = (this.#asked = get("episodes", { run: run.name, step, find: this.#filter.value }));
    const { episodes } = await asked;
    if (asked !== this.#asked) return; // More has been typed since.
    [this.#step, this.#episodes] = [step, episodes];
    const wanted = here().episode;
    this.#chosen = wanted ? episodes.find((episode) => episode.episode_id === wanted) : episodes[0];
    this.#list();
    const described = JSON.stringify([run.name, step, this.#chosen]);
    if (described === this.#described) return; // A live run's next step leaves the reader where they are.
    const place = { run: run.name, step, id: this.#chosen?.episode_id };
    const found = this.#chosen && (await get("episode", place));
    if (asked !== this.#asked) return;
    fill(
      this.#detail,
      found ? describeEpisode(place, found.lines) : note("Choose an episode from the list."),
    );
    this.#described = described;
  }

  #list() {
    const groups = Map.groupBy(this.#episodes.filter(KINDS[this.#kind.value]), (episode) => episode.group_id);
    const sections = [...groups].map(([id, episodes]) =>
      element(
        "section.card",
        {},
        element("h3.excerpt", { title: `group ${id}` }, episodes[0].prompt || id),
        episodes.map((episode) => row(episode, this.#step, episode === this.#chosen)),
      ),
    );
    fill(this.#groups, sections.length ? sections : note("No episode of this step matches."));
  }
}
