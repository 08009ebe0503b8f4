// The model picker, with each model's state and any download's progress.

import { models } from "./server.js";

const select = document.getElementById("model");
const progress = document.getElementById("progress");

function label({ id, state, progress: done, route }) {
  const percent = done?.total ? ` ${Math.floor(100 * done.done / done.total)}%` : "";
  return `${id}${route.length ? " (route)" : ""} · ${state.replace("_", " ")}${percent}`;
}

// Returns the chosen model's card. Options change in place, so that an open list stays open.
export async function refresh(wanted, quietly) {
  const cards = (await models(quietly)).filter((card) => !card.embeddings);
  if (cards.map((card) => card.id).join() !== [...select.options].map((option) => option.value).join()) {
    select.replaceChildren(...cards.map((card) => new Option("", card.id)));
  }
  cards.forEach((card, at) => {
    if (select.options[at].text !== label(card)) select.options[at].text = label(card);
  });
  const chosen = cards.find((card) => card.id === wanted()) ?? cards.find((card) => card.id === "default");
  if (select.value !== chosen?.id) select.value = chosen?.id;
  progress.hidden = !chosen?.progress;
  if (chosen?.progress?.total) progress.value = chosen.progress.done / chosen.progress.total;
  else progress.removeAttribute("value");
  return chosen;
}
