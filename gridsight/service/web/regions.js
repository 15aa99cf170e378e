// The editor of a camera's zones and lines, and their counts.

import { $, call, element, fromTemplate, sleep, streamPath } from "./api.js";
import { change, finishDraft, render, sheet } from "./overlay.js";

const dialog = $("#editor");
const error = $("#editor-error");
// While it is open: { id, labels, saved (as JSON), rows (by region), stream (the newest status) }.
let session = null;

const sum = (byLabel) => Object.values(byLabel).reduce((total, count) => total + count, 0);

// For each zone and line of a camera's status, its counts in words.
export function countsOf({ zones, lines }) {
  const describe = (isLine, words) => ([name, counts]) => {
    const say = (pick) => Object.entries(words).map(([key, word]) => `${pick(counts[key])} ${word}`).join(" · ");
    const labels = [...new Set(Object.keys(words).flatMap((key) => Object.keys(counts[key])))];
    const byLabel = labels.map((label) => `${label}: ${say((each) => (Object.hasOwn(each, label) ? each[label] : 0))}`).join("\n");
    return { isLine, name, total: say(sum), byLabel };
  };
  return [
    ...Object.entries(zones).map(describe(false, { occupancy: "inside", entered: "entered" })),
    ...Object.entries(lines).map(describe(true, { in: "in", out: "out" })),
  ];
}

const plain = ({ name, points, classes, anchor }) => ({ name: name.trim(), points, classes, anchor });
const ofKind = (isLine) => sheet.regions.filter((region) => region.isLine === isLine).map(plain);
const asJson = () => JSON.stringify({ zones: ofKind(false), lines: ofKind(true) });

export function showCounts(stream) {
  if (!stream || stream.id !== session?.id) return;
  session.stream = stream;
  const counts = countsOf(stream);
  for (const [region, row] of session.rows) {
    const isSaved = region.saved === JSON.stringify(plain(region));
    const found = counts.find(({ isLine, name }) => isLine === region.isLine && name === region.name.trim());
    $(".tally", row).textContent = isSaved ? found?.byLabel || found?.total || "" : "Counts from 0 once saved";
  }
}

function makeRow(region) {
  const row = fromTemplate("#region");
  const [name, anchor, flip] = [$(".name", row), $(".anchor", row), $(".flip", row)];
  const kind = region.isLine ? "line" : "zone";
  name.value = region.name;
  name.setAttribute("aria-label", `Name of the ${kind}`);
  anchor.value = region.anchor;
  flip.hidden = !region.isLine;
  $(".remove", row).setAttribute("aria-label", `Remove the ${kind}`);
  const isCounted = (label, id) => !region.classes.length || region.classes.some((each) => [label.toLowerCase(), `${id}`].includes(each.toLowerCase()));
  const boxes = session.labels.map((value, id) => element("input", { type: "checkbox", value, checked: isCounted(value, id) }));
  for (const box of boxes) {
    $(".classes", row).appendChild(element("label")).append(box, ` ${box.value}`);
    box.onchange = () => {
      if (!boxes.some((each) => each.checked)) box.checked = true; // an empty list would mean all
      region.classes = boxes.every((each) => each.checked) ? [] : boxes.filter((each) => each.checked).map((each) => each.value);
      change();
    };
  }
  name.oninput = () => { region.name = name.value; change(); };
  anchor.onchange = () => { region.anchor = anchor.value; change(); };
  flip.onclick = () => { region.points.reverse(); change(); };
  name.onfocus = () => change({ selected: region });
  row.onclick = (event) => {
    if (event.target.matches(".remove")) change({ regions: sheet.regions.filter((each) => each !== region), selected: null });
    else change({ selected: region });
  };
  return $("#regions").appendChild(row);
}

function advice({ draft, selected }) {
  if (draft) return draft.isLine ? "Mark the line's two ends." : "Mark each corner, then the first one again.";
  if (selected?.isLine) return "Drag the line or its ends. The arrow points in.";
  return selected ? "Drag the zone or its dots. A double click removes a corner." : "Add a zone or a line, or choose one to change it.";
}

sheet.onchange = () => {
  const { regions, selected, draft } = sheet;
  for (const [region, row] of session.rows) {
    if (regions.includes(region)) continue;
    row.remove();
    session.rows.delete(region);
  }
  for (const region of regions) {
    if (!session.rows.has(region)) session.rows.set(region, makeRow(region));
    session.rows.get(region).classList.toggle("selected", region === selected);
  }
  $("#advice").textContent = advice(sheet);
  $("#add-zone").hidden = $("#add-line").hidden = draft !== null;
  $("#discard").hidden = draft === null;
  $("#finish").hidden = draft === null || draft.isLine;
  $("#finish").disabled = !(draft?.points.length >= 3);
  $("#save").disabled = draft !== null || asJson() === session.saved;
  showCounts(session.stream);
};

function begin(isLine) {
  let number = 1;
  const name = () => `${isLine ? "line" : "zone"} ${number}`;
  while (sheet.regions.some((region) => region.name === name())) number++;
  change({ selected: null, draft: { isLine, name: name(), points: [], classes: [], anchor: "bottom" } });
  $("#discard").focus({ preventScroll: true }); // the pressed button is gone, and keys must reach the dialog
}

function markSaved() {
  for (const region of sheet.regions) region.saved = JSON.stringify(plain(region));
  session.saved = asJson();
  error.textContent = "";
}

// Without the saved zones and lines, which would lie under those being moved.
async function showPictures(mine) {
  const canvas = Object.assign($("#backdrop"), { width: 1280, height: 720 });
  $("#sheet").style.removeProperty("--aspect");
  let fault = null;
  while (session === mine) {
    try {
      const picture = await createImageBitmap(await (await call(`${streamPath(mine.id)}/snapshot.jpg?size=1280&regions=false`)).blob());
      if (session !== mine) return;
      Object.assign(canvas, { width: picture.width, height: picture.height }).getContext("2d").drawImage(picture, 0, 0);
      $("#sheet").style.setProperty("--aspect", picture.width / picture.height);
      picture.close();
      if (error.textContent === fault) error.textContent = "";
    } catch (failure) {
      if (session === mine && !error.textContent) error.textContent = fault = failure.message;
    }
    await sleep(250);
  }
}

export async function edit(id) {
  const get = async (path) => (await call(path)).json();
  const [stream, { zones, lines }, { models }] = await Promise.all([streamPath(id), `${streamPath(id)}/regions`, "v1/models"].map(get));
  session = { id, stream, labels: models.find((model) => model.name === stream.model).labels, rows: new Map() };
  sheet.regions = [...zones.map((zone) => ({ ...zone, isLine: false })), ...lines.map((line) => ({ ...line, isLine: true }))];
  $("#regions").replaceChildren();
  $("#editor-title").textContent = `Zones and lines of ${id}`;
  markSaved();
  change({ selected: null, draft: null });
  dialog.showModal();
  render();
  showPictures(session);
}

const mayClose = () => asJson() === session.saved || confirm("Discard the changes?");

$("#add-zone").onclick = () => begin(false);
$("#add-line").onclick = () => begin(true);
$("#finish").onclick = finishDraft;
$("#discard").onclick = () => change({ draft: null });
$("#cancel").onclick = () => mayClose() && dialog.close();
dialog.oncancel = (event) => { if (!mayClose()) event.preventDefault(); };
dialog.onclose = () => { session = null; };
$("#save").onclick = async () => {
  const [mine, body] = [session, asJson()];
  try {
    await call(`${streamPath(mine.id)}/regions`, { method: "PUT", headers: { "Content-Type": "application/json" }, body, seconds: 30 });
    if (session !== mine || asJson() !== body) return; // changed meanwhile, so still to be saved
    markSaved();
    change();
  } catch (failure) {
    error.textContent = failure.message;
  }
};
