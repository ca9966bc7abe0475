// The tabs, the header, and waiting for the model.

import { callJson, sleep } from "./api.js";
import { mountChat } from "./chat.js";
import { update } from "./dom.js";
import { mountEngine } from "./engine.js";
import { mountGenerate } from "./generate.js";
import { mountRollouts } from "./rollouts.js";
import { watchState } from "./state.js";

const RETRY_MS = 1000;
const tabs = [...document.querySelectorAll("[role=tab]")];
const byId = (id) => document.getElementById(id);
const panelOf = (tab) => byId(tab.getAttribute("aria-controls"));

/** @type {(chosen: HTMLElement) => void} */
function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
    panelOf(tab).dispatchEvent(new Event("toggle"));
  }
  history.replaceState(null, "", `#/${panelOf(chosen).id}`);
}

const followHash = () => select(tabs.find((tab) => location.hash === `#/${panelOf(tab).id}`) ?? tabs[0]);

/** @returns {Promise<Object>} */
async function loadedModel() {
  for (;; await sleep(RETRY_MS)) {
    const model = await callJson("model_info").catch(() => null);
    if (model) return model;
  }
}

/** @type {(open: (file: File) => void) => void} */
function takeDrops(open) {
  const isTrajectoryDrop = (event) => event.dataTransfer.types.includes("Files") && event.target.name !== "upload";
  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  addEventListener("dragover", (event) => highlight(isTrajectoryDrop(event)) && event.preventDefault());
  addEventListener("dragleave", () => highlight(false));
  addEventListener("drop", (event) => {
    highlight(false);
    if (!isTrajectoryDrop(event)) return;
    event.preventDefault();
    select(byId("tab-rollouts"));
    open(event.dataTransfer.files[0]);
  });
}

tabs.forEach((tab, index) => {
  tab.onclick = () => select(tab);
  tab.onkeydown = ({ key }) => {
    const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[key];
    if (next === undefined) return;
    select(tabs.at(next));
    tabs.at(next).focus();
  };
});
addEventListener("hashchange", followHash);
followHash();
watchState(({ name, label, sentence }) => {
  update(byId("state"), label);
  Object.assign(byId("state"), { className: name, title: sentence });
});
mountEngine(byId("engine"));

const model = await loadedModel();
byId("model").textContent = `${model.served_model_name} on ${model.engine.device}`;
(model.model_type === "diffusion" ? mountGenerate : mountChat)(byId("generate"), model);
takeDrops(mountRollouts(byId("rollouts"), model));
