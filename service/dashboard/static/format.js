// Numbers, times and categories as people read them.

const UNKNOWN = "–";
export const THE_END = "(the end)";

const USUAL_DIGITS = 4;
const MOST_DIGITS = 17;

function formatter(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? UNKNOWN : format(value));
}

export const whole = formatter({ maximumFractionDigits: 0 });
const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const count = (value) => (value < 100_000 ? whole : compact)(value);
export const percent = formatter({ style: "percent" });
export const fixed = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const signed = formatter({ signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const words = (identifier) => identifier.replaceAll("_", " ");
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

export const skillTone = (skill) => (skill == null ? "" : skill >= 0 ? "good" : "bad");

const unrounded = formatter({ maximumSignificantDigits: MOST_DIGITS });
const magnitude = (value) => Math.floor(Math.log10(Math.abs(value)));

// Whole digits are never rounded away, short of numbers so large or small that they need an exponent.
export function plain(value, digits = USUAL_DIGITS) {
  if (typeof value !== "number") return value ?? UNKNOWN;
  if (value === 0) return "0";
  const size = magnitude(value);
  if (size >= 15 || size < -6) return Number(value.toPrecision(digits)).toExponential();
  return unrounded(Number(value.toPrecision(Math.max(digits, size + 1))));
}

// Enough digits to show two of the difference between the least and the greatest value.
export function digitsApart(values) {
  const numbers = values.filter((value) => typeof value === "number");
  const difference = Math.max(...numbers) - Math.min(...numbers);
  const needed = difference > 0 ? magnitude(Math.max(...numbers.map(Math.abs))) - magnitude(difference) + 2 : 0;
  return Math.min(Math.max(needed, USUAL_DIGITS), MOST_DIGITS);
}

export function apart(...values) {
  const digits = digitsApart(values);
  return values.map((value) => plain(value, digits));
}

// Times are shown on the clock that the service wrote them in, whatever the browser's zone.
const ZONE = /(Z|[+-]\d\d:[\d:]+)$/;
export const wallClock = (time) => time.replace(ZONE, "");
export const zoneOf = (time) => (time.endsWith("Z") ? "UTC" : time.match(ZONE)[0]);
export const moment = (time) => `${wallClock(time).replace("T", " ").replace(/:00$/, "")} ${zoneOf(time)}`;
export const when = (time, step) => (time ? moment(time) : `step ${whole(step)}`);

const UNITS = { d: 86_400, h: 3600, min: 60, s: 1 };

// In the largest unit of which it has two.
export function duration(seconds) {
  const [unit, size] = Object.entries(UNITS).find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${plain(seconds / size, 2)} ${unit}`;
}
