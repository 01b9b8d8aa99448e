// File, class and model names enter the DOM only through `createElement` or `textContent`, so they are never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

/** Example: createElement("p.muted", {title: "…"}, "text", node). Falsy `children` are omitted. */
export function createElement(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classNames);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const createOption = (text, value) => createElement("option", { value }, text);
