// Keeps current each element that has `data-source`: a URL whose page has an element of that id.
// With `data-every` it is fetched again after so many seconds, and otherwise after each action.

import { morph } from "./morph.js";
import { Refusal, call, isCustomer, secret } from "./server.js";

const SECONDS_TO_ANSWER = 15;
const RESTS_FOR_EACH_WAIT = 10; // so that a slow page takes a tenth of the server's time
const lost = document.getElementById("lost");
const regions = new Map(); // by id: when it is due, and its latest fetch
let isPressing = false;

export function keepCurrent() {
  addEventListener("pointerdown", () => (isPressing = true), true);
  for (const kind of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
    addEventListener(kind, () => setTimeout(() => (isPressing = false)));
  }
  setInterval(refreshWhatIsDue, 250);
  refreshWhatIsDue();
}

// It returns once the page is current. Its slow parts follow.
export async function refreshNow() {
  regions.clear();
  await refreshWhatIsDue().get("page");
}

function refreshWhatIsDue() {
  const begun = new Map();
  if (document.hidden || (isCustomer && !secret.get())) return begun;
  for (const element of document.querySelectorAll("[data-source]")) {
    if ((regions.get(element.id)?.due ?? 0) <= performance.now()) {
      begun.set(element.id, refresh(element));
    }
  }
  return begun;
}

async function refresh(element) {
  const region = { due: Infinity };
  regions.set(element.id, region);
  const began = performance.now();
  const isLatest = () => regions.get(element.id) === region;
  let every = 2;
  let waited = 0;
  try {
    const page = await pageFor(element);
    waited = performance.now() - began;
    // What is under the pointer must not move, nor what a dialog is about.
    while (isPressing || element.querySelector("dialog[open]")) {
      await new Promise((resolve) => setTimeout(resolve, 50));
      const isStale = performance.now() > began + waited + 500;
      if (isStale && !("slow" in element.dataset)) return;
    }
    if (!isLatest()) return;
    show(element, page);
    every = Number(element.dataset.every ?? Infinity);
    sayLost("");
  } catch (error) {
    if (isLatest()) fail(error);
  } finally {
    // One answer that an outage held up must not leave the page stale for minutes.
    const most = "slow" in element.dataset ? Infinity : 1000 * SECONDS_TO_ANSWER;
    const rest = Math.min(RESTS_FOR_EACH_WAIT * waited, most);
    region.due = performance.now() + Math.max(1000 * every, rest);
  }
}

async function pageFor(element) {
  const isSlow = "slow" in element.dataset;
  const signal = isSlow ? null : AbortSignal.timeout(1000 * SECONDS_TO_ANSWER);
  const reply = await call(element.dataset.source || location.search, { signal });
  // A proxy's own page of error has no policy of ours.
  const isOurs = reply.headers.get("content-security-policy")?.includes("form-action");
  if (!isOurs) throw await Refusal.of(reply);
  return new DOMParser().parseFromString(await reply.text(), "text/html");
}

function show(element, page) {
  const hadFocus = element.contains(document.activeElement);
  if (page.getElementById("sign-in")) return location.reload();
  morph(element, page.getElementById(element.id));
  if (element.id === "page") document.title = page.title;
  if (hadFocus && document.activeElement === document.body) {
    document.querySelector("main").focus({ preventScroll: true });
  }
}

function fail(error) {
  if (isCustomer && error.status === 401) {
    secret.forget();
    return location.reload();
  }
  const cause = error instanceof Refusal ? error.message : "The server does not answer.";
  sayLost(`${cause} This page is out of date.`);
}

function sayLost(text) {
  if (lost.textContent !== text) lost.textContent = text;
}
