// Whether a container's connections are being switched now; if not, the cause and the cure.

import { type ReactNode, useEffect, useState } from "react";

import type { Peer } from "./bus";
import { capitalised } from "./format";
import { CONTAINER, type Container, type Explanation, type Manager } from "./model";
import { Label } from "./patternfly";
import { Note } from "./Section";

/** From the range for documentation. Only its route is looked up. */
const REMOTE_ADDRESS = "192.0.2.1:443";

/** The counts go on showing a cause that has been cured, so at each change this asks about a new connection. */
function useTrouble(daemon: Peer, container: Container, cures: Manager["Cures"]): string | undefined {
  const { path, Mode, Left, Relayed, SwitchedIn, SwitchedOut } = container;
  const [reason, setReason] = useState<string>();
  const counted = [Left, Relayed].flatMap(Object.entries<number>).filter(([name]) => name in cures);
  const version = counted.length > 0 && JSON.stringify([counted, Mode, SwitchedIn, SwitchedOut]);
  useEffect(() => {
    if (!version) return;
    let isCurrent = true;
    daemon.call<Explanation>(path, CONTAINER, "Explain", "s", REMOTE_ADDRESS).then(
      ([, found]) => isCurrent && setReason(found),
      // The container has ended, or the daemon has; the page shows either by itself.
      () => undefined,
    );
    return () => {
      isCurrent = false;
    };
  }, [daemon, path, version]);
  return version && reason && reason in cures ? reason : undefined;
}

export function ContainerState(props: { daemon: Peer; container: Container; manager: Manager }): ReactNode {
  const { Supervised, Mode, ModeLimit, Reason, ReasonText, Notice } = props.container;
  const { Reasons, Cures } = props.manager;
  const trouble = useTrouble(props.daemon, props.container, Cures);
  const isCapped = Supervised && ["off", "egress"].includes(ModeLimit);
  const notes = [
    Notice || ReasonText || (trouble && Reasons[trouble]),
    Cures[trouble ?? Reason] && `Cure: ${Cures[trouble ?? Reason]}`,
    isCapped && `Its mode is limited to ${ModeLimit}, by the annotation io.bypassd.mode or in its details`,
    isCapped && "Cure: raise the limit in its details, or run it without the annotation",
  ];
  return (
    <div>
      {!Supervised ? (
        <Label color="orange">Unsupervised</Label>
      ) : Mode === "off" ? (
        <Label>Off</Label>
      ) : trouble ? (
        <Label color="orange">Not switching</Label>
      ) : (
        <Label color="green">{Mode === "egress" ? "Switching outbound" : "Switching"}</Label>
      )}
      {notes.map((note) => note && <Note key={note}>{capitalised(note)}</Note>)}
    </div>
  );
}
