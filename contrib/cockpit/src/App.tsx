import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { Connections } from "./Connections";
import { Containers } from "./Containers";
import { CreateDialog } from "./CreateDialog";
import { Endpoints } from "./Endpoints";
import { capitalised } from "./format";
import { Log } from "./Log";
import { isMultinode, type Model } from "./model";
import { Networks } from "./Networks";
import { Nodes } from "./Nodes";
import { Alert, Page, PageSection } from "./patternfly";
import { DaemonDown, Loading, NoNetworks } from "./States";
import { Throughput } from "./Throughput";
import { useDaemon } from "./useDaemon";

function Overview({ daemon, model, onCreate }: { daemon: Peer; model: Model; onCreate: () => void }): ReactNode {
  const { manager, networks, containers, nodes } = model;
  const clusters = networks.filter(isMultinode);
  return (
    <>
      {manager.KernelLack && (
        <Alert variant="danger" isInline title="This kernel cannot switch connections">
          {capitalised(manager.KernelLack)}. Containers run as on a stock bridge.
        </Alert>
      )}
      {manager.SettingsProblem && (
        <Alert variant="warning" isInline title="No saved mode applies" className="bypass-trouble">
          {capitalised(manager.SettingsProblem)}.
        </Alert>
      )}
      {networks.length + containers.length === 0 ? (
        <NoNetworks onCreate={onCreate} />
      ) : (
        <>
          <Throughput daemon={daemon} />
          <Networks daemon={daemon} networks={networks} onCreate={onCreate} />
          {clusters.length > 0 && <Nodes networks={clusters} nodes={nodes} />}
          <Containers daemon={daemon} model={model} />
          <Connections daemon={daemon} />
          <Log daemon={daemon} networks={networks} />
          {clusters.length > 0 && <Endpoints daemon={daemon} networks={clusters} />}
        </>
      )}
    </>
  );
}

export function App(): ReactNode {
  const [attempt, setAttempt] = useState(0);
  const [creating, setCreating] = useState(false);
  const status = useDaemon(attempt);
  return (
    <Page sidebar={null} isContentFilled>
      <PageSection hasBodyWrapper={false} isFilled>
        {status.kind === "loading" && <Loading />}
        {status.kind === "down" && <DaemonDown problem={status.problem} onStarted={() => setAttempt(attempt + 1)} />}
        {status.kind === "up" && <Overview {...status} onCreate={() => setCreating(true)} />}
      </PageSection>
      {creating && <CreateDialog onClose={() => setCreating(false)} />}
    </Page>
  );
}
