import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { Confirm } from "./Confirm";
import { capitalised } from "./format";
import { HelperText, HelperTextItem, ToggleGroup, ToggleGroupItem } from "./patternfly";
import { useAction } from "./useAction";

export const MODES: Record<string, string> = {
  off: "Switches nothing: all traffic stays on the bridge.",
  egress: "Switches outbound TCP.",
  full: "Switches outbound TCP, and the clients of published TCP ports.",
  multinode: "Does all that Full does, and connects containers on different hosts through Consul.",
};

interface Choice {
  label: string;
  mode: string;
  /** Whether that mode is on offer. */
  multinode: boolean;
}

/** `choices` maps each value to its description. The current value is shown even if `choices` lacks it. */
export function Toggles(props: {
  label: string;
  choices: Record<string, string>;
  chosen: string;
  onChoose: (choice: string) => void;
}): ReactNode {
  return (
    <ToggleGroup aria-label={props.label} isCompact>
      {[...new Set([...Object.keys(props.choices), props.chosen])].map((choice) => (
        <ToggleGroupItem
          key={choice}
          text={capitalised(choice)}
          title={props.choices[choice]}
          isSelected={choice === props.chosen}
          onChange={() => props.onChoose(choice)}
        />
      ))}
    </ToggleGroup>
  );
}

/** Shows the mode that the daemon reports. After a click, the switch moves only once the daemon signals the change. */
export function ModeSwitch({
  daemon,
  path,
  iface,
  label,
  mode,
  multinode,
}: Choice & { daemon: Peer; path: string; iface: string }): ReactNode {
  const { problem, run } = useAction();
  const [unconfirmed, setUnconfirmed] = useState<string>();
  const setMode = (choice: string): Promise<void> => daemon.call(path, iface, "SetMode", "s", choice);
  const choose = (choice: string): void =>
    multinode && mode === "multinode" && choice !== mode ? setUnconfirmed(choice) : run(() => setMode(choice));
  const choices = Object.fromEntries(Object.entries(MODES).filter(([name]) => multinode || name !== "multinode"));
  return (
    <>
      <Toggles label={label} choices={choices} chosen={mode} onChoose={choose} />
      {unconfirmed && (
        <Confirm
          title={`${label}: leave Multinode?`}
          verb={`Set to ${capitalised(unconfirmed)}`}
          work={() => setMode(unconfirmed)}
          onClose={() => setUnconfirmed(undefined)}
        >
          New connections to and from containers on other nodes will fail. Open ones go on.
        </Confirm>
      )}
      {problem && (
        <HelperText isLiveRegion>
          <HelperTextItem variant="error">{capitalised(problem)}</HelperTextItem>
        </HelperText>
      )}
    </>
  );
}
