// One photo, its boxes, and the curl line that gives the same result.

import { $, call } from "./api.js";

// As in the annotated video, by class id.
const COLORS = ["#4ade80", "#fbbf24", "#38bdf8", "#f472b6", "#a78bfa", "#fb923c", "#5eead4", "#f87171"];

const slider = $("#threshold");
const choice = $("#models");
const picture = $("#picture");
let models = [];
let keyed = false;
let photo = null;
let threshold = null; // the model's own, which may differ by class, until the slider moves
let browserCanShow = true;
let busy = false;
let stale = false;
export let photoMilliseconds = null;

export function setModels(list, needsKey) {
  [models, keyed] = [list, needsKey];
  choice.replaceChildren(...models.map((model) => new Option(model.name)));
  $("#model-choice").hidden = models.length < 2;
  showRequest();
}

function request(more = {}) {
  const query = new URLSearchParams(more);
  if (choice.selectedIndex > 0) query.set("model", choice.value);
  if (threshold !== null) query.set("threshold", threshold);
  const url = new URL("v1/detect", document.baseURI);
  return `${url.origin}${url.pathname}${String(query) && `?${query}`}`;
}

const quote = (word) => (/^[\w@./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function showRequest() {
  const classes = Object.values(models[choice.selectedIndex]?.settings.classes ?? {}).filter((rules) => rules.enabled);
  slider.value = threshold ?? Math.min(...classes.map((rules) => rules.threshold));
  $("#threshold-value").textContent = threshold === null ? "default" : threshold.toFixed(2);
  const key = keyed ? ' -H "Authorization: Bearer $GRIDSIGHT_API_KEY"' : "";
  $("#curl").textContent = `curl${key} --data-binary ${quote(`@${photo?.name ?? "photo.jpg"}`)} ${quote(request())}`;
}

function box({ label, class_id, confidence, box: [left, top, right, bottom] }, { width, height }) {
  const percent = (part, whole) => `${(100 * part) / whole}%`;
  const outline = document.createElement("span");
  outline.className = "box";
  outline.classList.toggle("high", top < height * 0.07);
  outline.classList.toggle("right", left > width * 0.75);
  outline.style.setProperty("--color", COLORS[class_id % COLORS.length]);
  Object.assign(outline.style, {
    left: percent(left, width),
    top: percent(top, height),
    width: percent(right - left, width),
    height: percent(bottom - top, height),
  });
  outline.appendChild(document.createElement("span")).textContent = `${label} ${Math.round(100 * confidence)}%`;
  return outline;
}

function summary(detections) {
  const counts = new Map();
  for (const { label } of detections) counts.set(label, (counts.get(label) ?? 0) + 1);
  return [...counts].map(([label, count]) => `${label} × ${count}`).join(", ") || "Nothing found";
}

function show(blob) {
  URL.revokeObjectURL(picture.src);
  picture.src = URL.createObjectURL(blob);
  return picture.decode().then(() => true, () => false);
}

function reveal(shown) {
  $("#stage").hidden = !shown;
  $("#hint").hidden = shown;
}

// One request at a time: a slider's many moves make one more, with the last value.
async function detect() {
  showRequest();
  stale = true;
  if (busy || !photo) return;
  busy = true;
  while (stale) {
    stale = false;
    const upload = { method: "POST", body: photo, seconds: 120 };
    try {
      const started = performance.now();
      const result = await (await call(request(), upload)).json();
      photoMilliseconds = performance.now() - started;
      if (upload.body !== photo) continue;
      // Few browsers show a TIFF, so there the service draws.
      if (browserCanShow) $("#boxes").replaceChildren(...result.detections.map((found) => box(found, result)).reverse());
      else reveal(await show(await (await call(request({ annotate: true }), upload)).blob()));
      $("#found").textContent = summary(result.detections);
      $("#photo-error").textContent = "";
    } catch (error) {
      $("#boxes").replaceChildren();
      $("#found").textContent = "";
      $("#photo-error").textContent = error.message;
    }
  }
  busy = false;
}

async function choose(file) {
  if (!file) return;
  photo = file;
  $("#boxes").replaceChildren();
  $("#found").textContent = "Looking…";
  reveal((browserCanShow = await show(file)));
  detect();
}

$("#file").onchange = (event) => {
  choose(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
};
slider.oninput = () => {
  threshold = slider.valueAsNumber;
  detect();
};
choice.onchange = detect;
$("#copy").onclick = () => {
  // The clipboard API exists only under HTTPS and on localhost.
  getSelection().selectAllChildren($("#curl"));
  document.execCommand("copy");
};
document.onpaste = (event) => choose(event.clipboardData.files[0]);
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") choose(event.dataTransfer.files[0]);
  });
}
