// Builds and updates elements. Text only ever becomes text nodes, so a prompt or a name cannot become markup.

const SVG_TAGS = new Set(["svg", "g", "rect", "path", "line", "text"]);
const HANDLERS = ["onclick", "onchange", "onpointermove", "onpointerleave"];

/** h("a.primary.small", {href: "#/"}, "text", child). The attributes may be left out; empty children are dropped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (isShown(value)) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...shown(rest));
  return node;
}

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus, selection and scrolling survive. A node
 * is matched with the next old one that has the same tag and `data-key`, so a row stays itself when others come and go.
 */
export function update(parent, ...children) {
  const focused = document.activeElement;
  const wanted = shown(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = new Map();
  for (const node of parent.childNodes) old.set(identity(node), [...(old.get(identity(node)) ?? []), node]);
  const kept = wanted.map((node) => old.get(identity(node))?.shift() ?? node);
  for (const node of [...old.values()].flat()) node.remove();
  kept.forEach((current, index) => {
    const node = wanted[index];
    if (parent.childNodes[index] !== current) parent.insertBefore(current, parent.childNodes[index] ?? null);
    if (current === node) return;
    if (!(node instanceof Text)) updateElement(current, node);
    else if (current.data !== node.data) current.data = node.data;
  });
  // An element that is moved loses the focus.
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function updateElement(current, node) {
  for (const name of new Set([...current.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (value === current.getAttribute(name)) continue;
    // The content security policy refuses a style attribute, but not the same change through the object.
    if (name === "style") current.style.cssText = node.style.cssText;
    else if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  for (const handler of HANDLERS) current[handler] = node[handler];
  update(current, [...node.childNodes]);
}

const isShown = (value) => value !== null && value !== undefined && value !== false;
const shown = (children) => children.flat(Infinity).filter(isShown);
