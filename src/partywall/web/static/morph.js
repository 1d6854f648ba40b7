// Makes one element like another by changing only what differs. Whatever stays keeps its focus,
// its selection and its scroll position. An element with an id is only ever matched with itself.

// A form's `id` property would be its field of that name.
const idOf = (node) => node.getAttribute?.("id");

export function morph(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(parent, fresh) {
  const wanted = new Map([...fresh.children].map((child) => [idOf(child), child.nodeName]));
  const named = new Map();
  for (const child of [...parent.children].filter(idOf)) {
    if (wanted.get(idOf(child)) === child.nodeName) named.set(idOf(child), child);
    else child.remove();
  }
  let cursor = parent.firstChild;
  const dropTheCursor = () => {
    const dropped = cursor;
    cursor = cursor.nextSibling;
    dropped.remove();
  };
  for (const node of [...fresh.childNodes]) {
    const isAlike = cursor && !idOf(cursor) && cursor.nodeName === node.nodeName;
    const match = idOf(node) ? named.get(idOf(node)) : isAlike && cursor;
    if (!match) {
      parent.insertBefore(node, cursor);
      continue;
    }
    while (cursor !== match && !idOf(cursor)) dropTheCursor();
    if (cursor !== match) parent.insertBefore(match, cursor);
    cursor = match.nextSibling;
    update(match, node);
  }
  while (cursor) dropTheCursor();
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.matches("[data-source], form[data-touched], dialog[open]")) {
    morph(old, fresh);
  }
}
