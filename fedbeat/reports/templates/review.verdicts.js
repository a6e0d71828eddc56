// The verdicts: how they are kept in the browser, and saved as CSV.

const content = JSON.parse(document.querySelector("#content").textContent);
const { run, columns, classes } = content;
const DROP = "drop";
const find = (selector) => document.querySelector(selector);
const isClass = (verdict) => classes.some(({ name }) => name === verdict);
const isDropped = (verdict) => verdict === DROP && !isClass(DROP);
const ANY_RUN = "fedbeat verdict ";
const THIS_RUN = `${ANY_RUN}${run.id} `;

// An entry is { verdict, columns, cells, run }: an outcome or DROP, and the line on which it was given. It is null
// once removed. Each row has its own item in storage, so that two tabs never write over each other's rows.
// The three maps go by the row's key.
const earlierEntries = new Map(content.earlierLines.map((line) => [line.key, { ...line, columns }]));
const entries = new Map();
const unstored = new Map(history.state?.[THIS_RUN]); // Storage has refused these. The tab's history outlasts a reload.
let isStorageReadable = true;

function readStorage(prefix) {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(prefix));
    return names.map((name) => [name.split(" ").at(-1), JSON.parse(localStorage.getItem(name))]);
  } catch {
    isStorageReadable = false;
    return [];
  }
}

function loadEntries() {
  for (const [key, entry] of [...readStorage(THIS_RUN), ...unstored]) entries.set(key, entry);
}

function storeEntries(changes) {
  for (const [key, entry] of changes) {
    entries.set(key, entry);
    unstored.set(key, entry);
  }
  try {
    for (const [key, entry] of [...changes, ...unstored]) {
      localStorage.setItem(THIS_RUN + key, JSON.stringify(entry));
      unstored.delete(key);
    }
  } catch {
    // The rest stays in `unstored`, and is tried again with the next change.
  }
  if (unstored.size || history.state) history.replaceState({ [THIS_RUN]: [...unstored] }, "");
}

function verdictOf({ key }) {
  return (entries.get(key) ?? earlierEntries.get(key))?.verdict;
}

// Return the [key, entry] pairs that this run lacks, from one other run on the same data.
function entriesOfOtherRun() {
  const isOutcome = (entry) => (run.kind === "classes" ? isClass(entry.verdict) : entry.run.kind === run.kind);
  const fits = (entry) => entry?.run.source === run.source && (entry.verdict === DROP || isOutcome(entry));
  const missing = readStorage(ANY_RUN).filter(([key, entry]) => fits(entry) && !entries.has(key) && !verdictOf({ key }));
  return missing.filter(([, entry]) => entry.run.id === missing[0][1].run.id);
}

// Return a verdict as a CSV cell that no spreadsheet takes for a formula.
function quote(verdict) {
  const isFormula = /^\s*[=+@-]/.test(verdict) && Number.isNaN(Number(verdict));
  const text = isFormula ? `'${verdict}` : verdict;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// Return the CSV text of all verdicts. Lines from a page of other data may have other columns.
function verdictsAsCsv() {
  const keys = new Set([...earlierEntries.keys(), ...content.cards.map(({ key }) => key), ...entries.keys()]);
  const lines = [...keys].map((key) => entries.get(key) ?? earlierEntries.get(key)).filter(Boolean);
  const header = [...new Set([...columns, ...lines.flatMap((line) => line.columns)])];
  const rows = lines.map((line) => [
    ...header.map((column) => line.cells[line.columns.indexOf(column)] ?? ""),
    quote(line.verdict),
  ]);
  const text = [[...header, "corrected"], ...rows].map((cells) => `${cells.join(",")}\r\n`).join("");
  return /[^\x00-\x7f]/.test(text) ? `\ufeff${text}` : text; // Without the mark, Excel reads a legacy encoding.
}
