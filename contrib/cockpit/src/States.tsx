// The pages for when there is nothing to list: loading, no networks, and no daemon.

import type { ReactNode } from "react";

import {
  Alert,
  Button,
  EmptyState,
  EmptyStateActions,
  EmptyStateBody,
  EmptyStateFooter,
  ExclamationCircleIcon,
  NetworkIcon,
  Spinner,
} from "./patternfly";
import { useAction } from "./useAction";

const UNIT = "bypassd.service";

export function Loading(): ReactNode {
  return <EmptyState titleText="Connecting to bypassd" icon={Spinner} />;
}

export function NoNetworks({ onCreate }: { onCreate: () => void }): ReactNode {
  return (
    <EmptyState titleText="No bypass networks" icon={NetworkIcon} variant="lg">
      <EmptyStateBody>
        Rootless Podman containers on a bypass network get the host’s TCP speed, and see their clients’ real addresses.
      </EmptyStateBody>
      <EmptyStateFooter>
        <Button onClick={onCreate}>Create network</Button>
      </EmptyStateFooter>
    </EmptyState>
  );
}

export function DaemonDown({ problem, onStarted }: { problem?: string; onStarted: () => void }): ReactNode {
  const action = useAction();
  const start = async (): Promise<void> => {
    await cockpit.spawn(["systemctl", "--user", "start", UNIT], { err: "message" });
    onStarted();
  };
  const cause = action.problem ?? problem;
  return (
    <EmptyState titleText="bypassd is not running" icon={ExclamationCircleIcon} status="danger" variant="lg">
      <EmptyStateBody>
        Open connections go on. New ones, in containers that bypassd was serving, wait until it is back.
        {cause && (
          <Alert variant="danger" isInline title="It could not be reached" className="bypass-cause">
            {cause}
          </Alert>
        )}
      </EmptyStateBody>
      <EmptyStateFooter>
        <EmptyStateActions>
          <Button onClick={() => action.run(start)} isLoading={action.busy} isDisabled={action.busy}>
            Start bypassd
          </Button>
        </EmptyStateActions>
        <EmptyStateActions>
          <Button variant="link" onClick={() => cockpit.jump(`/system/services#/${UNIT}?owner=user`)}>
            Troubleshoot
          </Button>
        </EmptyStateActions>
      </EmptyStateFooter>
    </EmptyState>
  );
}
