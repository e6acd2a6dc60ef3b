import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { capitalised } from "./format";
import { NETWORK, type Network } from "./model";
import { Button, HelperText, HelperTextItem } from "./patternfly";
import { useAction } from "./useAction";

/** Adds the rule that a refused connection or lookup has lacked. */
export function AllowButton(props: { daemon: Peer; network: Network; rule: string; inbound: boolean }): ReactNode {
  const { daemon, network, rule, inbound } = props;
  const [isDone, setDone] = useState(false);
  const { busy, problem, run } = useAction();
  const allow = async (): Promise<void> => {
    await daemon.call(network.path, NETWORK, "AddRules", "sast", inbound ? "allow_from" : "allow", [rule], 0);
    setDone(true);
  };
  return (
    <div>
      <Button variant="link" isInline isAriaDisabled={busy || isDone} onClick={() => run(allow)}>
        {isDone ? "Allowed" : "Allow"} {rule}
      </Button>
      {problem && (
        <HelperText isLiveRegion>
          <HelperTextItem variant="error">{capitalised(problem)}</HelperTextItem>
        </HelperText>
      )}
    </div>
  );
}
