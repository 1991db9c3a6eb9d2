// The browser of samples. A group is listed if one of its samples passes all filters; its others come last, dimmed.
"use strict";

const GROUPS_A_PAGE = 3;
const filters = document.getElementById("filters");
const allGroups = report.runs.flatMap((run) => run.groups.map((group) => ({ ...group, run, runName: run.name })));
const CHOICES = { run: "runName", step: "step", task: "task", source: "source" }; // a filter, and the field that it reads
let matchingGroups = [];
let firstListed = 0;

allGroups.sort((one, other) => other.step - one.step);

function fillChoices(select, field) {
  const values = [...new Set(allGroups.map((group) => String(group[field])))].filter(Boolean);
  if (field !== "step") values.sort();
  select.append(new Option("all", ""), ...values.map((value) => new Option(value, value)));
  select.parentElement.hidden ||= values.length === 0;
}

function textsOf(group, episode) {
  const messages = (episode.messages ?? []).flatMap(textsOfMessage);
  const outcome = [episode.ending?.text, episode.unseen_errors, episode.failure, episode.info, ...episode.notes];
  return [group.prompt, group.answer, episode.prompt, episode.completion, ...outcome, ...messages];
}

function soughtText() {
  const text = filters.elements.text.value;
  return text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
}

// The filters as they stand now, as a test of one sample.
function sampleFilter() {
  const lowest = filters.elements.lowest.valueAsNumber; // NaN if it is empty
  const highest = filters.elements.highest.valueAsNumber;
  const needsReward = !Number.isNaN(lowest) || !Number.isNaN(highest);
  const sought = soughtText();
  return (group, episode) => {
    if (needsReward && (episode.reward === null || episode.reward < lowest || episode.reward > highest)) return false;
    return !sought || textsOf(group, episode).some((text) => text && sought.test(text));
  };
}

function groupCard(group) {
  const passes = sampleFilter();
  const sought = soughtText();
  const matching = new Set(group.episodes.filter((episode) => passes(group, episode)));
  const rewardOf = (episode) => episode.reward ?? -Number.MAX_VALUE;
  const inOrder = (one, other) => matching.has(other) - matching.has(one) || rewardOf(other) - rewardOf(one);
  const cards = group.episodes.toSorted(inOrder).map((episode) => {
    const card = episodeCard(group.run, episode, `#${episode.sample}`, sought);
    card.classList.toggle("unmatched", !matching.has(episode));
    return card;
  });
  const facts = [
    element("b", "", `${hasSeveralRuns ? `${group.runName}: step` : "Step"} ${group.step}, group ${group.group}`),
    ...originOf(group),
    group.run.has_rewards && `mean reward ${formatted(group.mean_reward)}`,
    group.judged && `${group.solved} of ${group.judged} solved`,
    group.run.has_rewards && group.failed && element("span", "negative", `${group.failed} failed`),
    matching.size < cards.length && `${matching.size} of ${cards.length} match`,
    group.episodes.length < group.size && `${group.episodes.length} of its ${group.size} samples`,
    group.run.is_sampled && element("span", "muted", `chosen ${group.reason}`),
  ];
  const episodes = element("div", "episodes", ...cards);
  return element("article", "card group", factsRow("", facts), ...promptBlocks(group, sought), episodes);
}

function listGroups(first) {
  firstListed = first;
  const listed = matchingGroups.slice(first, first + GROUPS_A_PAGE);
  const total = counted(matchingGroups.length, "group");
  const count = listed.length ? `${first + 1} to ${first + listed.length} of ${total}` : "No group matches.";
  document.getElementById("matches").textContent = count;
  document.getElementById("groups").replaceChildren(...listed.map(groupCard));
  // A button that is really disabled would lose the keyboard's focus.
  document.getElementById("previous").ariaDisabled = String(first === 0);
  document.getElementById("next").ariaDisabled = String(first + GROUPS_A_PAGE >= matchingGroups.length);
}

function applyFilters() {
  const passes = sampleFilter();
  matchingGroups = allGroups;
  for (const [name, field] of Object.entries(CHOICES)) {
    const chosen = filters.elements[name].value;
    if (chosen) matchingGroups = matchingGroups.filter((group) => String(group[field]) === chosen);
  }
  matchingGroups = matchingGroups.filter((group) => group.episodes.some((episode) => passes(group, episode)));
  listGroups(0);
}

for (const [name, field] of Object.entries(CHOICES)) {
  fillChoices(filters.elements[name], field);
}
for (const name of ["lowest", "highest"]) {
  filters.elements[name].parentElement.hidden = !report.runs.some((run) => run.has_rewards);
}
followControls(filters, applyFilters);
filters.addEventListener("reset", () => setTimeout(applyFilters)); // the fields are cleared after the event
filters.addEventListener("submit", (event) => event.preventDefault());
for (const [id, distance] of Object.entries({ previous: -GROUPS_A_PAGE, next: GROUPS_A_PAGE })) {
  const button = document.getElementById(id);
  button.addEventListener("click", () => button.ariaDisabled === "true" || listGroups(firstListed + distance));
}
applyFilters();
