// Words the answers that can be a success for HTTP and still bad news: [text, whether it is bad].

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const OUTCOMES = {
  restore({ name, restored, cause, untested }) {
    if (!restored) return [`${name} stays quarantined: ${cause}`, true];
    const later = untested.map((url) => ` ${url} is away, and will be probed before it serves.`);
    return [`${name} passed, and is restored.${later.join("")}`];
  },
  reload({ changes }) {
    return [`Reloaded: ${changes.map((one) => one.change).join("; ") || "nothing had changed"}.`];
  },
  verify({ intact, entries, cause }) {
    return intact ? [`Intact: ${entries.toLocaleString("en")} entries.`] : [`Altered: ${cause}.`, true];
  },
  publish({ published, removed }) {
    const gone = removed.map((one) => one.tenant).join(", ");
    const rest = gone && ` These were removed, so tell them yourself: ${gone}.`;
    return [`Published ${counted(published.length, "notice")}.${rest}`];
  },
  erase({ ledger_entries_with_its_name: left }) {
    return [`Erased.${left ? ` Its name stays in ${left} older entries of the ledger.` : ""}`];
  },
};
