// Turns the processes' counters into rates and latencies.

export const WINDOW = 300; // Seconds.
export const points = [];

let previous;

// What each counter has gained, summed over the processes. One that restarted counts from zero.
function gains(now, before) {
  const gained = { calls: 0, failed: 0, buckets: new Map() };
  const byKey = (samples) => new Map(samples.map(([name, value, labels]) => [name + JSON.stringify(labels), value]));
  const started = (samples) => samples.find(([name]) => name.startsWith("process_start"))?.[1];
  for (const [process, samples] of Object.entries(now)) {
    if (!before[process]) continue;
    const old = byKey(started(samples) === started(before[process]) ? before[process] : []);
    for (const [name, value, labels] of samples) {
      const gain = Math.max(0, value - (old.get(name + JSON.stringify(labels)) ?? 0));
      if (name === "calls_total") {
        gained.calls += gain;
        if (labels.outcome !== "ok") gained.failed += gain;
      } else if (name === "call_seconds_bucket") {
        const bound = labels.le === "+Inf" ? Infinity : labels.le * 1000;
        gained.buckets.set(bound, (gained.buckets.get(bound) ?? 0) + gain);
      }
    }
  }
  return gained;
}

// In milliseconds, by interpolation within a bucket, as Prometheus does it.
function quantile(buckets, share) {
  const rank = share * buckets.get(Infinity);
  let [low, below] = [0, 0];
  for (const [high, total] of rank ? buckets : []) {
    if (total >= rank) {
      return high === Infinity ? low : low + ((high - low) * (rank - below)) / (total - below);
    }
    [low, below] = [high, total];
  }
  return null;
}

export function record({ time, counters }) {
  if (previous && time - previous.time < 1) return;
  if (previous) {
    const { calls, failed, buckets } = gains(counters, previous.counters);
    const seconds = time - previous.time;
    const [p50, p99] = [quantile(buckets, 0.5), quantile(buckets, 0.99)];
    points.push({ time, calls: calls / seconds, failed: failed / seconds, p50, p99 });
    while (points[0].time < time - WINDOW) points.shift();
  }
  previous = { time, counters };
}
