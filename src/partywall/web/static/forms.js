// Sends each form that has `data-call` ("METHOD path") to the API. It may also have:
//
//   data-done     what to say after, or data-outcome, which names a way to word the answer
//   data-then     the page to go to, in which {name} stands for that field of the answer
//   data-save     the name of a file to save the answer as
//   data-busy     what to say while it waits
//   data-special  one of SPECIAL, in place of a call

import { clearErrors, fieldsOf, showError } from "./fields.js";
import { announce, announceOnTheNextPage, showOnce } from "./messages.js";
import { OUTCOMES } from "./outcomes.js";
import { refreshNow } from "./refresh.js";
import { Refusal, isCustomer, secret, succeed } from "./server.js";

const refusalOf = (field, message) => Object.assign(new Refusal(message), { field });

const SPECIAL = {
  async signIn(form) {
    const { key } = fieldsOf(form);
    if (!/^[!-~]+$/.test(key ?? "")) throw refusalOf("key", "Paste the whole key, and only that.");
    try {
      if (isCustomer) await succeed("v1/account/keys?limit=1", { key });
      const options = { method: "POST", body: JSON.stringify({ key }) };
      secret.set(isCustomer ? key : (await (await succeed("sign-in", options)).json()).proof);
    } catch (error) {
      throw Object.assign(error, { field: "key" });
    }
    location.reload();
  },
  async signOut() {
    if (!isCustomer) await succeed("sign-out", { method: "POST" });
    secret.forget();
    location.reload();
  },
  async saveRequests(form) {
    const lines = [];
    for (let cursor = "0"; cursor; ) {
      const page = await (await succeed(`${form.dataset.path}?cursor=${cursor}`)).json();
      lines.push(page.data.map((one) => `${JSON.stringify(one)}\n`).join(""));
      cursor = page.next;
    }
    save(new Blob(lines), form.dataset.save);
  },
};

addEventListener("click", ({ target }) => {
  if (target.closest("[data-opens]")) target.closest("[data-opens]").nextElementSibling.showModal();
  if (target.closest("[data-closes]")) target.closest("dialog").close();
});

// From here on, a refresh leaves the form alone.
addEventListener("input", ({ target }) => target.form?.toggleAttribute("data-touched", true));

addEventListener("submit", async (event) => {
  const form = event.target;
  if (!(form.dataset.call || form.dataset.special)) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  form.toggleAttribute("data-touched", true);
  clearErrors(form);
  announce("");
  const waiting = form.querySelector(".waiting");
  waiting?.replaceChildren(form.dataset.busy ?? "");
  try {
    await (SPECIAL[form.dataset.special] ?? send)(form);
  } catch (error) {
    const unknown = "The server did not answer. Look whether it was done before you try again.";
    const refusal = error instanceof Refusal ? error : new Refusal(unknown);
    if (!showError(form, refusal)) announce(refusal.message, true);
  } finally {
    form.ariaBusy = null;
    waiting?.replaceChildren();
    // With nothing typed in it, there is nothing to keep.
    if (!form.querySelector("[name]")) form.removeAttribute("data-touched");
  }
});

async function send(form) {
  const { call, done, outcome, then, save: filename } = form.dataset;
  const [method, path] = call.split(" ");
  const typed = form.querySelector("[data-must-be]");
  if (typed && typed.value.trim() !== typed.dataset.mustBe) {
    throw refusalOf(typed.name, `Type ${typed.dataset.mustBe} to go on.`);
  }
  const fields = typed ? {} : fieldsOf(form, method === "PATCH");
  if (method === "PATCH" && !Object.keys(fields).length) throw new Refusal("Nothing was changed.");
  const body = ["POST", "PATCH"].includes(method) ? JSON.stringify(fields) : null;
  const reply = await succeed(path, { method, body });
  if (filename) {
    save(await reply.blob(), filename);
    return form.closest("dialog")?.close();
  }
  const answer = await reply.json();
  const [text, isBad] = outcome ? OUTCOMES[outcome](answer) : [done];
  if (isBad) throw new Refusal(text);
  form.closest("dialog")?.close();
  if (answer.key) await showOnce(answer.key);
  if (then) {
    announceOnTheNextPage(text);
    return location.assign(then.replace(/{(\w+)}/g, (_, name) => encodeURIComponent(answer[name])));
  }
  form.removeAttribute("data-touched");
  await refreshNow();
  if (!form.hasAttribute("data-touched")) form.reset();
  announce(text);
}

function save(blob, filename) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
