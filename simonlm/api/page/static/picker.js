// The model picker, with each model's state and any download's progress.

import { models } from "./server.js";

const select = document.getElementById("model");
const progress = document.getElementById("progress");

function label({ id, state, progress: download, route }) {
  const percent = download?.total ? ` ${Math.floor(100 * download.done / download.total)}%` : "";
  return `${id}${route.length ? " (route)" : ""} · ${state.replace("_", " ")}${percent}`;
}

// Returns the chosen model. Options change in place, so that an open list stays open.
export async function refresh(getModelId, skipKeyPrompt) {
  const chatModels = (await models(skipKeyPrompt)).filter((model) => !model.embeddings && !model.reranks);
  if (chatModels.map((model) => model.id).join() !== [...select.options].map((option) => option.value).join()) {
    select.replaceChildren(...chatModels.map((model) => new Option("", model.id)));
  }
  chatModels.forEach((model, index) => {
    if (select.options[index].text !== label(model)) select.options[index].text = label(model);
  });
  const chosen = chatModels.find((model) => model.id === getModelId()) ?? chatModels.find((model) => model.id === "default");
  if (select.value !== chosen?.id) select.value = chosen?.id;
  progress.hidden = !chosen?.progress;
  if (chosen?.progress?.total) progress.value = chosen.progress.done / chosen.progress.total;
  else progress.removeAttribute("value");
  return chosen;
}
