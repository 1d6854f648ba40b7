// Calls the server as whoever is signed in.
//
// A customer's key is kept for this tab alone. An operator has a cookie, and a proof that every
// change must carry. Cookies go to every port of a host, and the proof only to this origin.

export const isCustomer = document.body.dataset.audience === "customer";
const store = isCustomer ? sessionStorage : localStorage;
const NAME = `partywall ${new URL(".", location).pathname}`;

export const secret = {
  get: () => store.getItem(NAME),
  set: (text) => store.setItem(NAME, text),
  forget: () => store.removeItem(NAME),
};

export function call(path, options = {}) {
  const headers = isCustomer
    ? { authorization: `Bearer ${options.key ?? secret.get()}` }
    : { "x-partywall-console": secret.get() ?? "none" };
  // A page that was opened with a password in its URL may not fetch relative to that.
  return fetch(new URL(path, location.href.replace(/\/\/[^/]*@/, "//")), { ...options, headers });
}

export class Refusal extends Error {
  static async of(reply) {
    const error = (await reply.json().catch(() => null))?.error;
    const refusal = new Refusal(error?.message ?? `The server answered ${reply.status}.`);
    return Object.assign(refusal, { status: reply.status, field: error?.param });
  }
}

export async function succeed(path, options) {
  const reply = await call(path, options);
  if (!reply.ok) throw await Refusal.of(reply);
  return reply;
}
