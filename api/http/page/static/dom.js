// Every string enters the page as a text node or an attribute's value, and so is never markup.

/** `tag` may carry classes, as in "p.muted". An attribute named `on…` takes a function. */
export function h(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (value === true) element.setAttribute(key, "");
    else if (value !== false && value != null) element.setAttribute(key, value);
  }
  element.append(...nodes(rest));
  return element;
}

/** Gives `parent` these children, but keeps the nodes that it has, with their focus, selection and scroll. */
export function update(parent, ...children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  wanted.forEach((node, place) => {
    const old = [...parent.childNodes].slice(place).find((each) => keyOf(each) === keyOf(node));
    const present = parent.childNodes[place] ?? null;
    if (old) assimilate(old, node);
    if (old !== present) parent.insertBefore(old ?? node, present);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function assimilate(old, node) {
  if (node instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes)
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick;
  update(old, ...node.childNodes);
}

function keyOf(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.className}`;
}

function nodes(children) {
  return children
    .flat(Number.POSITIVE_INFINITY)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));
}
