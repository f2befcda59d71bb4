/** @file Renders an occlusion heat map as a canvas and as text. */
import { createElement } from "./dom.js";
import { formatPercentagePoints, formatTimestamp } from "./format.js";

const MIN_SCORE_DROP = 0.002; // Smaller score drops are indistinguishable from noise.

/** Return a canvas with one pixel per cell of `grid`, the rows of score drops for the frame at `seconds`. */
export function renderHeatmapCanvas(grid, seconds) {
  const canvas = createElement("canvas", {
    className: "heat",
    width: grid[0].length,
    height: grid.length,
    attrs: { role: "img", "aria-label": `Heat map at ${formatTimestamp(seconds)}` },
  });
  const sortedDrops = grid.flat().sort((a, b) => a - b);
  const medianDrop = Math.max(0, sortedDrops[sortedDrops.length >> 1]);
  const pixels = grid
    .flat()
    .map((scoreDrop) => (scoreDrop - medianDrop) / Math.max(sortedDrops.at(-1) - medianDrop, MIN_SCORE_DROP))
    .flatMap((intensity) =>
      intensity > 0.15 ? [255, 200 - 190 * intensity, 0, 40 + 110 * intensity] : [10, 15, 40, 90],
    );
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), canvas.width), 0, 0);
  return canvas;
}

/** Return the caption for the heat map `grid` at `seconds`. `grid` is null for a blank frame. */
export function describeHeatmap(grid, seconds) {
  const maxDrop = grid && Math.max(...grid.flat());
  return (
    `At ${formatTimestamp(seconds)}. ` +
    (!grid
      ? "This frame is blank, so it has no heat map."
      : maxDrop < MIN_SCORE_DROP
        ? "No one part carries the score: hiding any of them barely lowers it."
        : `Hiding the red parts lowers the score most, by up to ${formatPercentagePoints(maxDrop, 1)}.`)
  );
}
