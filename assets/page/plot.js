// Line plots.

import { svg } from "./dom.js";

const [WIDTH, HEIGHT] = [440, 230];
const [LEFT, RIGHT, TOP, BOTTOM] = [66, WIDTH - 16, 12, HEIGHT - 42];
const MOST_LABELS = 10;
const MOST_DOTS = 1000;

/** @type {(value: number, digits?: number) => string} */
export const short = (value, digits = 3) =>
  value !== 0 && Math.abs(value) < 1e-2 ? value.toExponential(digits - 2) : value ? value.toPrecision(digits) : "0";

/**
 * @param {string} title
 * @param {string} axis What the places are.
 * @param {{name: string, points: [number, number][]}[]} lines Whole places, with their values.
 * @param {number[]} included Values that the scale must reach.
 * @returns {SVGElement}
 */
export function plot(title, axis, lines, included = []) {
  const all = lines.flatMap((line) => line.points);
  const extent = (values) =>
    values.reduce(([low, high], own) => [Math.min(low, own), Math.max(high, own)], [Infinity, -Infinity]);
  const [first, last] = extent(all.map(([place]) => place));
  const [low, high] = extent([...included, ...all.map(([, value]) => value)]);
  const x = (place) => LEFT + ((RIGHT - LEFT) * (place - first + 0.5)) / (last - first + 1);
  const y = (value) => BOTTOM - (BOTTOM - TOP) * (high > low ? (value - low) / (high - low) : 0);

  // Enough digits to tell the rules apart.
  const digits = high > low ? Math.min(3 + Math.max(0, Math.floor(Math.log10(Math.abs(high) / (high - low)))), 7) : 3;
  const rule = (value) => [
    svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, short(value, digits)),
  ];
  const rules = (high > low ? [0, 1, 2, 3, 4] : [0]).map((at) => rule(low + ((high - low) * at) / 4));
  const every = Math.ceil((last - first + 1) / MOST_LABELS);
  const label = (across, down, text) => svg("text", { x: across, y: down, "text-anchor": "middle" }, text);
  const places = Array.from({ length: Math.floor((last - first) / every) + 1 }, (_, at) => first + at * every);
  const drawn = ({ name, points }) => [
    svg("polyline", { points: points.map(([place, value]) => `${x(place)},${y(value)}`).join(" ") }),
    all.length <= MOST_DOTS &&
      points.map(([place, value]) =>
        svg("circle", { cx: x(place), cy: y(value), r: 2.5 }, svg("title", {}, `${name}, ${axis} ${place}: ${value}`))),
  ];
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} by ${axis}` },
    rules,
    places.map((place) => label(x(place), BOTTOM + 18, place)),
    label((LEFT + RIGHT) / 2, HEIGHT - 4, axis),
    lines.map(drawn),
  );
}
