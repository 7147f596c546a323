export const formatPercent = (fraction) =>
  fraction > 0 && fraction < 0.001 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`;
export const formatConfidence = (confidence) => `${formatPercent(Math.min(confidence, 0.999))} confidence`;
export const formatCount = (count, noun) => `${count ? count.toLocaleString() : "No"} ${noun}${count === 1 ? "" : "s"}`;

// Minutes and seconds, such as 61:05.20 with two `decimals`.
export function formatClock(seconds, decimals = 2) {
  const rounded = +seconds.toFixed(decimals);
  return `${Math.floor(rounded / 60)}:${(rounded % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0")}`;
}
