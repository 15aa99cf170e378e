// Calls to the service, and the prompt for its key. Paths are relative, so the page works under a proxy's prefix.

export const $ = (selector, root = document) => root.querySelector(selector);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const streamPath = (id) => `v1/streams/${encodeURIComponent(id)}`;
export const element = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

const dialog = $("#key");
let unlocking = null;

// Resolves to a response that is OK or 304; else throws the service's own explanation.
export async function call(path, { seconds = 10, ...options } = {}) {
  for (;;) {
    await unlocking;
    const response = await send(path, options, seconds);
    if (response.ok || response.status === 304) return response;
    if (response.status !== 401) throw new Error(await explain(response));
    unlocking ??= askForKey().then(() => { unlocking = null; });
  }
}

function send(path, options, seconds) {
  return fetch(path, { cache: "no-store", signal: AbortSignal.timeout(1000 * seconds), ...options }).catch(() => {
    throw new Error("The service does not answer.");
  });
}

async function explain(response) {
  const problem = await response.json().catch(() => ({}));
  return problem.detail ?? `The service answers ${response.status}.`;
}

// The key is swapped for a cookie, and the page keeps no copy.
function askForKey() {
  const form = $("form", dialog);
  const error = $(".error", dialog);
  error.textContent = "";
  dialog.onclose = () => dialog.showModal(); // nothing works without it
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      const headers = { Authorization: `Bearer ${encodeKey(form.elements.key.value)}` };
      try {
        const response = await send("v1/session", { method: "POST", headers }, 10);
        if (!response.ok) throw new Error(response.status === 401 ? "That is not the key." : await explain(response));
      } catch (failure) {
        error.textContent = failure.message;
        return;
      }
      form.reset();
      dialog.onclose = null;
      dialog.close();
      resolve();
    };
  });
}

// Keys are ASCII. Anything else is a wrong key, but would make fetch throw.
const encodeKey = (key) => key.trim().replace(/[^ -~]/g, "?");

// Asked with no cookie, for the sake of the curl line.
export async function needsKey() {
  return (await send("v1/models", { credentials: "omit" }, 10)).status === 401;
}
