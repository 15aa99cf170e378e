// The newest events, a page at a time, and the state of their database and receivers.

import { $, call, element, fromTemplate } from "./api.js";

const PAGE = 20;
const KINDS = {
  track_began: ["Track began", ({ label }) => `${label} appeared`],
  track_ended: ["Track ended", ({ label }) => `${label} is gone`],
  zone_entered: ["Zone entered", ({ label, zone }) => `${label} entered ${zone}`],
  zone_left: ["Zone left", ({ label, zone }) => `${label} left ${zone}`],
  line_crossed: ["Line crossed", ({ label, line, direction }) => `${label} crossed ${line}, ${direction}`],
  camera_lost: ["Camera lost", () => "The camera was lost"],
  camera_back: ["Camera back", () => "The camera is back"],
};

const [list, cameraChoice, kindChoice] = [$("#event-list"), $("#event-camera"), $("#event-kind")];
let rows = new Map();
let earlierPages = []; // the `before` of each step back
let oldestShown = null;
let requests = 0;

function makeRow(event) {
  const row = fromTemplate("#event");
  const seconds = event.seconds === undefined ? null : `after ${event.seconds.toFixed(1)} s`;
  const facts = [new Date(event.utc).toLocaleString(), event.camera, event.track_id && `#${event.track_id}`, seconds];
  $("strong", row).textContent = KINDS[event.kind][1](event);
  $("span", row).textContent = facts.filter(Boolean).join(" · ");
  if (event.snapshot) {
    const [button, src] = [$("button", row), `.${event.snapshot}`];
    button.append(element("img", { loading: "lazy", alt: "", src }));
    button.disabled = false;
    button.onclick = () => {
      $("#viewer img").src = src;
      $("#viewer").showModal();
    };
  }
  return row;
}

async function showPage() {
  const filters = { camera: cameraChoice.value, kind: kindChoice.value, before: earlierPages.at(-1), limit: PAGE + 1 };
  const mine = ++requests;
  const { events } = await (await call(`v1/events?${new URLSearchParams(Object.entries(filters).filter(([, value]) => value))}`)).json();
  if (mine !== requests) return;
  const shown = events.slice(0, PAGE);
  rows = new Map(shown.map((event) => [event.id, rows.get(event.id) ?? makeRow(event)]));
  // Rows that stay are not moved, which would take their focus.
  const wanted = [...rows.values()];
  for (const row of [...list.children]) if (!wanted.includes(row)) row.remove();
  wanted.forEach((row, index) => list.children[index] === row || list.insertBefore(row, list.children[index] ?? null));
  oldestShown = shown.at(-1)?.sequence;
  $("#no-events").hidden = shown.length > 0;
  $("#older").disabled = events.length <= PAGE;
  $("#newer").disabled = earlierPages.length === 0;
}

function showHealth({ error, dropped, receivers }) {
  const line = (textContent, isBad) => element("li", { textContent, className: isBad ? "error" : "" });
  $("#health").replaceChildren(
    ...[error, dropped && `${dropped} events were dropped while the disk was behind.`].filter(Boolean).map((text) => line(text, true)),
    ...receivers.map(({ name, error, behind, lost }) => {
      const facts = [error, behind ? `${behind} behind` : !error && "up to date", lost && `${lost} lost`];
      return line(`${name}: ${facts.filter(Boolean).join(" · ")}`, error || lost);
    }),
  );
}

export async function refreshEvents(streams) {
  if (document.hidden) return;
  const status = await (await call("v1/events/status")).json();
  $("#events").hidden = !status.enabled && streams.length === 0;
  $("#events").classList.toggle("on", status.enabled);
  $("#events-on").hidden = !status.enabled;
  $("#events-off").hidden = status.enabled;
  $("#stored").textContent = status.enabled ? `${status.stored} stored` : "";
  if (!status.enabled) return;
  // A removed camera stays a choice, as its events do.
  for (const { id } of streams) if (![...cameraChoice.options].some(({ value }) => value === id)) cameraChoice.add(new Option(id, id));
  showHealth(status);
  // Rows must not slide away from someone who reads or points at them.
  if (list.scrollTop > 0 || (matchMedia("(hover)").matches && list.matches(":hover"))) return;
  await showPage().catch((failure) => { if (!status.error) throw failure; });
}

function turnTo(pages) {
  earlierPages = pages;
  list.scrollTop = 0;
  showPage().catch(() => {}); // the next refresh reports it
}

for (const [kind, [title]] of Object.entries(KINDS)) kindChoice.add(new Option(title, kind));
cameraChoice.onchange = kindChoice.onchange = () => turnTo([]);
$("#older").onclick = () => turnTo([...earlierPages, oldestShown]);
$("#newer").onclick = () => turnTo(earlierPages.slice(0, -1));
