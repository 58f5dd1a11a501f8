// Figures for people. Each gives a dash for one that is not known.

const known = (format) => (value) => (value == null ? "–" : format(value));
const by = (options) => known(new Intl.NumberFormat("en", options).format);

export const whole = by({ maximumFractionDigits: 0 });
export const brief = by({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = by({ style: "percent" });
export const figure = known((value) => (Math.abs(value) >= 1e4 ? whole(value) : value.toPrecision(4)));
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export const bytes = known((count) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  const size = count / 1024 ** power;
  return `${size.toFixed(power && size < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((exact) => {
  const seconds = Math.round(exact);
  const parts = [[seconds / 86400, "d"], [(seconds / 3600) % 24, "h"], [(seconds / 60) % 60, "m"], [seconds % 60, "s"]];
  const first = parts.findIndex(([count, unit]) => count >= 1 || unit === "s");
  const shown = parts.slice(first, first + 2).filter(([count], index) => !index || count >= 1);
  return shown.map(([count, unit]) => Math.floor(count) + unit).join(" ");
});

const hours = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const today = new Intl.DateTimeFormat("en", { ...hours, second: "2-digit" });
const otherDay = new Intl.DateTimeFormat("en", { ...hours, month: "short", day: "numeric" });

export const moment = known((seconds) => {
  const date = new Date(seconds * 1000);
  return (date.toDateString() === new Date().toDateString() ? today : otherDay).format(date);
});
