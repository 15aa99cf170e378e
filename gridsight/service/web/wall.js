// The live pictures. A browser opens six connections to a host, for all its tabs together, so no tile holds one:
// a few loops fetch snapshots in turn. A slow link then lowers the rate, and never builds up a delay.

import { $, call, sleep } from "./api.js";

const LOOPS = 3;
const SIZES = [320, 640, 1280, 1920];
const PERIOD_MS = { small: 100, large: 33, failed: 1000 };

// By camera id: { canvas, path, live, due (when to fetch next), etag }.
export const screens = new Map();

function inView({ canvas }) {
  const { top, bottom } = canvas.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

async function paint(screen, size) {
  const headers = screen.etag ? { "If-None-Match": screen.etag } : {};
  const response = await call(`${screen.path}?size=${size}`, { headers });
  if (response.status === 304) return;
  const picture = await createImageBitmap(await response.blob());
  screen.etag = response.headers.get("ETag");
  Object.assign(screen.canvas, { width: picture.width, height: picture.height });
  screen.canvas.getContext("2d").drawImage(picture, 0, 0);
  picture.close();
}

async function loop() {
  for (;;) {
    const now = performance.now();
    const waiting = document.hidden || $("#editor").open ? [] : [...screens.values()].filter((s) => s.live && s.due <= now && inView(s));
    const [screen] = waiting.sort((a, b) => a.due - b.due);
    if (!screen) {
      await sleep(20);
      continue;
    }
    const size = SIZES.find((side) => side >= screen.canvas.clientWidth * Math.min(devicePixelRatio, 1.5)) ?? SIZES.at(-1);
    screen.due = Infinity;
    const period = await paint(screen, size).then(() => (size > 640 ? PERIOD_MS.large : PERIOD_MS.small), () => PERIOD_MS.failed);
    screen.due = now + period;
  }
}

for (let count = 0; count < LOOPS; count++) loop();
