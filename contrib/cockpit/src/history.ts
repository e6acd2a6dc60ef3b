// Computes the throughput chart's recent rates from the daemon's byte totals.

import type { Traffic } from "./model";

export const WINDOW_SECONDS = 60;

/** Bits per second. */
export interface Rates {
  switched: number;
  bridge: number;
}

export interface Sample {
  seconds: number;
  sent: Rates;
  received: Rates;
}

export interface History {
  last?: Traffic;
  samples: Sample[];
}

function between([then, before]: Traffic, [now, after]: Traffic): Sample {
  const earlier = new Map(before.map((totals) => [totals[0], totals]));
  // Container by container, since one that stops takes its totals along, and a new daemon starts them anew.
  const rate = (column: 3 | 4 | 5 | 6): number => {
    const gains = after.map((totals) => Math.max(0, totals[column] - (earlier.get(totals[0]) ?? totals)[column]));
    return (gains.reduce((a, b) => a + b, 0) * 8e6) / (now - then);
  };
  return {
    seconds: now / 1e6,
    sent: { switched: rate(3), bridge: rate(5) },
    received: { switched: rate(4), bridge: rate(6) },
  };
}

export function extended({ last, samples }: History, traffic: Traffic): History {
  if (!last || traffic[0] <= last[0]) return { last: traffic, samples: [] };
  const sample = between(last, traffic);
  return {
    last: traffic,
    samples: [...samples.filter((old) => sample.seconds - old.seconds <= WINDOW_SECONDS), sample],
  };
}
