import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { Confirm } from "./Confirm";
import { capitalised, formatCount } from "./format";
import { isMultinode, NETWORK, type Network } from "./model";
import { ModeSwitch } from "./ModeSwitch";
import { Alert, Button, Table, Tbody, Td, Tr } from "./patternfly";
import { removeNetwork } from "./podman";
import { PolicyDialog } from "./PolicyDialog";
import { Head, Lines, Note, Section } from "./Section";

const USUAL = ["accept=exact", "local=bridge", "log=denied", "loopback=auto", "pin=auto", "policy=enforce"];

function Remove({ network }: { network: Network }): ReactNode {
  const [isAsking, setAsking] = useState(false);
  return (
    <>
      <Button variant="link" isInline isDanger aria-label={`Remove ${network.Name}`} onClick={() => setAsking(true)}>
        Remove
      </Button>
      {isAsking && (
        <Confirm
          title={`Remove network ${network.Name}?`}
          verb="Remove"
          work={() => removeNetwork(network.Name)}
          onClose={() => setAsking(false)}
        >
          {isMultinode(network) && "This host leaves the cluster. "}Podman refuses while a container uses the network,
          even a stopped one.
        </Confirm>
      )}
    </>
  );
}

function Row({ daemon, network }: { daemon: Peer; network: Network }): ReactNode {
  const { path, Name, Mode } = network;
  const [showsPolicy, setShowsPolicy] = useState(false);
  const options = Object.entries(network.Options).map((option) => option.join("="));
  return (
    <Tr aria-label={Name}>
      <Td dataLabel="Name" className="bypass-name">
        {Name}
      </Td>
      <Td dataLabel="Mode">
        <div>
          <ModeSwitch
            daemon={daemon}
            path={path}
            iface={NETWORK}
            label={`Mode of ${Name}`}
            mode={Mode}
            multinode={isMultinode(network)}
          />
          {network.Internal && (
            <Note>It has no way out, so {network.Local === "bridge" ? "nothing is" : "only pairs are"} switched</Note>
          )}
        </div>
      </Td>
      <Td dataLabel="Subnets">
        <Lines lines={network.Subnets} />
      </Td>
      <Td dataLabel="Options" className="bypass-options">
        <Lines lines={options.sort().filter((option) => !USUAL.includes(option))} />
      </Td>
      <Td dataLabel="Containers" className="bypass-number">
        {formatCount(network.Containers.length)}
      </Td>
      <Td dataLabel="Actions" className="bypass-number">
        <div className="bypass-actions">
          <Button variant="link" isInline aria-label={`Policy of ${Name}`} onClick={() => setShowsPolicy(true)}>
            Policy
          </Button>
          <Remove network={network} />
        </div>
        {showsPolicy && <PolicyDialog daemon={daemon} network={network} onClose={() => setShowsPolicy(false)} />}
      </Td>
    </Tr>
  );
}

function Troubles({ network: { Name, Notice, PolicyProblem } }: { network: Network }): ReactNode {
  return (
    <>
      {PolicyProblem && (
        <Alert variant="danger" isInline title={`Network ${Name} allows nothing`} className="bypass-trouble">
          {capitalised(PolicyProblem)}
        </Alert>
      )}
      {Notice && (
        <Alert variant="info" isInline title={`Network ${Name} takes a slower way`} className="bypass-trouble">
          {Notice}
        </Alert>
      )}
    </>
  );
}

export function Networks(props: { daemon: Peer; networks: Network[]; onCreate: () => void }): ReactNode {
  const create = (
    <Button variant="secondary" onClick={props.onCreate}>
      Create network
    </Button>
  );
  return (
    <Section title="Networks" actions={create}>
      {props.networks.map((network) => (
        <Troubles key={network.path} network={network} />
      ))}
      <Table aria-label="Networks" variant="compact">
        <Head texts={["Name", "Mode", "Subnets", "Options"]} numbers={["Containers", "Actions"]} />
        <Tbody>
          {props.networks.map((network) => (
            <Row key={network.path} daemon={props.daemon} network={network} />
          ))}
        </Tbody>
      </Table>
    </Section>
  );
}
