// Okabe and Ito's palette, which people with any common colour blindness can tell apart, without its black.
const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#c9bd1f"];

export function nthColour(index) {
  return index < PALETTE.length ? PALETTE[index] : `hsl(${(index * 137.5) % 360} 55% 50%)`;
}

export function versionColour(version) {
  return PALETTE[version % PALETTE.length];
}

/** One of the style sheet's, for a canvas. */
export function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}
