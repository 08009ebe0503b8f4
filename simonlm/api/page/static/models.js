// The models: choosing one, what each can do, and downloading and unloading them.

import * as conversation from "./conversation.js";
import { $, button, element, formatSize, notify, rebuild, setText } from "./dom.js";
import { isPicture } from "./files.js";
import { json } from "./server.js";

const ROUTER_EMBEDDER = "router-embeddings";
const STATES = {
  not_downloaded: "Not downloaded", downloading: "Downloading", converting: "Converting", on_disk: "On disk",
  loading: "Loading", loaded: "Loaded", failed: "Failed", remote: "Remote", unreachable: "Unreachable",
};
const IN_PROGRESS = ["downloading", "converting", "loading"];
const ABILITIES = { thinking: "Thinks", insert: "Fills in code" };

let models = [];
// What the server has said of each model's download and abilities, once the user has asked.
const sizes = new Map();
const abilities = new Map();
export const changes = new EventTarget();

export async function refresh(options) {
  models = (await json("v1/models?poll", options)).data;
  changes.dispatchEvent(new Event("change"));
}

export function render(chat) {
  const chosen = find(chat.model);
  setText($("model-name"), chat.model);
  setText($("model-state"), chosen ? STATES[chosen.state] : "");
  const needsEmbedder = chosen?.branches.length || chat.search === "auto";
  const needed = [chosen, needsEmbedder && find(ROUTER_EMBEDDER)].filter((model) => model && isMissing(model));
  const isBlind = chosen && !chosen.vision && chat.draftFiles.some(isPicture);
  const isUnknown = models.length > 0 && !chosen;
  rebuild($("model-notes"), [needed.map(snapshot), isBlind, isUnknown, chat.model], () => [
    ...needed.map(downloadBanner),
    isBlind && choiceBanner(`${chat.model} can't see pictures.`),
    isUnknown && choiceBanner(`This server doesn't list ${chat.model}.`),
  ]);
  if ($("models").open) renderList(chat);
}

// What a reply that hasn't begun is waiting for.
export function describeWait(name) {
  const model = find(name);
  if (!IN_PROGRESS.includes(model?.state)) return { text: "Waiting for the model…" };
  return { text: `${STATES[model.state]} ${model.id}…`, fraction: fractionOf(model) };
}

function find(name) {
  return models.find(({ id }) => id === name);
}

function isMissing({ state }) {
  return ["not_downloaded", "downloading", "converting", "failed"].includes(state);
}

function fractionOf({ progress }) {
  return progress?.total ? progress.done / progress.total : 0;
}

// All that is shown of a model, so that its row is rebuilt only when that changes.
function snapshot(model) {
  const { id, state, problem, vision, route, meta } = model;
  return [id, state, problem, vision, route, meta, Math.floor(100 * fractionOf(model)), sizes.get(id), abilities.get(id)];
}

function renderList(chat) {
  const chatModels = models.filter((model) => !model.embeddings && !model.reranks);
  const groups = { "Routes": [], "Ready": [], "To download": [] };
  for (const model of chatModels) {
    const group = model.route.length ? "Routes" : isMissing(model) ? "To download" : "Ready";
    groups[group].push(model);
  }
  rebuild($("model-list"), [chatModels.map(snapshot), chat.model], () => ["Ready", "Routes", "To download"]
    .filter((group) => groups[group].length)
    .flatMap((group) => [
      element("h3", { textContent: group }),
      element("ul", {}, ...groups[group].map((model) => modelRow(model, chat.model))),
    ]));
}

function modelRow(model, chosenId) {
  const choose = () => {
    conversation.change({ model: model.id });
    $("models").close();
  };
  const name = button("", choose, { name: `choose ${model.id}`, className: "title", ariaCurrent: model.id === chosenId ? "true" : null });
  name.append(element("strong", { textContent: model.id }), " ", element("small", { textContent: facts(model).join(" · ") }));
  return element("li", {}, name, ...model.route.length ? [] : controls(model), model.problem && element("p", { className: "problem", textContent: model.problem }));
}

function facts(model) {
  const sees = model.vision ? ["Sees pictures"] : [];
  if (model.branches.length) return [`Chooses ${model.branches.join(" or ")} for each conversation`, ...sees];
  if (model.route.length) return [model.route.join(", then "), ...sees];
  const { size, n_ctx: context } = model.meta;
  const sizeFacts = [size && formatSize(size), context && `${context.toLocaleString()} tokens`];
  return [STATES[model.state], ...sizeFacts, ...sees, ...abilities.get(model.id) ?? []].filter(Boolean);
}

function controls(model) {
  const control = (text, action) => button(text, action, { name: `control ${model.id}`, ariaLabel: `${text} ${model.id}` });
  const post = (path) => () => json(path, { body: { model: model.id } }).then(() => refresh(), (error) => {
    $("models").close();
    notify(error.message);
  });
  if (IN_PROGRESS.includes(model.state)) {
    const progress = element("progress", { ariaLabel: `${STATES[model.state]} ${model.id}` });
    if (fractionOf(model)) progress.value = fractionOf(model);
    return [progress, control("Cancel", post("models/unload"))];
  }
  if (model.state === "loaded") return [control("Unload", post("models/unload"))];
  if (!isMissing(model)) return [];
  const size = sizes.get(model.id);
  if (size === undefined) return [control("Check the size", () => askSize(model))];
  return [control(size ? `Download ${formatSize(size)}` : "Download", post("models/load"))];
}

// The server asks the Hub, so this happens only for a model that the user has picked out.
async function askSize({ id }) {
  sizes.set(id, 0);
  sizes.set(id, (await json("page/download-size", { body: { model: id }, quiet: true }).catch(() => ({ bytes: 0 }))).bytes);
  changes.dispatchEvent(new Event("change"));
}

function downloadBanner(model) {
  if (!sizes.has(model.id)) askSize(model);
  const subject = model.id === ROUTER_EMBEDDER ? "The model behind Auto" : model.id;
  const text = model.problem ?? (model.state === "not_downloaded" ? `${subject} needs a download.` : `${subject} is ${model.state}.`);
  return element("div", { className: "banner" }, element("span", { textContent: text }), ...controls(model));
}

function choiceBanner(text) {
  return element("div", { className: "banner" }, element("span", { textContent: text }), button("Choose a model", showList));
}

async function showList() {
  $("models").showModal();
  renderList(conversation.current());
  for (const { id, state, route, embeddings, reranks } of models) {
    if (abilities.has(id) || route.length || embeddings || reranks || !["on_disk", "loaded"].includes(state)) continue;
    const { capabilities = [] } = await json("api/show", { body: { model: id }, quiet: true }).catch(() => ({}));
    abilities.set(id, capabilities.map((name) => ABILITIES[name]).filter(Boolean));
    changes.dispatchEvent(new Event("change"));
  }
}

$("open-models").onclick = showList;
