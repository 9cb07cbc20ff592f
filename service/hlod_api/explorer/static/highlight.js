// Syntax colours. A language is a list of patterns, each named for its class in code.css; the first that matches wins.

export const LONGEST_LINE = 4000; // a longer one is a constant, and stays plain

const STRING = /"(?:[^"\\]|\\.)*"/;
const NUMBER = /(?<![\w.])-?(?:0[xfd][\dA-Fa-f]+|\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan|true|false)(?![\w.])/;
const NAME = /[\w.$]+/; // taken whole, so that nothing inside a name is coloured

const LANGUAGES = {
  hlo: {
    comment: /\/\/.*|\/\*.*?\*\//,
    string: STRING,
    keyword: /\b(?:HloModule|ENTRY|ROOT)\b/,
    type: /\b(?:pred|token|[sufc]\d\w*|bf16)\[[^\]]*\](?:\{[\d,]*\})?/,
    op: /(?<=[\])}] )[a-z][a-z-]*(?=\()/,
    attribute: /\w+(?==)/,
    value: /%?[\w.-]+(?= = )|^%?[\w.-]+(?= [({])/,
    number: NUMBER,
  },
  mlir: {
    comment: /\/\/.*/,
    keyword: /\b(?:module|func\.func|gpu\.func|gpu\.module)\b(?!\.)/,
    op: /"\w+\.[\w.]+"(?=\()|(?<![!#{]|, )\b[a-z_]+\.[a-z_][\w.]*(?![\w.]| =)/,
    string: STRING,
    type: /\b(?:memref|tensor|vector|complex)<[^ )]*>|![\w.]+|\b(?:index|u?i\d+|b?f\d+)\b/,
    value: /[%@^][\w.$#]+/,
    attribute: /[\w.]+(?= = )/,
    number: NUMBER,
  },
  llvm: {
    comment: /;.*/,
    value: /[%@](?:"[^"]*"|[\w.$]+)|^[\w.]+:/,
    string: STRING,
    keyword: /^(?:define|declare|target|attributes)\b/,
    op: /(?<=^ +(?:%[\w.]+ = )?)[a-z]+/,
    type: /\b(?:void|ptr|i\d+|half|bfloat|float|double|label)\b/,
    number: NUMBER,
  },
  ptx: {
    comment: /\/\/.*/,
    op: /(?<=^\s+(?:@!?%\w+ +)?)[a-z][\w.:]*/,
    type: /\.(?:pred|[bsuf]\d+)\b/,
    keyword: /\.[a-z_]+/,
    value: /[%$][\w.$]+/,
    number: NUMBER,
  },
};

const PATTERNS = Object.fromEntries(
  Object.entries(LANGUAGES).map(([language, kinds]) => {
    const groups = Object.entries(kinds).map(([kind, pattern]) => `(?<${kind}>${pattern.source})`);
    return [language, new RegExp([...groups, NAME.source].join("|"), "g")];
  }),
);

/** Yields a line's coloured pieces, each {start, end, kind}. */
export function* tokensOf(line, language) {
  for (const match of line.matchAll(PATTERNS[language])) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    if (kind) yield { start: match.index, end: match.index + match[0].length, kind };
  }
}
