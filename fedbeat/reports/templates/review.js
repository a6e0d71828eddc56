"use strict";

// Users' text enters the page through textContent alone.
const find = (selector, within = document) => within.querySelector(selector);
const { identity, classes, classCells, savedLines, suspects } = JSON.parse(find("#content").textContent);
const DROP = -1;
const STORAGE_KEY = `fedbeat review ${identity}`;

// Every decision so far, as [fingerprint, the position of a class or DROP, the row's cells]. A row's
// last one counts. They may include rows of another page of this run, made before its data changed.
let decisions = [];
let current = suspects[0];

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    find("#unsaved").hidden = false;
  }
}

function recall() {
  withStorage((storage) => (decisions = JSON.parse(storage.getItem(STORAGE_KEY) ?? "[]")));
}

function remember() {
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
  const fillMenu = () => menu.length > 1 || menu.append(...classes.map((name, at) => new Option(name, at)));
  menu.onfocus = menu.onpointerdown = fillMenu; // Only then, since there may be many classes.
  menu.onchange = () => {
    if (menu.value !== "") decide(suspect, Number(menu.value));
    menu.value = "";
    menu.blur();
  };
  card.onclick = ({ target }) => {
    if (target.dataset.verdict) act(suspect, target.dataset.verdict);
    else if (!target.closest("select")) moveTo(suspect);
  };
  suspect.card = find("main").appendChild(card);
}

function act(suspect, verdict) {
  decide(suspect, { accept: suspect.suggested, confirm: suspect.label, drop: DROP }[verdict]);
}

function decide(suspect, label) {
  decisions.push([suspect.fingerprint, label, suspect.cells]);
  remember();
  current = suspect;
  step(1);
}

function undo() {
  const [fingerprint] = decisions.pop() ?? [];
  remember();
  moveTo(suspects.find((each) => each.fingerprint === fingerprint) ?? current);
}

function step(by) {
  const visible = suspects.filter(isVisible);
  moveTo(visible[visible.indexOf(current) + by] ?? current);
}

function moveTo(suspect) {
  current = suspect;
  show();
  current.card.scrollIntoView({ block: "nearest" });
}

function moveToUndecided() {
  const [verdicts, visible] = [new Map(decisions), suspects.filter(isVisible)];
  moveTo(visible.find((each) => !verdicts.has(each.fingerprint)) ?? visible[0] ?? current);
}

function isVisible({ client, label }) {
  const [wantedClient, wantedLabel] = [find("#client").value, find("#label").value];
  return (wantedClient === "" || wantedClient === client) && (wantedLabel === "" || +wantedLabel === label);
}

function show() {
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
  const done = suspects.filter((each) => verdicts.has(each.fingerprint)).length;
  find("#progress").textContent = `${done} of ${suspects.length} reviewed`;
}

function save() {
  const cellsToday = new Map(suspects.map((suspect) => [suspect.fingerprint, suspect.cells]));
  const lines = new Map();
  for (const [fingerprint, label, cells] of decisions) {
    lines.set(fingerprint, `${cellsToday.get(fingerprint) ?? cells},${classCells[label] ?? "drop"}`);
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
  a: () => act(current, "accept"),
  c: () => act(current, "confirm"),
  d: () => act(current, "drop"),
  r: relabel,
  u: undo,
  arrowdown: () => step(1),
  arrowup: () => step(-1),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (key === "escape") event.target.blur();
  const isElsewhere = event.ctrlKey || event.metaKey || event.altKey || event.target.closest("select");
  if (isElsewhere || !Object.hasOwn(KEYS, key) || (key !== "u" && !isVisible(current))) return;
  event.preventDefault();
  KEYS[key]();
};

for (const client of [...new Set(suspects.map((each) => each.client))].sort()) {
  find("#client").append(new Option(client, client));
}
for (const label of [...new Set(suspects.map((each) => each.label))].sort((a, b) => a - b)) {
  find("#label").append(new Option(classes[label], label));
}
find("#client").onchange = find("#label").onchange = ({ target }) => {
  target.blur();
  moveToUndecided();
};
find("#undo").onclick = undo;
find("#save").onclick = save;
window.onstorage = () => {
  recall(); // The same page may be open in another tab.
  show();
};
suspects.forEach(addCard);
recall();
moveToUndecided();
