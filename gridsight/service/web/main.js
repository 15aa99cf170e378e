import { $, call, needsKey, sleep } from "./api.js";
import { refreshCameras } from "./cameras.js";
import { refreshEvents } from "./events.js";
import { photoMilliseconds, setModels } from "./photo.js";

async function showModels() {
  const { models } = await (await call("v1/models")).json();
  const [first] = models;
  $("#model").textContent = `${first.name} · ${first.width}×${first.height}`;
  $("#backend").textContent = `${first.backend === "cpu" ? "CPU" : "TensorRT"} · ${first.precision.toUpperCase()}`;
  $("#backend").title = first.backend_reason ?? "";
  setModels(models, await needsKey());
}

function showLatency(streams) {
  const live = streams.filter((stream) => stream.state === "live" && stream.latency_ms != null);
  const milliseconds = live.length ? Math.max(...live.map((stream) => stream.latency_ms.p50)) : photoMilliseconds;
  $("#latency").textContent = milliseconds == null ? "–" : `${Math.round(milliseconds)} ms`;
  $("#latency").title = live.length ? "From a frame to its boxes, on the slowest camera" : "The last photo's round trip";
}

let connected = false;
for (;;) {
  try {
    if (!connected) await showModels(); // after an outage it may be another model
    const streams = await refreshCameras();
    showLatency(streams);
    await refreshEvents(streams);
    connected = true;
  } catch (error) {
    connected = false;
    $("#notice").textContent = error.message;
  }
  $("#notice").hidden = connected;
  document.body.classList.toggle("offline", !connected);
  await sleep(1000);
}
