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

/** Makes `parent` hold `children`, changing only what differs, so that focus, selection and scrolling survive. */
export function update(parent, ...children) {
  const wanted = shown(children).map((child) => (child instanceof Node ? child : new Text(child)));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(node);
    else if (current.nodeName !== node.nodeName) current.replaceWith(node);
    else if (node instanceof Text) {
      if (current.data !== node.data) current.data = node.data;
    } else updateElement(current, node);
  });
}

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
