// Decides which view the page shows, and keeps it fresh. The address after # holds all that has been chosen.

import { Refusal, find, get, modelPath, token } from "./api.js";
import { loadCharts } from "./charts.js";
import { showModel, skillTone, statusOf } from "./model.js";
import { badge, byId, count, element, fill, load, nameOf, row, signed } from "./page.js";
import { readStreams, showStreams } from "./stream.js";

const LEAST_PAUSE_MILLISECONDS = 1000;
const LISTED_MODELS = 200;
const SEARCH_FROM_MODELS = 8;

let pause = LEAST_PAUSE_MILLISECONDS;
let round = 0;
let timer;

const currentPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function show(view) {
  for (const main of document.querySelectorAll("body > main")) main.hidden = main.id !== view;
}

// Each of these reads what it needs, and returns what draws it: an answer may be outdated by the time it comes.

async function readDocs() {
  if (byId("docs").hasChildNodes()) return () => show("docs");
  const [spec] = await Promise.all([
    get("openapi.json"),
    load("script", { src: "static/swagger-ui-bundle.js" }),
    load("link", { rel: "stylesheet", href: "static/swagger-ui.css" }),
  ]);
  return () => {
    show("docs");
    const onComplete = () => token.get() && ui.preauthorizeApiKey("token", token.get());
    const ui = SwaggerUIBundle({ spec, domNode: byId("docs"), validatorUrl: null, onComplete });
  };
}

async function readOverview(place) {
  const began = performance.now();
  const { models } = await get("v1/models");
  // A service with thousands of models is asked less often.
  pause = Math.max(LEAST_PAUSE_MILLISECONDS, 3 * (performance.now() - began));
  if (!models.length) return showEmpty;
  const model = models.find(({ name }) => name === place.model) ?? models[0];
  const within = place.model === model.name ? place : {};
  const [gradients, streams] = await Promise.all([
    find(`${modelPath(model.name)}/gradients`),
    readStreams(model, within),
    loadCharts(),
  ]);
  return () => {
    show("overview");
    // A model that sorts first must not take over the page when it appears.
    const settled = new URLSearchParams({ model: model.name });
    if (place.model !== model.name) history.replaceState(null, "", `#${settled}`);
    document.title = `${model.name} · bptt`;
    showModels(models, model);
    if (gradients) showModel(model, gradients);
    showStreams(model, within, streams);
  };
}

function showEmpty() {
  show("empty");
  const lines = [
    `curl ${new URL("v1/models/first/streams/one/events", document.baseURI)}`,
    token.get() && `-H "Authorization: Bearer $BPTT_API_TOKEN"`,
    `-H 'Content-Type: application/json'`,
    `-d '{"value": [3, 5, 8, 5, 3, 5, 8, 5]}'`,
  ];
  fill("first-command", lines.filter(Boolean).join(" \\\n  "));
}

function showModels(models, current) {
  const search = byId("model-search");
  search.hidden = models.length < SEARCH_FROM_MODELS && !search.value;
  const matching = models.filter(({ name }) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
  const rows = matching.slice(0, LISTED_MODELS).map((model) => {
    const [status, tone] = statusOf(model);
    const skill = element("span", "", "skill ", element("span", skillTone(model.skill), signed(model.skill)));
    return row(
      { model: model.name },
      model === current,
      element("span", "line", nameOf(model.name), element("small", tone, status)),
      element("span", "line hint", skill, element("span", "", `backlog ${count(model.backlog)}`)),
    );
  });
  fill("models", ...rows);
  fill(
    "more-models",
    matching.length > rows.length ? `${count(matching.length - rows.length)} more: search to find one.` : "",
  );
}

function showTrouble(text, label = "live", tone = "good") {
  fill("trouble", text);
  byId("trouble").hidden = !text;
  badge("connection", label, tone);
  byId("connection").hidden = false;
}

function showSignIn() {
  show("sign-in");
  byId("trouble").hidden = byId("connection").hidden = true;
  byId("wrong-token").hidden = !token.get();
  byId("token").focus();
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const [mine, place] = [++round, currentPlace()];
  try {
    const wantsDocs = "docs" in place || location.pathname.endsWith("/docs");
    const unready = await get("readyz").then(
      () => "",
      (error) => (error instanceof Refusal ? error.message : Promise.reject(error)),
    );
    const drawView = await (wantsDocs ? readDocs() : readOverview(place));
    if (mine !== round) return;
    drawView();
    if (unready) showTrouble(unready, "not ready", "warning");
    else showTrouble("");
  } catch (error) {
    if (mine !== round) return;
    if (error.status === 401) return showSignIn();
    showTrouble(
      error instanceof Refusal ? error.message : `No answer from the service (${error.message}). Trying again.`,
      "offline",
      "bad",
    );
  }
  timer = setTimeout(refresh, pause);
}

function refreshOnceTypingPauses() {
  clearTimeout(timer);
  round += 1;
  timer = setTimeout(refresh, 150);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  event.target.reset();
  refresh();
});
byId("column").addEventListener("change", ({ target }) => {
  location.hash = new URLSearchParams({ ...currentPlace(), column: target.value });
});
byId("models").addEventListener("click", () => (byId("stream-search").value = ""));
byId("model-search").addEventListener("input", refreshOnceTypingPauses);
byId("stream-search").addEventListener("input", refreshOnceTypingPauses);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
