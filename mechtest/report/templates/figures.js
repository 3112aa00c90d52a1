// What a figure says under the pointer or the keyboard. A circuit's node also lights its edges, and lists them all.
const pictures = new WeakMap();
function valuesOf(svg) {
  if (!pictures.has(svg)) pictures.set(svg, JSON.parse(svg.dataset.picture));
  const own = pictures.get(svg), grid = own.grid;
  const along = (axis, index, count) => grid.from[axis] + ((grid.to[axis] - grid.from[axis]) * (index + 0.5)) / count;
  const column = (x) => `${grid.names[1]} ${x}${grid.ticks ? `, the token “${grid.ticks[x]}”` : ""}`;
  if (grid && !own.spots.length) own.spots = grid.values.flatMap((row, y) => row.map((value, x) => [
    along(0, x, row.length), along(1, y, grid.values.length), `${grid.names[0]} ${y}, ${column(x)}: ${value ?? "not measured"}`]));
  return own;
}

const made = (tag, properties) => Object.assign(document.createElement(tag), properties);
const readout = made("output", { className: "readout" }), ring = made("span", { className: "ring" });
const drawn = (tag, attributes) => {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
};
const lit = drawn("g", { class: "lit" });

function light(svg, own, node) {
  const places = new Map(own.spots.map(([x, y, name]) => [name, [`${100 * x}%`, `${100 * y}%`]]));
  const touching = own.edges.filter(([from, to]) => node === from || node === to).sort((a, b) => Math.abs(b[3]) - Math.abs(a[3]));
  const strongest = Math.abs(touching[0][3]) || 1, ends = new Set(touching.flatMap(([from, to]) => [from, to]));
  const line = ([from, to, , score]) => drawn("line", {
    x1: places.get(from)[0], y1: places.get(from)[1], x2: places.get(to)[0], y2: places.get(to)[1],
    class: score < 0 ? "hurts" : "helps", "stroke-width": 1.5 + 5 * Math.sqrt(Math.abs(score ?? strongest) / strongest) });
  const label = (name) => Object.assign(drawn("text", { x: places.get(name)[0], y: places.get(name)[1] }), { textContent: name });
  lit.replaceChildren(drawn("rect", { width: "100%", height: "100%" }), ...touching.map(line), ...[...ends].map(label));
  svg.append(lit);
  const listed = (heading, side) => {
    const edges = touching.filter((edge) => edge[1 - side] === node), list = made("ol");
    list.append(...edges.map((edge) => made("li", { textContent: `${edge[side]}${edge[2] && ` (${edge[2]})`} ${edge[3] ?? ""}` })));
    const part = made("div", { textContent: `${edges.length} ${heading}${edges.length === 1 ? "" : "s"}` });
    part.append(list);
    return part;
  };
  readout.replaceChildren(made("b", { textContent: node }), listed("input", 0), listed("output", 1));
}

// The readout stands beside its spot: on the side where it hides less of the figure, if it stays on the screen there.
function place(x, y, leftward) {
  Object.assign(readout.style, { left: 0, top: 0 });
  const { width, height } = readout.getBoundingClientRect(), screen = document.documentElement;
  const right = x + 14 + width < screen.clientWidth && !(leftward && x - 14 > width);
  const left = right ? x + 14 : Math.max(0, x - 14 - width);
  Object.assign(readout.style, { left: `${left}px`, top: `${Math.max(0, Math.min(y + 14, screen.clientHeight - height))}px` });
}

let at = 0, pinned = null, byKeyboard = false;
function clear() {
  pinned = null;
  for (const each of [readout, ring, lit]) each.remove();
}

function read(event) {
  if (readout.contains(event.target) || (pinned && event.type === "pointermove")) return;
  const svg = event.target.closest?.("[data-picture]"), own = svg && valuesOf(svg);
  if (!own?.spots.length || event.key === "Escape") return clear();
  const box = svg.getBoundingClientRect(), { spots } = own, width = own.grid?.values[0].length ?? 1;
  if (event.type === "keydown") {
    const step = { ArrowRight: 1, ArrowLeft: -1, ArrowUp: width, ArrowDown: -width }[event.key];
    if (!step) return;
    event.preventDefault();
    at = (at + step + spots.length) % spots.length;
  } else if (event.type === "focusin") {
    at = svg.parentElement.contains(ring) ? at : 0;
  } else {
    const distances = spots.map(([x, y]) => Math.hypot(box.x + x * box.width - event.clientX, box.y + y * box.height - event.clientY));
    at = distances.indexOf(Math.min(...distances));
  }
  // A click keeps a node chosen, so that a long list can be scrolled.
  if (event.type === "pointerdown") pinned = own.edges && svg;
  byKeyboard = svg.matches(":focus-visible") && !event.type.startsWith("pointer");
  const [x, y, text] = spots[at];
  Object.assign(ring.style, { left: `${x * box.width}px`, top: `${y * box.height}px` });
  lit.remove();
  if (own.edges) light(svg, own, text);
  else readout.textContent = text;
  svg.after(ring, readout);
  place(box.x + x * box.width, box.y + y * box.height, x < 0.5);
}
for (const type of ["pointermove", "pointerdown", "focusin", "keydown"]) addEventListener(type, read);
// The readout is fixed to the screen, so it would stay behind. The focus scrolls its own figure into view, and keeps it.
addEventListener("scroll", ({ target }) => {
  if (target === readout || !readout.isConnected) return;
  if (byKeyboard) read({ type: "focusin", target: document.activeElement });
  else clear();
}, true);

addEventListener("click", ({ target }) => {
  if (!target.matches(".save")) return;
  clear();
  const shown = target.closest("figure").querySelector("svg"), svg = shown.cloneNode(true), name = svg.getAttribute("aria-label");
  // A figure that the page's style sheet paints takes its paint along.
  const originals = svg.dataset.picture ? [] : all("*", shown), copies = all("*", svg);
  for (const [index, each] of originals.entries())
    for (const key of ["fill", "stroke", "stroke-dasharray", "font"]) copies[index].style.setProperty(key, getComputedStyle(each).getPropertyValue(key));
  svg.removeAttribute("data-picture");
  svg.prepend(Object.assign(drawn("title", {}), { textContent: name }));
  const href = URL.createObjectURL(new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" }));
  made("a", { href, download: `${name.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 80).replace(/^-|-$/g, "") || "figure"}.svg` }).click();
});
