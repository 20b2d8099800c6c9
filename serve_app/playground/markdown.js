// The Markdown that models write, as nodes. Nothing is ever parsed as HTML, and no image is loaded.

import { copyButton, element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const SPAN = /\\([`*_|])|(`+)([^`].*?)\2(?!`)|(?<![\w)\]])\*\*(?=\S)(.*?\S\*?)\*\*(?!\w)|(?<![\w*)\]])([*_])(?=[^\s*_])(.*?\S)\5(?![\w*])|!?\[([^\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;
const JSON_START = /^\s*(\{\s*("|\}|$)|\[\s*(["{[]|$)|\[[\d\s,.-]*\]\s*$|".*"\s*$)/;
const DEEPEST = 20;

export function markdown(text) {
  if (JSON_START.test(text)) return [element("div", { className: "code text" }, text)];
  return blocks(text.split(/\r?\n/), 0);
}

/** Each reader takes its block's lines off the front of `lines`. */
function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(((depth < DEEPEST && readerFor(lines)) || paragraph)(lines, depth + 1));
    else lines.shift();
  }
  return nodes;
}

function readerFor([line, next = ""]) {
  const readers = [[FENCE, code], [HEADING, heading], [RULE, rule], [QUOTE, quote], [ITEM, list]];
  return readers.find(([start]) => start.test(line))?.[1] ?? (line.includes("|") && TABLE_RULE.test(next) && table);
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

function outdented(line, width) {
  return line.slice(Math.min(line.search(/\S|$/), width));
}

function paragraph(lines) {
  const own = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerFor(lines))];
  return element("p", {}, ...spans(own.join("\n")));
}

/** While a reply is being written, its last fence may still be open. */
function code(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const text = takeWhile(lines, (line) => !closes(line)).map((line) => outdented(line, indent.length)).join("\n");
  lines.shift();
  const caption = element("figcaption", { className: "quiet" }, element("span", {}, language), copyButton("Copy", () => text));
  return element("figure", { className: "listing" }, caption, element("pre", { className: "code", tabIndex: 0 }, element("code", {}, text)));
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 1, 6)}`, {}, ...spans(text));
}

function rule(lines) {
  lines.shift();
  return element("hr", {});
}

function quote(lines, depth) {
  return element("blockquote", {}, ...blocks(takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, "")), depth));
}

function list(lines, depth) {
  const [, indent, firstMark] = lines[0].match(ITEM);
  const isNumbered = (mark) => /\d/.test(mark);
  const node = isNumbered(firstMark) ? element("ol", { start: parseInt(firstMark) }) : element("ul", {});
  for (let item; (item = lines[0]?.match(ITEM)) && isNumbered(item[2]) === isNumbered(firstMark); ) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > indent.length + 1);
    node.append(element("li", {}, ...blocks([first, ...rest.map((line) => outdented(line, item[0].length))], depth)));
  }
  return node;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, ...cells(line).map((cell) => element(tag, {}, ...spans(cell.trim()))));
  const [header] = lines.splice(0, 2);
  return element("table", {}, row(header, "th"), ...takeWhile(lines, (line) => line.includes("|")).map((line) => row(line, "td")));
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span([, escaped, , literal, strong, , emphasis, label, href]) {
  if (escaped) return escaped;
  if (literal) return element("code", { className: "code" }, literal);
  if (href) return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label);
  return element(strong ? "strong" : "em", {}, ...spans(strong ?? emphasis));
}
