// Readings of the server that are repeated while they are in view.

/** A reading that takes longer than this makes the last one unknown. */
const OVERDUE_MS = 2000;

/**
 * What is known now: a value, an error, or neither.
 * @template T
 * @typedef {{value?: T, error?: Error}} Reading
 */

/**
 * Returns a function that reads again at once. A reading is withdrawn when the tab or `panel` is hidden,
 * so that it is not taken for a new one on return.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} read
 * @param {(reading: Reading<T>) => void} onReading
 * @param {{intervalMs?: number, panel?: HTMLElement}} options
 * @returns {() => Promise<void>}
 */
export function poll(read, onReading, { intervalMs = 1000, panel } = {}) {
  let controller, timer;
  let hasFailed = false;
  const refresh = async () => {
    controller?.abort();
    clearTimeout(timer);
    if (document.hidden || panel?.hidden) return onReading({});
    const { signal } = (controller = new AbortController());
    if (!hasFailed) timer = setTimeout(() => onReading({}), OVERDUE_MS);
    const reading = await read(signal).then((value) => ({ value }), (error) => ({ error }));
    if (signal.aborted) return;
    clearTimeout(timer);
    hasFailed = "error" in reading;
    timer = setTimeout(refresh, intervalMs);
    onReading(reading);
  };
  document.addEventListener("visibilitychange", refresh);
  panel?.addEventListener("toggle", refresh);
  refresh();
  return refresh;
}
