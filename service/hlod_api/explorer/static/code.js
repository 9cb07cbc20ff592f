// A view of numbered, highlighted lines, in CodeMirror. It draws only the lines in sight, so a long module stays quick.

import { bringIntoView } from "./dom.js";
import { LONGEST_LINE, tokensOf } from "./highlight.js";
import * as cm from "./vendor/codemirror.js";

const { Decoration, EditorState, EditorView } = cm;

const setMarks = cm.StateEffect.define();
const marks = cm.StateField.define({
  create: () => Decoration.none,
  update: (known, { effects, changes }) => effects.find((each) => each.is(setMarks))?.value ?? known.map(changes),
  provide: (field) => EditorView.decorations.from(field),
});

function colours(language) {
  function inSight({ state: { doc }, viewport }) {
    const spans = [];
    for (let number = doc.lineAt(viewport.from).number; number <= doc.lineAt(viewport.to).number; number++) {
      const line = doc.line(number);
      for (const { start, end, kind } of line.length > LONGEST_LINE ? [] : tokensOf(line.text, language))
        spans.push(Decoration.mark({ class: `t-${kind}` }).range(line.from + start, line.from + end));
    }
    return Decoration.set(spans);
  }
  const plugin = (view) => ({
    spans: inSight(view),
    update(change) {
      if (change.docChanged || change.viewportChanged) this.spans = inSight(change.view);
    },
  });
  return cm.ViewPlugin.define(plugin, { decorations: ({ spans }) => spans });
}

export class CodeView {
  #colours = new cm.Compartment();
  #placeholder = new cm.Compartment();
  #language = null;
  #view;

  /** Fills `frame`. `attributes` go on the text's element. With `onEdit`, the user can change the text. */
  constructor(frame, attributes, onEdit) {
    this.frame = frame;
    const isTyped = (change) => change.docChanged && change.transactions.some((each) => !each.isUserEvent("load"));
    const editing = [cm.history(), EditorView.updateListener.of((change) => isTyped(change) && onEdit())];
    const reading = [EditorState.readOnly.of(true), EditorView.contentAttributes.of({ inputmode: "none" })];
    const extensions = [
      EditorView.contentAttributes.of(attributes),
      cm.keymap.of([...cm.standardKeymap, ...cm.historyKeymap, ...cm.searchKeymap]),
      cm.lineNumbers(),
      cm.search({ top: true }),
      marks,
      this.#colours.of([]),
      this.#placeholder.of([]),
      onEdit ? editing : reading,
    ];
    this.#view = new EditorView({ parent: frame, extensions });
  }

  /** Gives the text as CodeMirror holds it. It never changes, and costs nothing until it is made a string. */
  get doc() {
    return this.#view.state.doc;
  }

  set language(language) {
    if (language !== this.#language) this.#view.dispatch({ effects: this.#colours.reconfigure(colours(language)) });
    this.#language = language;
  }

  set placeholder(words) {
    this.#view.dispatch({ effects: this.#placeholder.reconfigure(words ? cm.placeholder(words) : []) });
  }

  /** Replaces the text, as one step that can be undone. With `keepPlace`, the same line stays at the top. */
  show(text, { keepPlace = false } = {}) {
    const top = this.doc.lineAt(this.#view.lineBlockAtHeight(this.#view.scrollDOM.scrollTop).from).number;
    this.#view.dispatch({
      changes: { from: 0, to: this.doc.length, insert: text },
      selection: { anchor: 0 },
      effects: setMarks.of(Decoration.none),
      annotations: cm.isolateHistory.of("full"),
      userEvent: "load",
    });
    const line = this.doc.lineAt(this.#positionOf({ line: keepPlace ? top : 1 }));
    // CodeMirror's own scrolling would move the page too, on a narrow screen.
    this.#view.scrollDOM.scrollTo(0, this.#view.lineBlockAt(line.from).top);
  }

  /** Tints the lines of these places, each {line, column}, and underlines the word at the column. */
  mark(places, kind) {
    const ranges = places.flatMap((place) => {
      const start = this.#positionOf(place);
      const word = place.column && /^(?:[\w.%-]+|.)/.exec(this.doc.sliceString(start, start + 200))?.[0];
      const tint = Decoration.line({ class: `mark ${kind}` }).range(this.doc.lineAt(start).from);
      return word ? [tint, Decoration.mark({ class: "underlined" }).range(start, start + word.length)] : [tint];
    });
    this.#view.dispatch({ effects: setMarks.of(Decoration.set(ranges, true)) });
  }

  /** Puts the caret at a place, and brings it into view. */
  goTo(place, { focus = false } = {}) {
    const anchor = this.#positionOf(place);
    if (focus) this.#view.focus();
    bringIntoView(this.frame);
    const effects = EditorView.scrollIntoView(anchor, { y: "start", yMargin: 57 });
    this.#view.dispatch({ selection: { anchor }, effects });
  }

  #positionOf({ line, column }) {
    const { from, to } = this.doc.line(Math.min(line, this.doc.lines));
    return Math.min(from + (column ?? 1) - 1, to);
  }
}
