// Line plots.

import { svg } from "./dom.js";

const WIDTH = 440;
const HEIGHT = 230;
const LEFT = 66;
const RIGHT = WIDTH - 16;
const TOP = 12;
const BOTTOM = HEIGHT - 42;
const MAX_LABELS = 10;
const MAX_DOTS = 1000;

/** @type {(value: number, digits?: number) => string} */
export const formatNumber = (value, digits = 3) =>
  value !== 0 && Math.abs(value) < 1e-2 ? value.toExponential(digits - 2) : value ? value.toPrecision(digits) : "0";

/**
 * @param {string} title
 * @param {string} axis The name of the x axis.
 * @param {{name: string, points: [number, number][]}[]} lines Each point is an integer x and its value.
 * @param {number[]} included Values that the y axis must include.
 * @returns {SVGElement}
 */
export function plot(title, axis, lines, included = []) {
  const all = lines.flatMap((line) => line.points);
  const extent = (values) =>
    values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
  const [first, last] = extent(all.map(([index]) => index));
  const [low, high] = extent([...included, ...all.map(([, value]) => value)]);
  const x = (index) => LEFT + ((RIGHT - LEFT) * (index - first + 0.5)) / (last - first + 1);
  const y = (value) => BOTTOM - (BOTTOM - TOP) * (high > low ? (value - low) / (high - low) : 0);

  // Enough digits to tell the grid lines apart.
  const digits = high > low ? Math.min(3 + Math.max(0, Math.floor(Math.log10(Math.abs(high) / (high - low)))), 7) : 3;
  const gridLine = (value) => [
    svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, formatNumber(value, digits)),
  ];
  const gridLines = (high > low ? [0, 1, 2, 3, 4] : [0]).map((quarter) => gridLine(low + ((high - low) * quarter) / 4));
  const tickStride = Math.ceil((last - first + 1) / MAX_LABELS);
  const label = (left, top, text) => svg("text", { x: left, y: top, "text-anchor": "middle" }, text);
  const ticks = Array.from({ length: Math.floor((last - first) / tickStride) + 1 }, (_, tick) => first + tick * tickStride);
  const drawLine = ({ name, points }) => [
    svg("polyline", { points: points.map(([index, value]) => `${x(index)},${y(value)}`).join(" ") }),
    all.length <= MAX_DOTS &&
      points.map(([index, value]) =>
        svg("circle", { cx: x(index), cy: y(value), r: 2.5 }, svg("title", {}, `${name}, ${axis} ${index}: ${value}`))),
  ];
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} by ${axis}` },
    gridLines,
    ticks.map((index) => label(x(index), BOTTOM + 18, index)),
    label((LEFT + RIGHT) / 2, HEIGHT - 4, axis),
    lines.map(drawLine),
  );
}
