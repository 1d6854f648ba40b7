const main = document.querySelector("main");
const message = document.querySelector("#message");
const LOST = "The server does not answer. This page is out of date.";
// A page opened with a password in its URL may not fetch relative to that.
const here = (path) => new URL(path, location.origin + location.pathname);
let shown = "";

async function refresh() {
  try {
    const reply = await fetch(here(`state${location.search}`));
    if (!reply.ok) throw new Error();
    const state = await reply.text();
    if (state !== shown) main.innerHTML = shown = state;
    if (message.textContent === LOST) message.textContent = "";
  } catch {
    message.textContent = LOST;
  }
  setTimeout(refresh, 1000);
}

function describeReload({ cause, changes }) {
  if (cause) return `Refused: ${cause}`;
  return `Reloaded: ${changes.map(({ change }) => change).join("; ") || "nothing had changed"}.`;
}

main.addEventListener("click", async ({ target: { name, value, tagName } }) => {
  if (tagName !== "BUTTON") return;
  if (name === "quarantine" && !confirm(`Stop serving ${value}, on every gateway?`)) return;
  message.textContent = { restore: `Probing ${value}…`, reload: "Reloading…" }[name] ?? "";
  const url = here(`${name}?model=${encodeURIComponent(value)}`);
  const reply = await fetch(url, { method: "POST", headers: { "x-partywall-console": "1" } });
  const isJson = reply.headers.get("content-type") === "application/json";
  message.textContent = isJson ? describeReload(await reply.json()) : await reply.text();
});

refresh();
