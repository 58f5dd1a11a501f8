// The colors and symbols that charts and panels share.

const PALETTE = ["blue", "orange", "green", "purple", "teal", "pink", "red", "gray"];

export const colorOf = (number) => PALETTE[number % PALETTE.length];
export const hasEnded = (overview) => !["pending", "running"].includes(overview.state);
export const stateOf = (overview) => (overview.is_interrupted ? "interrupted" : overview.state);

// An event with no `symbol` is listed, but not drawn. Those that often coincide differ in `height`.
export const EVENT_STYLES = {
  checkpoint: { color: "gray", glyph: "◆", symbol: "diamond", height: 0 },
  join: { color: "green", glyph: "▲", symbol: "triangle-up", height: 0.93 },
  leave: { color: "gray", glyph: "▼", symbol: "triangle-down", height: 1 },
  resume: { color: "teal", glyph: "▶\ufe0e", symbol: "triangle-right", height: 0.86, ruled: true },
  rollback: { color: "purple", glyph: "◀\ufe0e", symbol: "triangle-left", height: 0.86, ruled: true },
  kill: { color: "red", glyph: "✕", symbol: "x", height: 1, ruled: true },
  warning: { color: "orange", glyph: "●" },
};
