// A view of numbered, highlighted lines. All of the text is in the page, for the browser's search and for copying,
// but only the blocks in sight are coloured, so that a long module stays quick.

import { element } from "./dom.js";
import { highlight } from "./highlight.js";

const BLOCK_LINES = 64;

export class CodeView {
  lines = [];
  #blocks = [];

  /** Fills `frame`. What it already holds, such as a textarea, is laid over the text. */
  constructor(frame) {
    this.frame = frame;
    [this.gutter, this.marks, this.text] = [
      element("div.gutter", { ariaHidden: true }),
      element("div"),
      element("div"),
    ];
    this.text.ariaHidden = frame.children.length > 0;
    const lines = element("div.lines", {}, this.marks, this.text, [...frame.children]);
    frame.replaceChildren(element("div.sheet", {}, this.gutter, lines));
    frame.addEventListener("scroll", () => this.#colour());
    new ResizeObserver(() => this.#colour()).observe(frame);
  }

  show(text, language) {
    const [before, known] = [this.lines.length, language === this.language ? this.#blocks : []];
    [this.lines, this.language] = [text.split("\n"), language];
    this.#blocks = Array.from({ length: Math.ceil(this.lines.length / BLOCK_LINES) }, (_, number) => {
      const content = this.#linesOf(number).join("\n") + "\n";
      return known[number]?.content === content ? known[number] : { content, node: element("div", {}, content) };
    });
    this.#blocks.forEach(({ node }, number) => {
      const old = this.text.children[number];
      if (old !== node) old ? old.replaceWith(node) : this.text.append(node);
    });
    while (this.text.children.length > this.#blocks.length) this.text.lastChild.remove();
    if (this.lines.length !== before) this.gutter.textContent = this.lines.map((_, index) => index + 1).join("\n");
    this.marks.replaceChildren();
    this.#colour();
  }

  /** Tints the lines of these places, each {line, column}, and underlines the word at the column. */
  mark(places, kind) {
    const marks = places.map(({ line, column }) => {
      const [text, start] = [this.lines[line - 1] ?? "", (column ?? 1) - 1];
      const length = /^[\w.%-]+/.exec(text.slice(start, start + 200))?.[0].length ?? 1;
      return element(`div.mark.${kind}`, { "--line-number": line, "--column": start + 1, "--length": length });
    });
    this.marks.replaceChildren(...marks);
  }

  scrollTo(line) {
    this.frame.scrollTo(0, (line - 4) * this.#rowHeight);
  }

  get #rowHeight() {
    return parseFloat(getComputedStyle(this.frame).lineHeight);
  }

  #linesOf(block) {
    return this.lines.slice(block * BLOCK_LINES, (block + 1) * BLOCK_LINES);
  }

  #colour() {
    const blockAt = (pixels) => Math.floor(pixels / this.#rowHeight / BLOCK_LINES);
    const { scrollTop, clientHeight } = this.frame;
    for (let number = blockAt(scrollTop) - 1; number <= blockAt(scrollTop + clientHeight) + 1; number++) {
      const block = this.#blocks[number];
      if (!block || block.isColoured) continue;
      const pieces = this.#linesOf(number).flatMap((line) => [...highlight(line, this.language), "\n"]);
      block.node.replaceChildren();
      for (const piece of pieces) if (piece) block.node.append(piece);
      block.isColoured = true;
    }
  }
}
