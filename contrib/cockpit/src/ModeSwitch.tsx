import type { ReactNode } from "react";

import type { Peer } from "./bus";
import { capitalised } from "./format";
import { HelperText, HelperTextItem, ToggleGroup, ToggleGroupItem } from "./patternfly";
import { useAction } from "./useAction";

export const MODES: Record<string, string> = {
  off: "Switches nothing: all traffic stays on the bridge.",
  egress: "Switches outbound TCP.",
  full: "Switches outbound TCP, and the clients of published TCP ports.",
};

interface Choice {
  label: string;
  mode: string;
}

export function ModeChoice(props: Choice & { onChoose: (mode: string) => void }): ReactNode {
  // A mode that this list lacks is still shown while it holds.
  const modes = new Set([...Object.keys(MODES), props.mode]);
  return (
    <ToggleGroup aria-label={props.label} isCompact>
      {[...modes].map((mode) => (
        <ToggleGroupItem
          key={mode}
          text={capitalised(mode)}
          title={MODES[mode]}
          isSelected={mode === props.mode}
          onChange={() => props.onChoose(mode)}
        />
      ))}
    </ToggleGroup>
  );
}

/** Shows only what the daemon reports: a click moves it by way of the daemon's signal. */
export function ModeSwitch({
  daemon,
  path,
  iface,
  ...choice
}: Choice & { daemon: Peer; path: string; iface: string }): ReactNode {
  const { problem, run } = useAction();
  return (
    <>
      <ModeChoice {...choice} onChoose={(mode) => run(() => daemon.call(path, iface, "SetMode", "s", mode))} />
      {problem && (
        <HelperText isLiveRegion>
          <HelperTextItem variant="error">{capitalised(problem)}</HelperTextItem>
        </HelperText>
      )}
    </>
  );
}
