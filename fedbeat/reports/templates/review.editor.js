// Writing a verdict that is no class: a number, a time with its event, or tags. Each is text, as `Notation` writes it.

const NUMBER = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const AMBIGUOUS_NUMBER = /^[+-]?[1-9]\d{0,2},\d{3}$/;
const MAX_NUMBER = 1e30;
const hasTags = run.kind === "labels";
const hasTimes = run.kind === "survival";
const numberField = find("#number");

let chosenTags = new Set(); // The state of the current card's toggles. It becomes a verdict with Enter.

const tagsOf = (outcome) => (!outcome || outcome === content.noTags ? [] : outcome.split("|"));

// Start from the card's verdict, or else from its label.
function resetEditor(card) {
  const verdict = verdictOf(card);
  const outcome = verdict && !isDropped(verdict) ? verdict : card.label;
  if (hasTags) {
    chosenTags = new Set(tagsOf(outcome));
    return renderTags();
  }
  const [number, status] = outcome.split(" ");
  numberField.value = number;
  numberField.setCustomValidity("");
  if (hasTimes) find("#event").checked = status === "event";
}

// Where tags are too many to have keys, show those that the row has or may have. The search finds the others.
function renderTags() {
  const likely = new Set([...chosenTags, ...tagsOf(current.label), ...tagsOf(current.suggested)]);
  const toggle = ({ name, key }) => {
    const box = element("input", { type: "checkbox", checked: chosenTags.has(name), onchange: () => chooseTag(name, box.checked) });
    return element("label", {}, box, element("bdi", {}, name), key && element("kbd", {}, key));
  };
  find("#tags").replaceChildren(...classes.filter(({ name, key }) => key || likely.has(name)).map(toggle));
}

function chooseTag(name, isChosen) {
  chosenTags[isChosen ? "add" : "delete"](name);
}

function toggleTag(name) {
  if (!current) return;
  chooseTag(name, !chosenTags.has(name));
  renderTags();
}

function writtenTags() {
  const given = tagsOf(current.label);
  if (given.length === chosenTags.size && given.every((name) => chosenTags.has(name))) return current.label;
  return classes.map(({ name }) => name).filter((name) => chosenTags.has(name)).join("|") || content.noTags;
}

// Return the typed number or time as a verdict, or else say what is wrong with it and return null.
function writtenNumber() {
  const typed = numberField.value.trim();
  const value = Number(typed.replace(",", "."));
  let problem = "";
  if (!NUMBER.test(typed) || Math.abs(value) > MAX_NUMBER) problem = "Type a number, without a unit or marks between thousands.";
  else if (AMBIGUOUS_NUMBER.test(typed)) problem = `Type either ${typed.replace(",", ".")} or ${typed.replace(",", "")}.`;
  else if (hasTimes && value < 0) problem = "A time cannot be negative.";
  numberField.setCustomValidity(problem);
  if (!numberField.reportValidity()) return null;
  const [given] = current.label.split(" ");
  const number = value === Number(given) ? given : String(value);
  return hasTimes ? `${number} ${find("#event").checked ? "event" : "censored"}` : number;
}

function submitEditor() {
  const verdict = current && (hasTags ? writtenTags() : writtenNumber());
  if (verdict) decide(verdict);
}

// Put the cursor in the field. A key that starts a number replaces what the field holds.
function startTyping(key) {
  numberField.focus();
  if (key) numberField.value = key;
  else numberField.select();
}

function editorShortcuts() {
  if (run.kind === "classes") return [];
  find("#submit").onclick = (event) => event.detail > 1 || submitEditor();
  if (hasTags) return [["enter", submitEditor]];
  numberField.oninput = () => numberField.setCustomValidity("");
  return [
    ...[..."0123456789-.,"].map((key) => [key, () => startTyping(key)]),
    ["r", startTyping],
    ["e", () => find("#event")?.click()],
    ["enter", submitEditor],
    ["escape", () => find("#sample").focus()],
  ];
}
