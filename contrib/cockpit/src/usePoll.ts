import { useEffect, useState, useSyncExternalStore } from "react";

import { messageOf, type Peer } from "./bus";
import { MANAGER, ROOT } from "./model";

const INTERVAL_MS = 1000;
/** An answer can also be late because the daemon had stalled, and then the page must not stay stale. */
const MAX_INTERVAL_MS = 5000;

/** A signature, and its values. A new array starts the polling anew. */
export type Arguments = [type: string, ...values: unknown[]];
const NO_ARGUMENTS: Arguments = [""];

function onVisibilityChange(listener: () => void): () => void {
  cockpit.addEventListener("visibilitychange", listener);
  return () => cockpit.removeEventListener("visibilitychange", listener);
}

export const useHidden = (): boolean => useSyncExternalStore(onVisibilityChange, () => cockpit.hidden);

/**
 * Hands each reply of a method, by default the manager's, to `take`, while the page is in view. Returns the latest error.
 * This is for byte counts, rules and the log, whose changes the daemon does not signal.
 */
export function usePoll<Reply>(
  daemon: Peer,
  method: string,
  take: (reply: Reply) => void,
  call: Arguments = NO_ARGUMENTS,
  [path, iface] = [ROOT, MANAGER],
): string | undefined {
  const hidden = useHidden();
  const [problem, setProblem] = useState<string>();

  useEffect(() => {
    if (hidden) return;
    let ended = false;
    let timer: number | undefined;
    const poll = async (): Promise<void> => {
      const start = performance.now();
      try {
        const reply = await daemon.call<Reply>(path, iface, method, ...call);
        if (ended) return;
        take(reply);
        setProblem(undefined);
      } catch (error) {
        if (ended) return;
        setProblem(messageOf(error));
      }
      // A long answer, as with thousands of connections, must not keep the host busy.
      timer = setTimeout(poll, Math.min(MAX_INTERVAL_MS, Math.max(INTERVAL_MS, 4 * (performance.now() - start))));
    };
    void poll();
    return () => {
      ended = true;
      clearTimeout(timer);
    };
  }, [daemon, path, iface, method, take, call, hidden]);

  return problem;
}
