// The what-if page. Whatever comes from the model or the user is set as text, never as markup.
const model = JSON.parse(document.getElementById("model").textContent);
const REASONS = 5;
const SEARCH_SECONDS = 3;
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

const part = (id) => document.getElementById(id);
const digits = (x) => (Math.abs(x) < 1e3 ? 4 : Math.min(17, Math.max(6, Math.ceil(Math.log10(Math.abs(x))))));
const figure = (x) => x.toLocaleString("en", { maximumSignificantDigits: digits(x) });
const percent = (p) => (p > 0.9995 ? "over 99.9%" : p < 0.0005 ? "under 0.1%" : `${(100 * p).toFixed(1)}%`);
const shown = (cell) => (cell === null || cell === "" ? "(blank)" : String(cell));
const predicted = (y) => (model.classes ? String(y) : figure(y));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const isolated = (text) => element("bdi", {}, text);

// A column's control: a list of categories, or a box with a slider.
function makeField(column, place) {
  const id = `column-${place}`;
  const input = column.choices
    ? element("select", { id }, ...column.choices.map((choice) => new Option(shown(choice), choice)))
    : element("input", { id, autocomplete: "off", spellcheck: false, placeholder: "(blank)" });
  const keep = element("input", { type: "checkbox", ariaLabel: `keep ${column.name}` });
  const label = element("label", { htmlFor: id }, isolated(column.name));
  const box = element("div", { className: "field" }, label, input);
  // The box does all that the slider does, so the keyboard passes the slider by.
  const slider = column.slider && element("input", { type: "range", ...column.slider, tabIndex: -1, ariaHidden: "true" });
  if (slider) box.append(slider);
  if (column.domain) {
    box.append(element("small", { id: `${id}-domain` }, column.domain));
    input.setAttribute("aria-describedby", `${id}-domain`);
  }
  box.append(element("label", { className: "keep hint" }, keep, " keep"));

  const field = {
    name: column.name,
    box,
    keep,
    get value() {
      const text = column.choices ? input.value : input.value.trim();
      const isNumber = !column.choices && NUMBER.test(text) && Number.isFinite(Number(text));
      return text === "" ? null : isNumber ? Number(text) : text;
    },
    set value(cell) {
      const text = String(cell ?? "");
      if (column.choices && ![...input.options].some((option) => option.value === text)) {
        input.append(new Option(shown(text), text));
      }
      input.value = text;
      follow();
    },
    flag(isFlagged) {
      box.classList.toggle("flagged", isFlagged);
      input.ariaInvalid = String(isFlagged);
    },
  };
  function follow() {
    if (slider && typeof field.value === "number") slider.value = field.value;
    box.classList.toggle("edited", shown(field.value) !== shown(start.get(column.name)));
  }
  input.addEventListener("input", () => {
    follow();
    update();
  });
  slider?.addEventListener("input", () => setRow(new Map([[column.name, slider.value]])));
  keep.addEventListener("input", search);
  return field;
}

const start = new Map(Object.entries(model.row));
const fields = model.columns.map(makeField);
const currentRow = () => Object.fromEntries(fields.map((field) => [field.name, field.value]));

function setRow(cells) {
  for (const field of fields) if (cells.has(field.name)) field.value = cells.get(field.name);
  update();
}

async function post(route, request) {
  let answer;
  try {
    const headers = { "content-type": "application/json" };
    answer = await (await fetch(route, { method: "POST", headers, body: JSON.stringify(request) })).json();
  } catch {
    return { error: "The service does not answer." };
  }
  const isStale = !answer.error && answer.checksum !== model.checksum;
  return isStale ? { error: "The service has another model now. Load this page again." } : answer;
}

// Keeps one question in flight, and shows an answer only if nothing was edited since it was asked.
function asker(send, show, views, pause) {
  let edits = 0;
  let isRunning = false;
  const setBusy = (isBusy) => views.forEach((id) => (part(id).ariaBusy = String(isBusy)));
  return async () => {
    edits += 1;
    setBusy(true);
    if (isRunning) return;
    isRunning = true;
    let asked, answer;
    do {
      asked = edits;
      await new Promise((done) => setTimeout(done, pause));
      if (asked === edits) answer = await send();
    } while (asked !== edits);
    isRunning = false;
    setBusy(false);
    show(answer);
  };
}

function showVerdict(answer) {
  const [prediction] = answer.predictions;
  part("decision").textContent = prediction === null ? "No decision" : predicted(prediction);
  let detail = "";
  if (prediction === null) {
    detail = "The service is strict, and this row is flagged.";
  } else if (answer.probabilities) {
    const chance = (label) => percent(answer.probabilities[0][answer.classes.indexOf(label)]);
    detail = `with probability ${chance(prediction)}`;
    if (answer.threshold !== undefined) {
      detail += `. The decision is ${answer.positive} where its probability is above ${percent(answer.threshold)}`;
    }
  } else if (answer.lower) {
    detail = `${figure(100 * answer.coverage)}% interval: ${figure(answer.lower[0])} to ${figure(answer.upper[0])}`;
  }
  part("detail").textContent = detail;
}

function showReasons({ predictions: [prediction], reasons: [reasons] }) {
  let about = `What moves the prediction most, in the units of ${model.target}.`;
  if (model.classes) {
    const side = model.favourable === null ? `for ${prediction}` : `against ${model.classes[model.favourable]}`;
    about = reasons.length ? `What speaks most ${side}, in log-odds.` : `No column speaks ${side}.`;
  }
  part("reasons-about").textContent = prediction === null ? "An undecided row has no reasons." : about;
  const longest = Math.max(...reasons.map(({ score }) => Math.abs(score))) || 1;
  const rows = reasons.map(({ feature, value, score }) => {
    const bar = element("div", { className: score < 0 ? "negative" : "" });
    bar.style.width = `${(100 * Math.abs(score)) / longest}%`;
    const signed = (score < 0 ? "−" : "+") + figure(Number(Math.abs(score).toPrecision(3)));
    return element(
      "tr",
      {},
      element("th", { scope: "row" }, isolated(feature)),
      element("td", {}, isolated(value)),
      element("td", { className: "score" }, signed),
      element("td", { className: "bar" }, bar),
    );
  });
  part("reasons").tBodies[0].replaceChildren(...rows);
}

function showStanding({ outside_domain: outside, claims, flags: [flags], notes = [] }) {
  const verdict = outside.length
    ? element("b", { className: "outside" }, "Outside the proved domain")
    : element("b", { className: "inside" }, "Inside the proved domain");
  let rest = outside.length
    ? `, in ${outside.join(", ")}. No proof about the whole domain covers this row.`
    : ". Whatever is proved of the whole domain holds for this row.";
  if (!claims.length) rest += " The model keeps no claims of its own.";
  part("domain").replaceChildren(verdict, rest);
  const items = claims.map(({ name, where, covers_row: covers }) => {
    const region = where.length ? ` (where ${where.join(" and ")})` : "";
    const says = covers ? element("b", { className: "inside" }, "covers this row") : "does not cover this row";
    return element("li", {}, isolated(name), `${region}: `, says);
  });
  part("claims").replaceChildren(...items);
  part("flags").textContent = flags.length ? `Flagged as blank, unreadable, unseen or out of range: ${flags.join(", ")}.` : "";
  part("notes").replaceChildren(...notes.map((note) => element("li", {}, note)));
  for (const field of fields) field.flag(flags.includes(field.name));
}

function showDecision(answer) {
  Object.assign(part("error"), { textContent: answer.error ?? "", hidden: !answer.error });
  part("about-row").hidden = Boolean(answer.error);
  if (answer.error) {
    part("decision").textContent = "No decision";
    part("detail").textContent = "";
    return;
  }
  showVerdict(answer);
  showReasons(answer);
  showStanding(answer);
  suggestRange(answer);
}

// Until the reviewer names a range, a quantity's goal is to rise clearly above its prediction.
let hasOwnRange = false;
function suggestRange({ predictions: [prediction], upper }) {
  if (model.classes || hasOwnRange || prediction === null) return;
  const rise = Math.abs(upper ? (upper[0] - prediction) / 2 : prediction / 10) || 1;
  const kept = Math.min(15, 2 + Math.max(0, Math.floor(Math.log10(Math.abs(prediction) / rise))));
  part("low").value = Number((prediction + rise).toPrecision(kept));
  search();
}

function findChange() {
  const fixed = fields.filter((field) => field.keep.checked).map((field) => field.name);
  let to = part("to")?.value ? model.classes[Number(part("to").value)] : null;
  if (!model.classes) {
    const ends = ["low", "high"].map((id) => part(id).value.trim());
    if (!ends.some(Boolean) || ends.some((end) => end && !NUMBER.test(end))) {
      return { hint: "Give a number for one end of the range, or for both." };
    }
    to = ends.map((end) => (end ? Number(end) : null));
  }
  return post("counterfactual", { rows: [currentRow()], to, fixed, timeout: Math.min(SEARCH_SECONDS, model.timeout) });
}

function changeInWords(found) {
  if (found.error) return [element("p", { className: "error" }, found.error)];
  const saying = (text) => [element("p", {}, text)];
  if (found.hint) return saying(found.hint);
  if (found.impossible) return saying("Nothing would: no change that is allowed reaches the goal (proved).");
  if (!found.counterfactual) return saying("No change was found in the time allowed, but one may exist.");
  if (!found.changes.length) return saying("The row already meets the goal.");
  const line = (tag, texts) => element("tr", {}, ...texts.map((text) => element(tag, {}, isolated(text))));
  const table = element(
    "table",
    {},
    element("thead", {}, line("th", ["Column", "Now", "Becomes"])),
    element("tbody", {}, ...found.changes.map((c) => line("td", [c.feature, shown(c.was), shown(c.becomes)]))),
  );
  let outcome = `The model then says ${predicted(found.prediction)}.`;
  if (found.probability) {
    const { class: label, was, becomes } = found.probability;
    outcome += ` The probability of ${label} goes from ${percent(was)} to ${percent(becomes)}.`;
  }
  const cautions = found.against_trend.map((name) =>
    element("p", { className: "hint" }, `Take care: in most rows it helps if ${name} goes ${found.trends[name]}.`),
  );
  const apply = element("button", { type: "button", id: "apply" }, "Make this change");
  apply.addEventListener("click", () => {
    hasOwnRange = true;
    part("answer").focus({ preventScroll: true });
    setRow(new Map(found.changes.map((change) => [change.feature, change.becomes])));
  });
  return [table, ...saying(outcome), ...cautions, element("p", {}, apply)];
}

const decide = asker(() => post("what-if", { rows: [currentRow()], reasons: REASONS }), showDecision, ["verdict", "about-row"], 0);
const askForChange = asker(findChange, (found) => part("change").replaceChildren(...changeInWords(found)), ["change"], 250);

function search() {
  part("change").replaceChildren(element("p", {}, "Searching…"));
  askForChange();
}

function update() {
  decide();
  search();
}

function pastedCells(text) {
  if (text.trim().startsWith("{")) {
    const parsed = JSON.parse(text);
    return Object.entries(Array.isArray(parsed.rows) ? parsed.rows[0] : parsed);
  }
  const [names, cells, ...more] = text.split(/\r?\n/).filter((line) => line.trim()).map((line) => line.split("\t"));
  if (more.length || cells.length !== names.length) throw new RangeError();
  return names.map((name, place) => [name, cells[place].trim()]);
}

function usePasted() {
  const key = (name) => name.trim().toLowerCase();
  let given;
  try {
    given = pastedCells(part("pasted").value);
  } catch {
    return "This is neither a JSON object, nor a header and one row with tabs between their cells.";
  }
  const find = (name) => given.find(([own]) => own === name) ?? given.find(([own]) => key(own) === key(name));
  const absent = fields.filter(({ name }) => !find(name)).map(({ name }) => name);
  if (absent.length) return `The row was not used, since it lacks ${absent.join(", ")}.`;
  setRow(new Map(fields.map(({ name }) => [name, find(name)[1]])));
  return "";
}

function startAgain() {
  hasOwnRange = false;
  if (!model.classes) part("high").value = "";
  for (const field of fields) field.keep.checked = false;
  setRow(start);
}

part("fields").append(...fields.map((field) => field.box));
part("to")?.append(new Option("any other class", ""), ...model.classes.map((label, place) => new Option(label, place)));
part("goal").addEventListener("input", () => {
  hasOwnRange = true;
  search();
});
part("paste").addEventListener("click", () => (part("paste-said").textContent = usePasted()));
part("reset").addEventListener("click", startAgain);
startAgain();
