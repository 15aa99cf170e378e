// Zones and lines over a picture, drawn and moved by mouse, finger or keys.
// A region is { isLine, name, points }, with points as fractions of the picture.

import { $ } from "./api.js";

const MOST_CORNERS = 64;
const NEAR_PX = 12;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const svg = $("#overlay");
// `draft` is the region that is being drawn. `onchange` is called when the list, the selection or the draft changes.
export const sheet = { regions: [], selected: null, draft: null, onchange() {} };
let pointer = null;
let drag = null;
let lastTap = {};

const tidy = (value) => Math.round(1e4 * Math.min(1, Math.max(0, value))) / 1e4;
const toPixels = ([x, y]) => [x * svg.clientWidth, y * svg.clientHeight];
const middle = (points) => [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
const near = (a, b) => Math.hypot(...toPixels([a[0] - b[0], a[1] - b[1]])) < NEAR_PX;

function pointOf(event) {
  const { left, top, width, height } = svg.getBoundingClientRect();
  return [(event.clientX - left) / width, (event.clientY - top) / height].map(tidy);
}

function add(parent, tag, attributes, meaning = {}) {
  const node = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return Object.assign(node, meaning);
}

// "In" is to the right of the way from the first point to the second.
function labelLine(group, [from, to], name) {
  const [x, y] = middle([from, to]);
  const angle = Math.atan2(to[1] - from[1], to[0] - from[0]);
  add(group, "path", { class: "arrow", d: "M-9 2H9L0 18Z", transform: `translate(${x} ${y}) rotate(${(180 * angle) / Math.PI})` });
  add(group, "text", { x: x - 28 * Math.sin(angle), y: y + 28 * Math.cos(angle) }).textContent = "in";
  const side = ["end", "middle", "start"][1 + Math.round(Math.sin(angle))];
  add(group, "text", { x: x + 12 * Math.sin(angle), y: y - 16 * Math.cos(angle), "text-anchor": side }).textContent = name;
}

function addRegion(region) {
  const isDraft = region === sheet.draft;
  const isActive = isDraft || region === sheet.selected;
  const corners = region.points.map(toPixels);
  const points = isDraft && pointer ? [...corners, toPixels(pointer)] : corners;
  const group = add(svg, "g", { class: isActive ? "selected" : "", "text-anchor": "middle" });
  add(group, "polygon", { class: "reach", points: points.join(" ") }, { region });
  add(group, "polygon", { class: "shape", points: points.join(" ") }, { region });
  if (corners.length && points.length > 1) {
    const [x, y] = middle(points);
    if (region.isLine) labelLine(group, points, region.name);
    else add(group, "text", { x, y }).textContent = region.name;
  }
  if (!isActive) return;
  if (!isDraft && !region.isLine && corners.length < MOST_CORNERS) {
    corners.forEach((corner, index) => {
      const [cx, cy] = middle([corner, corners[(index + 1) % corners.length]]);
      add(group, "circle", { class: "middle", cx, cy, r: 3.5 }, { region, corner: index + 1, isNew: true });
    });
  }
  corners.forEach(([cx, cy], corner) => {
    add(group, "circle", { class: "corner", cx, cy, r: 6, tabindex: 0, "aria-label": `Point ${corner + 1}` }, { region, corner });
  });
}

export function render(focused) {
  svg.replaceChildren();
  svg.classList.toggle("drawing", sheet.draft !== null);
  const top = sheet.draft ?? sheet.selected;
  for (const region of [...sheet.regions.filter((each) => each !== top), ...(top ? [top] : [])]) addRegion(region);
  svg.querySelectorAll(".corner")[focused]?.focus({ preventScroll: true });
}

export function change(values = {}) {
  Object.assign(sheet, values);
  pointer = null;
  render();
  sheet.onchange();
}

export function finishDraft() {
  const { draft } = sheet;
  if (!draft || draft.points.length < (draft.isLine ? 2 : 3)) return;
  change({ regions: [...sheet.regions, draft], selected: draft, draft: null });
}

function extendDraft(point) {
  const { points, isLine } = sheet.draft;
  if (points.length && (near(point, points[0]) || near(point, points.at(-1)))) return finishDraft();
  points.push(point);
  return points.length === (isLine ? 2 : MOST_CORNERS) ? finishDraft() : change();
}

function removeCorner({ region, corner }) {
  if (region.points.length > 3) region.points.splice(corner, 1);
}

// As far as the picture's edges allow, so that the shape is kept.
function shifted(points, offset) {
  const allowed = offset.map((step, axis) => {
    const values = points.map((point) => point[axis]);
    return Math.min(Math.max(step, -Math.min(...values)), 1 - Math.max(...values));
  });
  return points.map((point) => point.map((value, axis) => tidy(value + allowed[axis])));
}

svg.onpointerdown = (event) => {
  if (!event.isPrimary || event.button !== 0) return;
  const { region = null, corner, isNew } = event.target;
  const start = pointOf(event);
  svg.setPointerCapture(event.pointerId);
  if (sheet.draft) return extendDraft(start);
  const isDouble = corner !== undefined && region === lastTap.region && corner === lastTap.corner && event.timeStamp - lastTap.time < 400;
  lastTap = isNew || isDouble ? {} : { region, corner, time: event.timeStamp };
  if (isNew) region.points.splice(corner, 0, start);
  else if (isDouble) removeCorner(event.target);
  drag = region && !isDouble ? { region, corner, start, points: [...region.points], moved: false } : null;
  return change({ selected: region });
};

svg.onpointermove = (event) => {
  if (!event.isPrimary || !(drag || sheet.draft)) return;
  pointer = pointOf(event);
  // A click that trembles must not move a region, as that would reset its counts.
  if (drag && (drag.moved ||= !near(pointer, drag.start))) {
    const offset = pointer.map((value, axis) => value - drag.start[axis]);
    if (drag.corner === undefined) drag.region.points = shifted(drag.points, offset);
    else drag.region.points[drag.corner] = pointer;
    lastTap = {};
  }
  render();
};

svg.onpointerup = svg.onpointercancel = (event) => {
  if (!event.isPrimary) return;
  if (sheet.draft?.isLine && sheet.draft.points.length && event.type === "pointerup") extendDraft(pointOf(event));
  if (drag) render(drag.corner);
  drag = null;
  sheet.onchange();
};

svg.onmousedown = (event) => event.preventDefault(); // or the browser would take the focus from the corner

$("#editor").addEventListener("keydown", (event) => {
  const { region, corner } = event.target;
  if (sheet.draft && event.key === "Enter") finishDraft();
  else if (sheet.draft && event.key === "Escape") change({ draft: null });
  else if (corner !== undefined && (event.key in ARROWS || ["Delete", "Backspace"].includes(event.key))) {
    if (event.key in ARROWS) [region.points[corner]] = shifted([region.points[corner]], ARROWS[event.key].map((step) => step / 200));
    else removeCorner(event.target);
    render(Math.min(corner, region.points.length - 1));
    sheet.onchange();
  } else return;
  event.preventDefault();
});

new ResizeObserver(() => render()).observe($("#sheet"));
