"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const form = document.querySelector(".filters"), table = document.querySelector(".matrix table");
const bodies = [...table.tBodies], details = new Map(all("details.claim").map((each) => [each.dataset.claim, each]));
const ORDER = ["pass", "holds", "fail", "undecided", "untested", "supported", "refuted", "inconclusive",
  "not_applicable", "unavailable", "error", "none", undefined];
document.documentElement.classList.add("scripted");
form.hidden = false;

// A large table opens with its first rows, as the style sheet has it.
const more = document.querySelector(".more");
const beyond = (element) => element.closest(".cut-short") && getComputedStyle(element.closest("tbody")).display === "none";
function showAll() {
  table.parentElement.classList.remove("cut-short");
  more.hidden = true;
}
more.querySelector("button").addEventListener("click", showAll);

// A search reads what a reader sees: a claim's row, its paper's heading, and the prose of its details. A passage of that
// prose which matches is then shown in the row. "GPT-2" finds gpt2.
const squeezed = (text) => text.toLowerCase().replaceAll("-", ""), passages = new Map();
function proseOf(claim) {
  if (!passages.has(claim)) {
    const own = details.get(claim), folded = own.querySelector("noscript");
    const inside = folded ? new DOMParser().parseFromString(folded.textContent, "text/html").body : own;
    passages.set(claim, all("section > p:not(.faint, :has(code)), .cell > div > p", inside).map((each) => each.textContent.replace(/\s+/g, " ")));
  }
  return passages.get(claim);
}

function matches(body, words) {
  for (const earlier of all(".passage", body)) earlier.remove();
  if (!words.length) return true;
  const heading = table.querySelector(`.topic[data-paper="${body.dataset.paper}"]`);
  const row = squeezed([heading, ...all(":is(th, td):not([hidden])", body)].map((each) => each.textContent).join(" "));
  const elsewhere = words.filter((word) => !row.includes(word)).map((word) => proseOf(body.dataset.claim).find((text) => squeezed(text).includes(word)));
  if (elsewhere.includes(undefined)) return false;
  for (const text of new Set(elsewhere)) body.rows[0].cells[0].append(Object.assign(document.createElement("small"), { className: "passage", textContent: text }));
  return true;
}

function hasCell(body, { verdict, stage }) {
  const has = (within, each, more = "") =>
    within.querySelector(`[data-verdict${each && `="${each}"`}]${stage && `[data-stage="${stage}"]`}:not([hidden]${more})`);
  if (verdict !== "disagree") return has(body, verdict);
  return [...body.rows].some((row) => ["supported", "refuted"].every((each) => has(row, each, ", .planted, [data-spans]")));
}

const chosen = () => [...new FormData(form)].filter(([, value]) => value);

function filter() {
  const state = Object.fromEntries(new FormData(form)), words = squeezed(state.q).split(/\s+/).filter(Boolean);
  const columns = [form.elements.model, form.elements.beside].map((each) => `${each.selectedIndex - 1}`).filter((each) => each >= 0);
  const within = (cell) => columns.filter((each) => cell.dataset.models.split(" ").includes(each)).length;
  for (const cell of all("[data-models]", table)) {
    const span = columns.length ? Math.min(within(cell), new Set(columns).size) : cell.dataset.models.split(" ").length;
    if (cell.hidden !== !span) cell.hidden = !span;
    if (span && cell.colSpan !== span) cell.colSpan = span;
  }
  const claims = bodies.filter((body) => body.dataset.claim), keys = new Map();
  for (const body of claims) {
    const cells = all("[data-verdict]:not([hidden])", body), own = body.dataset;
    const controls = cells.flatMap((cell) => cell.dataset.control?.split(" ") ?? []);
    body.hidden = details.get(own.claim).hidden = !(
      matches(body, words) && ["outcome", "paper", "amended"].every((key) => ["", own[key]].includes(state[key]))
      && (!columns.length || cells.length) && (!(state.verdict || state.stage) || hasCell(body, state))
      && (!state.control || controls.includes(state.control) || (state.control === "none" && !controls.length)));
    const first = (key) => Math.min(ORDER.length, ...cells.map((cell) => ORDER.indexOf(cell.dataset[key]?.split(" ")[0])));
    keys.set(body, { outcome: ORDER.indexOf(own.outcome), claim: body.rows[0].cells[0].textContent.toLowerCase(), model: first("verdict"), control: first("control") }[state.sort]);
  }
  const shown = claims.filter((body) => !body.hidden), papers = new Set(shown.map((body) => body.dataset.paper));
  for (const topic of all(".topic", table)) topic.hidden = !!state.sort || !papers.has(topic.dataset.paper);
  const order = state.sort ? claims.sort((a, b) => (keys.get(a) > keys.get(b)) - (keys.get(a) < keys.get(b))) : bodies;
  if (order.some((body, index) => table.tBodies[index] !== body)) table.tHead.after(...order);
  more.hidden = !shown.some(beyond);
  form.querySelector("output").textContent = `${shown.length} of ${claims.length} claims`;
  const notice = document.querySelector(".filtered"), narrowing = chosen().filter(([name]) => name !== "sort");
  const named = narrowing.map(([name, value]) => `${name}: ${form.elements[name].selectedOptions?.[0].text ?? value}`);
  notice.textContent = `This view is filtered, by ${named.join("; ")}. Its table has ${shown.length} of ${claims.length} claims.`;
  notice.hidden = !narrowing.length;
  document.documentElement.classList.toggle("narrowed", narrowing.length > 0);
}

// The address is always the view: its query is the filters, and its fragment is what was last gone to.
function address(fragment) {
  const query = `${new URLSearchParams(chosen())}`;
  return `${location.pathname}${query && "?"}${query}${fragment}`;
}

let typing = false;
function filtered(event) {
  filter();
  const continues = typing && event.target.name === "q";
  history[continues ? "replaceState" : "pushState"](null, "", address(""));
  typing = event.target.name === "q";
}

// A large page keeps each claim's details as text until they are wanted.
function unfold(folded) {
  if (folded) folded.outerHTML = folded.textContent;
}

function found(id) {
  if (id && !document.getElementById(id)) unfold(all("noscript").find((each) => each.textContent.includes(` id="${id}"`)));
  return document.getElementById(id);
}

// The code and the prompts stand once in the page, and are copied into a cell's panel when it opens.
function fill(element) {
  for (const link of all(".cell[open] :is(.its-code > a, a.its-prompts)", element.closest(".claim") ?? table)) {
    const box = document.createElement("details"), copy = found(link.hash.slice(1)).cloneNode(true);
    copy.removeAttribute("id");
    box.append(Object.assign(document.createElement("summary"), { textContent: link.textContent }), copy);
    link.replaceWith(box);
  }
}
addEventListener("toggle", ({ target }) => {
  unfold(target.querySelector(":scope > noscript"));
  if (target.open) fill(target);
}, true);

function land() {
  const target = found(location.hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    for (const field of all("[name]", form)) field.value = "";
    filter();
    history.replaceState(null, "", address(location.hash));
  }
  if (beyond(target)) showAll();
  unfold(target.closest("summary")?.parentElement.querySelector(":scope > noscript"));
  for (let each = target; (each = each.parentElement.closest("details")); ) each.open = true;
  fill(target);
  target.scrollIntoView();
}

function follow() {
  const asked = new URLSearchParams(location.search);
  for (const field of all("[name]", form)) {
    field.value = asked.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
  typing = false;
  filter();
  if (!history.state) return land();
  table.parentElement.scrollTo(...history.state.table);
  scrollTo(...history.state.page);
}

// Back comes to the place that was left, also within the table, and not to the heading that the address names.
function keepPlace() {
  const { scrollLeft, scrollTop } = table.parentElement;
  history.replaceState({ page: [scrollX, scrollY], table: [scrollLeft, scrollTop] }, "");
}

async function copy(button, text) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  button.textContent = copied ? "Copied" : button.value ? "It is now the address" : "Selected";
}

history.replaceState(null, "");
follow();
form.addEventListener("input", filtered);
form.addEventListener("reset", (event) => setTimeout(filtered, 0, event));
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("popstate", follow);
addEventListener("click", (event) => {
  const { target } = event, link = target.closest("a");
  if (link?.pathname === location.pathname) keepPlace();
  if (link?.href === location.href) land();
  if (link?.closest(".square") && !(event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    history.pushState(null, "", link.href);
    follow();
  }
  if (target.matches(".copy")) {
    getSelection().selectAllChildren(target.previousElementSibling);
    copy(target, target.previousElementSibling.textContent);
  } else if (target.matches(".copy-link")) {
    history.replaceState(null, "", address(`#${target.value}`));
    copy(target, new URL(`${location.pathname}#${target.value}`, location.href).href);
  }
});
