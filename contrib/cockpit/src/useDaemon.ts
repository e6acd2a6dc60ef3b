import { useEffect, useState } from "react";

import { messageOf, Peer } from "./bus";
import { Mirror } from "./mirror";
import { type Model, NAME } from "./model";

const BUS = "org.freedesktop.DBus";
/** How long the daemon may be gone unnoticed, so that a restart neither blanks the page nor closes a dialog. */
const RESTART_GRACE_MS = 1000;
/** Counters of many containers change together; they share one rendering. */
const BATCH_MS = 50;
const RETRY_MS = 3000;

export type Status =
  { kind: "loading" } | { kind: "down"; problem?: string } | { kind: "up"; daemon: Peer; model: Model };

/** Starts the daemon once, and then follows whichever process owns its name. Returns a function to stop. */
function follow(report: (status: Status) => void): () => void {
  const bus = new Peer(BUS);
  let owner = "";
  let current: Peer | undefined;
  let timer: number | undefined;

  const detach = (): void => {
    current?.client.close();
    clearTimeout(timer);
    current = timer = undefined;
  };

  const attach = (newOwner: string): void => {
    owner = newOwner;
    detach();
    if (!owner) {
      timer = setTimeout(() => report({ kind: "down" }), RESTART_GRACE_MS);
      return;
    }
    // By its unique name: a call to the public one would start a daemon that the user has just stopped.
    const daemon = (current = new Peer(owner));
    const mirror = new Mirror(daemon);
    const publish = (): void => {
      timer = undefined;
      report({ kind: "up", daemon, model: mirror.model() });
    };
    mirror
      .start(() => {
        if (current === daemon) timer ??= setTimeout(publish, BATCH_MS);
      })
      .catch((error: unknown) => {
        if (current !== daemon) return;
        report({ kind: "down", problem: messageOf(error) });
        // A daemon that was only slow keeps its name, so no signal would bring the page back.
        timer = setTimeout(() => attach(newOwner), RETRY_MS);
      });
  };

  const activate = async (): Promise<void> => {
    const path = "/org/freedesktop/DBus";
    await bus.call(path, BUS, "StartServiceByName", "su", NAME, 0);
    const [found] = await bus.call<[string]>(path, BUS, "GetNameOwner", "s", NAME);
    if (found !== owner) attach(found);
  };

  bus.client.subscribe<[string, string, string]>({ member: "NameOwnerChanged", arg0: NAME }, (...signal) => {
    attach(signal[3][2]);
  });
  activate().catch((error: unknown) => {
    if (!owner) report({ kind: "down", problem: messageOf(error) });
  });

  return () => {
    detach();
    bus.client.close();
  };
}

/** The daemon's state. Each new value of `attempt` connects afresh. */
export function useDaemon(attempt: number): Status {
  const [status, setStatus] = useState<Status>({ kind: "loading" });
  useEffect(() => follow(setStatus), [attempt]);
  return status;
}
