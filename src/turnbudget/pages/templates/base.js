"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const n = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const counted = (number, noun) => `${n(number)} ${noun}${number === 1 ? "" : "s"}`;

// Strings become text nodes: nothing on these pages is ever parsed as HTML.
function el(tag, classes, ...children) {
  const node = document.createElement(tag);
  if (classes) node.className = classes;
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

// What `printable` spells out in the terminal, so that no text can hide or reorder its neighbours. A carriage
// return is harmless here. The escapes are JSON's, so that a request shown as JSON can still be copied.
const ACTIVE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}\ud800-\udfff]/gu;
const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
const visible = (text) => text.replace(ACTIVE, (found) => found.split("").map(escaped).join(""));

// A skip link moves the focus and leaves the address, in which a page may keep its choices.
for (const link of document.querySelectorAll("a.skip")) {
  link.onclick = (event) => {
    event.preventDefault();
    $(link.hash.slice(1)).focus();
  };
}

const key = (hue, ...words) => el("li", hue, el("span", "swatch"), words);
