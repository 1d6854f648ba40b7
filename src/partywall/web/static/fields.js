// Reads a form as the API's JSON, and shows a refusal beside the field that it is about.

const WITH_COMMAS = /^\d{1,3}(,\d{3})+$/;

// A PATCH has only what was changed, so that it cannot undo what someone else has set.
export function fieldsOf(form, onlyChanged) {
  const fields = JSON.parse(form.dataset.fields ?? "{}");
  for (const input of form.querySelectorAll("[name]:not([type=checkbox])")) {
    let text = input.value.trim();
    if (input.inputMode === "numeric" && WITH_COMMAS.test(text)) text = text.replaceAll(",", "");
    if (onlyChanged ? isChanged(input) : text) fields[input.name] = text || null;
  }
  for (const group of form.querySelectorAll("[data-list]")) {
    const [all, ...boxes] = group.querySelectorAll("input");
    const chosen = boxes.filter((box) => box.checked).map((box) => box.value);
    if (onlyChanged ? [all, ...boxes].some(isChanged) : !all.checked) {
      fields[group.dataset.list] = all.checked ? null : chosen;
    }
  }
  return fields;
}

function isChanged(input) {
  if (input.type === "checkbox") return input.checked !== input.defaultChecked;
  if (input.tagName === "SELECT") return !input.selectedOptions[0].defaultSelected;
  return input.value !== input.defaultValue;
}

export function clearErrors(form) {
  for (const error of form.querySelectorAll(".error")) error.textContent = "";
  for (const input of form.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
}

// Returns whether the form had a place for it. `data-blame` names the field that a refusal is about
// if it does not say.
export function showError(form, { message, field, status }) {
  field ??= [400, 409].includes(status) ? form.dataset.blame : null;
  const input = field && form.querySelector(`.field [name="${CSS.escape(field)}"]`);
  const place = (input?.parentElement ?? form).querySelector(":scope > .error");
  if (!place?.parentElement.checkVisibility()) return false;
  const reason = input && message.startsWith(`${field}: `) ? message.slice(field.length + 2) : message;
  place.textContent = reason.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  if (input) {
    input.ariaInvalid = "true";
    input.focus();
  }
  return true;
}

// Choosing "all" clears the others, and the other way round.
addEventListener("change", ({ target }) => {
  const [all, ...boxes] = target.closest("[data-list]")?.querySelectorAll("input") ?? [];
  if (all && target.checked) (target === all ? boxes : [all]).forEach((b) => (b.checked = false));
});
