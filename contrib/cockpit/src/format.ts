import type { Container } from "./model";

/** The daemon's clauses start in lower case and have no full stop. */
export const capitalised = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);

export const formatCount = (count: number): string => count.toLocaleString();

export const formatRate = (bitsPerSecond: number): string => cockpit.format_bits_per_sec(Math.round(bitsPerSecond));

export function formatMicroseconds(time: number): string {
  return time < 1000 ? `${time} µs` : `${(time / 1000).toFixed(1)} ms`;
}

type Port = Container["Ports"][number];

export function formatHostSide([, address, hostPort]: Port): string {
  const host = address.includes(":") ? `[${address}]` : address;
  return `${host && `${host}:`}${hostPort}`;
}

export const formatPort = (port: Port): string => `${formatHostSide(port)} → ${port[3]}/${port[0]}`;
