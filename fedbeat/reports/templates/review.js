"use strict";

// Users' text enters the page through textContent alone.
const find = (selector, within = document) => within.querySelector(selector);
const { identity, classes, classCells, savedLines, suspects } = JSON.parse(find("#content").textContent);
const DROP = -1;
const STORAGE_KEY = `fedbeat review ${identity}`;

// Every decision so far, as [fingerprint, the index of a class or DROP, the row's cells]. A row's last
// decision counts. Decisions may also come from an earlier page of this run, made before its data changed.
let decisions = [];
let current = suspects[0];

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    find("#unsaved").hidden = false;
  }
}

function loadDecisions() {
  withStorage((storage) => (decisions = JSON.parse(storage.getItem(STORAGE_KEY) ?? "[]")));
}

function storeDecisions() {
  withStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(decisions)));
}

function addCard(suspect) {
  const card = find("template").content.firstElementChild.cloneNode(true);
  if (suspect.image) {
    find(".sample", card).append(Object.assign(new Image(), { src: suspect.image, alt: suspect.name }));
  } else {
    find(".sample", card).textContent = suspect.text;
  }
  const chance = `${(100 * suspect.score).toFixed(suspect.score < 0.1 ? 1 : 0)}% likely wrong`;
  find(".about", card).textContent = `${suspect.name} · client ${suspect.client} · ${chance}`;
  find(".given", card).textContent = classes[suspect.label];
  find(".suggested", card).textContent = classes[suspect.suggested];
  const menu = find("select", card);
  const fillMenu = () => menu.length > 1 || menu.append(...classes.map((name, index) => new Option(name, index)));
  menu.onfocus = menu.onpointerdown = fillMenu; // Filled on demand, since there may be many classes.
  menu.onchange = () => {
    if (menu.value !== "") decide(suspect, Number(menu.value));
    menu.value = "";
    menu.blur();
  };
  card.onclick = ({ target }) => {
    if (target.dataset.verdict) applyVerdict(suspect, target.dataset.verdict);
    else if (!target.closest("select")) moveTo(suspect);
  };
  suspect.card = find("main").appendChild(card);
}

function applyVerdict(suspect, verdict) {
  decide(suspect, { accept: suspect.suggested, confirm: suspect.label, drop: DROP }[verdict]);
}

function decide(suspect, label) {
  decisions.push([suspect.fingerprint, label, suspect.cells]);
  storeDecisions();
  current = suspect;
  step(1);
}

function undo() {
  const [fingerprint] = decisions.pop() ?? [];
  storeDecisions();
  moveTo(suspects.find((suspect) => suspect.fingerprint === fingerprint) ?? current);
}

function step(offset) {
  const visible = suspects.filter(isVisible);
  moveTo(visible[visible.indexOf(current) + offset] ?? current);
}

function moveTo(suspect) {
  current = suspect;
  render();
  current.card.scrollIntoView({ block: "nearest" });
}

function moveToUndecided() {
  const verdicts = new Map(decisions);
  const visible = suspects.filter(isVisible);
  moveTo(visible.find((suspect) => !verdicts.has(suspect.fingerprint)) ?? visible[0] ?? current);
}

function isVisible({ client, label }) {
  const wantedClient = find("#client").value;
  const wantedLabel = find("#label").value;
  return (wantedClient === "" || wantedClient === client) && (wantedLabel === "" || +wantedLabel === label);
}

function render() {
  const verdicts = new Map(decisions);
  for (const suspect of suspects) {
    const { card } = suspect;
    const label = verdicts.get(suspect.fingerprint);
    const changed = label === DROP ? "Dropped" : `Relabelled as ${classes[label]}`;
    const text = label === undefined ? "" : label === suspect.label ? "Confirmed" : changed;
    const verdict = find(".verdict", card);
    if (verdict.textContent !== text) verdict.textContent = text;
    card.hidden = !isVisible(suspect);
    card.classList.toggle("done", label !== undefined);
    card.classList.toggle("current", suspect === current);
  }
  const done = suspects.filter((suspect) => verdicts.has(suspect.fingerprint)).length;
  find("#progress").textContent = `${done} of ${suspects.length} reviewed`;
}

function save() {
  const currentCells = new Map(suspects.map((suspect) => [suspect.fingerprint, suspect.cells]));
  const lines = new Map();
  for (const [fingerprint, label, cells] of decisions) {
    lines.set(fingerprint, `${currentCells.get(fingerprint) ?? cells},${classCells[label] ?? "drop"}`);
  }
  const text = [...savedLines, ...lines.values(), ""].join("\r\n");
  const mark = /[^\x00-\x7f]/.test(text) ? "\ufeff" : ""; // Without it, Excel reads a legacy encoding.
  const file = new Blob([mark, text], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

function relabel() {
  const menu = find("select", current.card);
  menu.focus();
  menu.showPicker?.();
}

const KEYS = {
  a: () => applyVerdict(current, "accept"),
  c: () => applyVerdict(current, "confirm"),
  d: () => applyVerdict(current, "drop"),
  r: relabel,
  u: undo,
  arrowdown: () => step(1),
  arrowup: () => step(-1),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (key === "escape") event.target.blur();
  const isForBrowser = event.ctrlKey || event.metaKey || event.altKey || event.target.closest("select");
  if (isForBrowser || !Object.hasOwn(KEYS, key) || (key !== "u" && !isVisible(current))) return;
  event.preventDefault();
  KEYS[key]();
};

for (const client of [...new Set(suspects.map((suspect) => suspect.client))].sort()) {
  find("#client").append(new Option(client, client));
}
for (const label of [...new Set(suspects.map((suspect) => suspect.label))].sort((a, b) => a - b)) {
  find("#label").append(new Option(classes[label], label));
}
find("#client").onchange = find("#label").onchange = ({ target }) => {
  target.blur();
  moveToUndecided();
};
find("#undo").onclick = undo;
find("#save").onclick = save;
window.onstorage = () => {
  loadDecisions(); // The same page may be open in another tab.
  render();
};
suspects.forEach(addCard);
loadDecisions();
moveToUndecided();
