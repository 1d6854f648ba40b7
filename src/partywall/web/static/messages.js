// What an action has to say: a line that stays until it is dismissed, or a key that is shown once.

const bar = document.getElementById("message");
const secretDialog = document.getElementById("secret");
const PENDING = "partywall message";

export function announce(text, isBad = false) {
  bar.querySelector("p").textContent = text;
  bar.className = text ? `shown ${isBad ? "bad" : "good"}` : "";
}

export const announceOnTheNextPage = (text) => sessionStorage.setItem(PENDING, text);

export function announceAnyPending() {
  announce(sessionStorage.getItem(PENDING) ?? "");
  sessionStorage.removeItem(PENDING);
}

export async function showOnce(key) {
  const shown = secretDialog.querySelector("code");
  shown.textContent = key;
  secretDialog.querySelector("[role=status]").textContent = "";
  secretDialog.showModal();
  await new Promise((resolve) => secretDialog.addEventListener("close", resolve, { once: true }));
  shown.textContent = "";
}

bar.querySelector("button").addEventListener("click", () => announce(""));

secretDialog.querySelector("[data-copy]").addEventListener("click", async () => {
  const shown = secretDialog.querySelector("code");
  const said = secretDialog.querySelector("[role=status]");
  getSelection().selectAllChildren(shown);
  try {
    await navigator.clipboard.writeText(shown.textContent);
    said.textContent = "Copied.";
  } catch {
    // Only a page on HTTPS or loopback may use the clipboard.
    said.textContent = "It is selected. Copy it with your keyboard.";
  }
});
