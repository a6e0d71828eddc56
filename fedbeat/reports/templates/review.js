// The page shows one row at a time, and only that row can be judged. No shortcut acts while a dialog is open,
// and only Enter and Escape do while a number is typed. Users' text enters the page as text nodes alone.

const { cards, earlierCards, features, isDrawn } = content;
const MAX_MATCHES = 50;
const MAX_TINY_SIDE = 64; // Smoothing would only blur an image as small as this.
const hasClasses = run.kind === "classes";
const filters = [find("#client-filter"), find("#label-filter")];
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

let current = null; // The card on the screen, or null at the end.
let undoSteps = []; // This tab's changes, as { card, before, filterValues }.
let hasUnsavedChanges = false;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function setText(selector, text, container = selector) {
  find(selector).textContent = text ?? "";
  find(container).hidden = !text;
}

// Moving between cards

function filteredCards() {
  const [client, label] = filters.map((filter) => filter.value);
  return cards.filter((card) => (!client || card.client === client) && (!label || card.label === label));
}

// Return the next card without a verdict, or null. In a random draw that is always the first such card.
function nextUnchecked(after) {
  const filtered = filteredCards();
  const start = isDrawn ? 0 : filtered.indexOf(after) + 1;
  return [...filtered.slice(start), ...filtered.slice(0, start)].find((card) => !verdictOf(card)) ?? null;
}

// Return the card one step back or forward, null for the end, or undefined if there is no such step.
function neighbour(step) {
  if (earlierCards.includes(current)) return nextUnchecked();
  const firstUnchecked = nextUnchecked();
  const isReachable = (card) => !isDrawn || verdictOf(card) || card === firstUnchecked;
  const reachable = [...filteredCards().filter(isReachable), ...(firstUnchecked ? [] : [null])];
  return reachable[reachable.indexOf(current) + step];
}

function show(card) {
  if (card === undefined) return;
  if (cards.includes(card) && !filteredCards().includes(card)) filters.forEach((filter) => (filter.value = ""));
  current = card;
  render();
  if (!card) return;
  renderSample(card);
  if (!hasClasses) resetEditor(card);
  find("#question").scrollTop = find("#sample").scrollTop = 0;
  if (!find("dialog[open]")) find("#sample").focus(); // Space and ↓ then scroll the sample.
}

// Changing verdicts

function change(card, entry, message) {
  storeEntries([[card.key, entry]]);
  hasUnsavedChanges = true;
  find("#last").textContent = `${message} · ${card.name}`;
  find("#saved").hidden = true;
}

// Give the current card a verdict, or with null remove the one that it has.
function decide(verdict) {
  const card = current;
  if (!card) return;
  undoSteps.push({ card, before: entries.get(card.key) ?? null, filterValues: filters.map(({ value }) => value) });
  change(card, verdict && { verdict, columns, cells: card.cells, run }, verdict ? describe(card, verdict) : "Removed");
  show(verdict ? nextUnchecked(card) : card);
}

function undo() {
  const { card, before, filterValues } = undoSteps.pop();
  change(card, before, "Undone");
  filters.forEach((filter, index) => (filter.value = filterValues[index]));
  show(card);
}

function save() {
  loadEntries();
  const file = new Blob([verdictsAsCsv()], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: content.savedFile }).click();
  hasUnsavedChanges = false;
  find("#saved").hidden = !current;
}

// Drawing

const kindOf = (card, verdict) => (verdict === card.label ? "right" : isDropped(verdict) ? "dropped" : "changed");

function describe(card, verdict) {
  const texts = { right: `${verdict} is right`, changed: `${card.label} → ${verdict}`, dropped: "Dropped" };
  return texts[kindOf(card, verdict)];
}

function describeScore({ score, impossible }) {
  if (hasClasses) return `${(100 * score).toFixed(score < 0.1 ? 1 : 0)}% likely wrong`;
  return impossible || `Suspicion ${score.toFixed(2)} of 1`;
}

function render() {
  const filtered = filteredCards();
  const checked = cards.filter(verdictOf);
  const share = (some) => `${some.filter(verdictOf).length.toLocaleString("en")} of ${some.length.toLocaleString("en")}`;
  const filterName = filters.map(({ value }) => value).filter(Boolean).join(", ");
  find("#progress").textContent = filterName
    ? `${filterName}: ${share(filtered)} checked · ${share(cards)} in all`
    : `${share(cards)} checked`;
  Object.assign(find("progress"), { max: filtered.length || 1, value: filtered.filter(verdictOf).length });
  find("#unstored").hidden = isStorageReadable && !unstored.size;
  find("#undo").disabled = !undoSteps.length;
  find("#back").disabled = neighbour(-1) === undefined;
  find("#forward").disabled = neighbour(1) === undefined;
  find("#card").hidden = !current;
  find("#end").hidden = !!current;
  if (current) return renderQuestion(current);

  const isComplete = checked.length === cards.length;
  const tally = (kind) => checked.filter((card) => kindOf(card, verdictOf(card)) === kind).length;
  find("#end h2").textContent = isComplete ? "All rows are checked" : `No rows are left for ${filterName}`;
  find("#tally").textContent =
    `${count(tally("right"), "label")} right, ${tally("changed")} changed, ${count(tally("dropped"), "row")} dropped.`;
  find("#unfilter").hidden = isComplete;
}

function renderSample({ name, client, image, text, values = [] }) {
  find("#about").textContent = client ? `client ${client} · ${name}` : name;
  find("#enlarge").hidden = !image;
  if (image) find("#enlarge img").src = image;
  setText("#text", text);
  const rows = values.map((value, index) => {
    const cell = element("td", { className: value === null ? "gap" : "", dir: "auto" }, value ?? "missing");
    return element("tr", {}, element("th", { scope: "row" }, features[index]), cell);
  });
  find("#values").replaceChildren(...rows);
  find("#values").hidden = !rows.length;
  const cut = features.length - values.length;
  setText("#cut", cut ? `Not shown: ${count(cut, "more column")}.` : "");
}

function renderQuestion(card) {
  const verdict = verdictOf(card);
  const keyOf = (label) => hasClasses && classes.find(({ name }) => name === label)?.key;
  const answer = (label, keys, ...text) => {
    const hint = element("kbd", {}, keys.filter(Boolean).join(" "));
    const button = element("button", { onclick: () => decide(label) }, element("span", {}, ...text), hint);
    return Object.assign(button, { ariaPressed: String(label === verdict), ariaKeyShortcuts: hint.textContent });
  };
  const hasKeys = hasClasses && !!classes[0].key;
  const others = (hasKeys ? classes.map(({ name }) => name) : [card.suggested]).filter((name) => name && name !== card.label);
  const isMany = others.length > 3;
  const buttons = [answer(card.label, ["c"], "The label is ", element("b", {}, "right"))];
  for (const name of others) {
    const isSuggested = name === card.suggested;
    const note = isSuggested ? element("span", { className: "muted" }, " suggested") : "";
    const keys = [isSuggested && "a", keyOf(name)];
    buttons.push(answer(name, keys, isMany ? "" : "It should be ", element("b", { dir: "auto" }, name), note));
  }
  if (hasClasses && !hasKeys) buttons.push(element("button", { onclick: openClasses }, "It is another class…", element("kbd", {}, "r")));
  if (!isClass(DROP)) buttons.push(answer(DROP, ["d"], "Drop the row"));
  find("#answers").replaceChildren(...buttons);
  find("#answers").classList.toggle("many", isMany);
  find("#label").textContent = card.label;
  setText("#score", card.score === undefined ? "" : describeScore(card));
  const origin = entries.get(card.key) ? "Your verdict" : "From an earlier review";
  setText("#standing span", verdict && `${origin}: ${describe(card, verdict)}`, "#standing");
  find("#clear").hidden = !entries.get(card.key);
}

// Say which of the browser's verdicts this page does not show, and offer those of another run.
function renderNotices() {
  const shownKeys = new Set([...cards, ...earlierCards].map(({ key }) => key));
  const elsewhere = [...entries].filter(([key, entry]) => entry && !shownKeys.has(key)).length;
  const elsewhereText = `From an earlier page, on rows that have changed or are not on this one: ${count(elsewhere, "verdict")}.`;
  setText("#elsewhere span", elsewhere ? `${elsewhereText} Save includes them.` : "", "#elsewhere");
  const offered = entriesOfOtherRun();
  const offer = `This browser has ${count(offered.length, "verdict")} on this data from another run, ${offered[0]?.[1].run.name}.`;
  setText("#other-run span", offered.length ? offer : "", "#other-run");
}

// Dialogs

function listButton(dialog, action, ...children) {
  const onclick = () => {
    find(dialog).close();
    action();
  };
  return element("button", { onclick }, ...children);
}

const pick = (name) => (hasClasses ? decide(name) : toggleTag(name));

function openClasses() {
  if (!current) return;
  find("#class-dialog input").value = "";
  searchClasses();
  find("#class-dialog").showModal();
}

function searchClasses() {
  const typed = find("#class-dialog input").value.trim();
  const query = typed.toLowerCase();
  const rank = (name) => (name === typed) + (name.toLowerCase() === query) + name.toLowerCase().startsWith(query);
  const matches = classes.map(({ name }) => name).filter((name) => name.toLowerCase().includes(query));
  matches.sort((first, second) => rank(second) - rank(first));
  const buttons = matches.slice(0, MAX_MATCHES).map((name) => listButton("#class-dialog", () => pick(name), name));
  if (query) buttons[0]?.classList.add("first-match");
  const more = matches.length > MAX_MATCHES ? "Type to find the others." : matches.length ? "" : `No ${hasClasses ? "class" : "tag"} has that name.`;
  find("#class-dialog .list").replaceChildren(...buttons, more);
}

function openVerdicts() {
  const buttonFor = (card) => {
    const name = element("span", { className: "muted" }, [card.client, card.name].filter(Boolean).join(" · "));
    return listButton("#verdicts-dialog", () => show(card), element("b", {}, describe(card, verdictOf(card))), name);
  };
  const buttons = cards.filter(verdictOf).reverse().map(buttonFor);
  if (earlierCards.length) buttons.push(element("h2", {}, "From earlier reviews"), ...earlierCards.map(buttonFor));
  const unlisted = content.earlierLines.filter(({ verdict }) => verdict).length - earlierCards.length;
  if (unlisted) buttons.push(`Saved, but not listed: ${count(unlisted, "more verdict")}.`);
  find("#verdicts-dialog p").textContent = buttons.length ? "Choose one to see its row or to change it." : "There are none yet.";
  find("#verdicts-dialog .list").replaceChildren(...buttons);
  find("#verdicts-dialog").showModal();
}

function openImage() {
  if (!current?.image) return;
  find(".viewer img").src = current.image;
  find(".viewer").classList.remove("zoomed");
  find("#image-dialog").showModal();
}

// Zoom in on the point that was clicked, or on the centre for a key.
function toggleZoom({ offsetX, offsetY }) {
  const viewer = find(".viewer");
  const { clientWidth: width, clientHeight: height } = viewer;
  viewer.classList.toggle("zoomed");
  const factor = viewer.scrollWidth / width;
  viewer.scrollTo(factor * (offsetX ?? width / 2) - width / 2, factor * (offsetY ?? height / 2) - height / 2);
}

// Keys and clicks

const press = (selector) => () => find(selector).click();
const SHORTCUTS = new Map([
  ...classes.filter(({ key }) => key).map(({ key, name }) => [key, () => pick(name)]),
  ["c", () => decide(current?.label)],
  ["a", () => current?.suggested && decide(current.suggested)],
  ["d", () => isClass(DROP) || decide(DROP)],
  ["r", openClasses],
  ["z", openImage],
  ["u", press("#undo")],
  ["s", press("#save")],
  ["f", press("#filter")],
  ["v", press("#verdicts")],
  ["?", press("#help")],
  ["arrowleft", press("#back")],
  ["arrowright", press("#forward")],
  ...editorShortcuts(),
]);

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  const isPress = key === "enter" || (key === " " && event.target.matches("button"));
  if (isPress && event.repeat) return event.preventDefault();
  const isForBrowser = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "s");
  const isTyping = event.target === numberField && !["enter", "escape"].includes(key) && !event.ctrlKey && !event.metaKey;
  const isForButton = key === "enter" && event.target.matches("button");
  if (isForBrowser || isTyping || isForButton || find("dialog[open]") || !SHORTCUTS.has(key)) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) SHORTCUTS.get(key)();
};

// A click gives a button no focus, or Space would press it again.
document.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
// The second click of a double click would land on a row that the reviewer has not seen.
find("#answers").addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), true);

function onKey(selector, key, action) {
  find(selector).onkeydown = (event) => {
    if (event.key !== key || event.repeat || event.isComposing || event.target.matches("button")) return;
    event.preventDefault();
    event.stopPropagation(); // The dialog may close, and the key must not then act on the row.
    action(event);
  };
}
onKey("#class-dialog", "Enter", () => find(".first-match")?.click());
onKey("#filter-dialog", "Enter", () => find("#filter-dialog").close());
onKey("#image-dialog", "z", toggleZoom);

find("#undo").onclick = undo;
find("#save").onclick = find("#save-at-end").onclick = save;
find("#clear").onclick = () => decide(null);
find("#back").onclick = () => show(neighbour(-1));
find("#forward").onclick = () => show(neighbour(1));
find("#filter").onclick = () => find("#filter-dialog").showModal();
find("#help").onclick = () => find("#help-dialog").showModal();
find("#verdicts").onclick = openVerdicts;
find("#more-tags")?.addEventListener("click", openClasses);
find("#enlarge").onclick = openImage;
find(".viewer img").onclick = toggleZoom;
find("#class-dialog input").oninput = searchClasses;
find("#filter-dialog").onchange = () => show(nextUnchecked());
find("#unfilter").onclick = () => {
  filters.forEach((filter) => (filter.value = ""));
  show(nextUnchecked());
};
find("#adopt").onclick = () => {
  storeEntries(entriesOfOtherRun().map(([key, entry]) => [key, { ...entry, run }]));
  renderNotices();
  show(nextUnchecked());
};
for (const button of document.querySelectorAll(".dismiss")) button.onclick = () => (button.parentNode.hidden = true);
for (const image of document.querySelectorAll("img")) {
  image.onload = () => image.classList.toggle("tiny", Math.max(image.naturalWidth, image.naturalHeight) <= MAX_TINY_SIDE);
}

// Another tab has changed a verdict. The card stays, so that a key still judges the row that the reviewer was reading.
window.onstorage = ({ key: name }) => {
  if (name === null) return storeEntries([...entries]); // Storage was cleared, and this tab has the only copy.
  if (!name.startsWith(THIS_RUN)) return;
  const key = name.slice(THIS_RUN.length);
  undoSteps = undoSteps.filter(({ card }) => card.key !== key);
  unstored.delete(key);
  loadEntries();
  if (current) render();
  else show(nextUnchecked());
};
window.onbeforeunload = (event) => {
  if (unstored.size && hasUnsavedChanges) event.preventDefault();
};

["client", "label"].forEach((field, index) => {
  const names = [...new Set(cards.map((card) => card[field]))].sort(new Intl.Collator("en", { numeric: true }).compare);
  filters[index].append(...names.map((name) => new Option(name, name)));
  filters[index].value = "";
});
loadEntries();
hasUnsavedChanges = unstored.size > 0;
renderNotices();
show(nextUnchecked());
