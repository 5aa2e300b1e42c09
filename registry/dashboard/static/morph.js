// Changes a node in place until it equals another, so that scroll, focus and selection survive.

export function morph(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    // What a field shows follows its attribute only until someone types in it.
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, wanted);
}

// A child is matched by its id, or else by its kind and its place among those of that kind.
function morphChildren(parent, wanted) {
  const old = byKey(parent);
  const fresh = byKey(wanted);
  for (const [key, child] of old) if (!fresh.has(key)) child.remove();
  let next = parent.firstChild;
  for (const [key, child] of fresh) {
    const kept = old.get(key);
    if (kept) morph(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
  }
}

function byKey(parent) {
  const counts = new Map();
  const children = new Map();
  let anchor = ""; // the text between rows belongs to the row before it, and comes and goes with it
  for (const child of parent.childNodes) {
    if (child.id) anchor = child.id;
    const kind = `${child.nodeName} ${child.id ?? anchor}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    children.set(`${kind} ${counts.get(kind)}`, child);
  }
  return children;
}
