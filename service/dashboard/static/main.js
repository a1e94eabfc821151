// Decides which parts of the page are needed, and tells of trouble with the service or the token.

import { anomalyList } from "./anomalies.js";
import { Refusal, get, token } from "./api.js";
import { chosenModel } from "./model.js";
import { modelList } from "./models.js";
import { badge, byId, fillOrHide, showView } from "./page.js";
import { reference } from "./reference.js";
import { chosenStream } from "./stream.js";
import { streamList } from "./streams.js";
import { followAll, watchAll } from "./watch.js";

let needsToken = false;
let whyUnready = "";

const readiness = {
  ask: () => "readyz",
  read: (path) =>
    get(path).then(
      () => "",
      (error) => (error instanceof Refusal ? error.message : Promise.reject(error)),
    ),
  show: (reason) => (whyUnready = reason),
};

function showTrouble(errors) {
  if (errors.some(({ status }) => status === 401)) return askForToken();
  const [error] = errors;
  const silence = error && `No answer from the service (${error.message}). What is shown may be old. Trying again.`;
  fillOrHide("trouble", error instanceof Refusal ? error.message : silence || whyUnready);
  badge("connection", ...(error ? ["offline", "bad"] : whyUnready ? ["not ready", "warning"] : ["live", "good"]));
  byId("connection").hidden = false;
}

function askForToken() {
  needsToken = true;
  showView("sign-in");
  byId("trouble").hidden = byId("connection").hidden = true;
  byId("wrong-token").hidden = !token.get();
  byId("token").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  event.target.reset();
  needsToken = false;
  followAll();
});

byId("skip").addEventListener("click", () => {
  (byId("anomalies").querySelector("[tabindex='0']") ?? byId("anomaly-sort")).focus();
});

const wantsDocs = (place) => "docs" in place || location.pathname.endsWith("/docs");
const onlyIf = (isNeeded) => (part) => ({
  ...part,
  ask: (place) => (!needsToken && isNeeded(place) ? part.ask(place) : null),
});
const dashboard = [modelList, chosenModel, anomalyList, streamList, chosenStream];

watchAll(
  [onlyIf(() => true)(readiness), onlyIf(wantsDocs)(reference), ...dashboard.map(onlyIf((place) => !wantsDocs(place)))],
  showTrouble,
);
addEventListener("hashchange", followAll);
followAll();
