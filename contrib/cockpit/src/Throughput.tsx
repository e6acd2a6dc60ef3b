import { type ReactNode, useReducer } from "react";

import type { Peer } from "./bus";
import { formatRate } from "./format";
import { extended, type Rates, type Sample, WINDOW_SECONDS } from "./history";
import { Alert } from "./patternfly";
import { usePoll } from "./usePoll";

const SERIES: [keyof Rates, string][] = [
  ["switched", "Switched"],
  ["bridge", "Bridge"],
];
const MIN_SCALE = 1e5;

/** A round number at or above the peak, whose half is round too. */
function scaleFor(peak: number): number {
  const decade = 10 ** Math.floor(Math.log10(Math.max(peak, MIN_SCALE)));
  return decade * ([1, 2, 4, 6, 8].find((step) => step * decade >= peak) ?? 10);
}

function Chart({ title, samples, side }: { title: string; samples: Sample[]; side: "sent" | "received" }): ReactNode {
  const latest = samples.at(-1);
  const scale = scaleFor(Math.max(0, ...samples.flatMap((sample) => Object.values(sample[side]))));
  // The drawing is 100 units each way, and stretches to its box.
  const x = (sample: Sample): number => 100 - (100 * ((latest?.seconds ?? 0) - sample.seconds)) / WINDOW_SECONDS;
  const points = (series: keyof Rates): string =>
    samples.map((sample) => `${x(sample)},${100 - (100 * sample[side][series]) / scale}`).join(" ");

  return (
    <figure className="bypass-chart" aria-label={title}>
      <figcaption>
        <h2>{title}</h2>
        {SERIES.map(([series, label]) => (
          <span key={series} className={`bypass-legend bypass-${series}`}>
            {label} <b>{latest ? formatRate(latest[side][series]) : "–"}</b>
          </span>
        ))}
      </figcaption>
      <div className="bypass-rates" aria-hidden>
        {[scale, scale / 2, 0].map((rate) => (
          <span key={rate}>{rate && formatRate(rate)}</span>
        ))}
      </div>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden>
        <path className="bypass-grid" d="M0 0H100M0 50H100M0 100H100" />
        {SERIES.map(([series]) => (
          <g key={series} className={`bypass-${series}`}>
            {samples[0] && <polygon points={`${x(samples[0])},100 ${points(series)} 100,100`} />}
            <polyline points={points(series)} />
          </g>
        )).reverse()}
      </svg>
      <div className="bypass-times" aria-hidden>
        <span>{WINDOW_SECONDS} s ago</span>
        <span>{WINDOW_SECONDS / 2} s ago</span>
        <span>Now</span>
      </div>
    </figure>
  );
}

export function Throughput({ daemon }: { daemon: Peer }): ReactNode {
  const [{ samples }, add] = useReducer(extended, { samples: [] });
  const problem = usePoll(daemon, "GetTraffic", add);
  return (
    <section aria-label="Throughput">
      {problem && <Alert variant="warning" isInline isPlain title={`These charts are not current: ${problem}`} />}
      <div className="bypass-charts">
        <Chart title="Transmitting" samples={samples} side="sent" />
        <Chart title="Receiving" samples={samples} side="received" />
      </div>
    </section>
  );
}
