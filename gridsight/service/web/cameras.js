// The list of cameras: tiles, their state, and adding and removing.

import { $, call, element, fromTemplate, streamPath } from "./api.js";
import { countsOf, edit, showCounts } from "./regions.js";
import { screens } from "./wall.js";

const wall = $("#wall");
const form = $("#add");
const error = $("#camera-error");
const tiles = new Map();

export async function refreshCameras() {
  const { streams } = await (await call("v1/streams")).json();
  for (const [id, tile] of tiles) {
    if (!streams.some((stream) => stream.id === id)) {
      tile.remove();
      tiles.delete(id);
      screens.delete(id);
    }
  }
  for (const stream of streams) update(tiles.get(stream.id) ?? addTile(stream.id), stream);
  const live = streams.filter((stream) => stream.state === "live").length;
  $("#summary").textContent = streams.length ? `${live} of ${streams.length} live` : "";
  $("#no-cameras").hidden = streams.length > 0;
  document.body.classList.toggle("no-cameras", streams.length === 0);
  wall.classList.toggle("crowded", streams.length > 6);
  return streams;
}

function addTile(id) {
  const tile = fromTemplate("#tile");
  const [view, remove] = [$(".view", tile), $(".remove", tile)];
  $("h3", tile).textContent = id;
  view.setAttribute("aria-label", `Enlarge ${id}`);
  view.onclick = () => {
    view.setAttribute("aria-pressed", tile.classList.toggle("large"));
    tile.scrollIntoView({ block: "nearest" });
  };
  remove.setAttribute("aria-label", `Remove ${id}`);
  remove.onclick = () => confirm(`Remove the camera “${id}”?`) && change(streamPath(id), { method: "DELETE" });
  $(".draw", tile).setAttribute("aria-label", `Zones and lines of ${id}`);
  $(".draw", tile).onclick = () => edit(id).catch((failure) => { error.textContent = failure.message; });
  wall.append(tile);
  tiles.set(id, tile);
  screens.set(id, { canvas: $("canvas", tile), path: `${streamPath(id)}/snapshot.jpg`, live: false, due: 0 });
  return tile;
}

function update(tile, stream) {
  const live = stream.state === "live";
  const faults = Object.entries(stream.outputs ?? {}).filter(([, output]) => output?.error);
  tile.dataset.state = $(".state", tile).textContent = stream.state;
  $("h3", tile).title = stream.source;
  $(".rate", tile).textContent = live ? `${stream.fps.toFixed(stream.fps < 9.95 ? 1 : 0)} fps` : "";
  $(".rate", tile).title = `${stream.frames} frames, ${stream.dropped} dropped, decoder: ${stream.decoder}`;
  $(".problem", tile).textContent = stream.error ?? faults.map(([name, output]) => `${name}: ${output.error}`).join("; ");
  $(".counts", tile).replaceChildren(...countsOf(stream).map(({ name, total, byLabel }) => {
    const item = element("li", { title: byLabel });
    item.append(element("bdi", { textContent: name }), `: ${total}`);
    return item;
  }));
  showCounts(stream);
  const screen = screens.get(stream.id);
  screen.live = live || (stream.state === "ended" && !screen.etag); // a file's last picture is fetched once
}

async function change(path, options) {
  try {
    await call(path, { seconds: 30, ...options });
    error.textContent = "";
    await refreshCameras();
    return true;
  } catch (failure) {
    error.textContent = failure.message.replace(/^camera: id:/, "The name"); // as the form calls it
    return false;
  }
}

// A login in fields of its own stays off the screen.
function withLogin(source, user, password) {
  const login = `${encodeURIComponent(user)}:${encodeURIComponent(password)}@`;
  return user || password ? source.replace("://", () => `://${login}`) : source;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const { camera, source, user, password } = Object.fromEntries(new FormData(form));
  const body = JSON.stringify({ id: camera.trim(), source: withLogin(source.trim(), user, password) });
  $("button", form).disabled = true;
  if (await change("v1/streams", { method: "POST", headers: { "Content-Type": "application/json" }, body })) form.reset();
  $("button", form).disabled = false;
};
