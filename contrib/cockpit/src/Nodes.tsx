import { type ReactNode, useState } from "react";

import { capitalised, formatCount } from "./format";
import type { Network, Node } from "./model";
import { Alert, Label, Table, Tbody, Td, Tr } from "./patternfly";
import { Filter, Head, Lines, MAX_ROWS, Note, Nothing, Section } from "./Section";

function Trouble({ network: { Name, Joined, ConsulReachable, ClusterProblem } }: { network: Network }): ReactNode {
  if (Joined && ConsulReachable && !ClusterProblem) return null;
  const [title, effect] = !Joined
    ? [`This host has not joined ${Name}`, "Its containers reach no other host."]
    : ConsulReachable
      ? [`Network ${Name} has a problem`]
      : [`No contact with Consul for ${Name}`, "Known nodes and names keep working. These lists are as last known."];
  return (
    <Alert variant={Joined ? "warning" : "danger"} isInline title={title} className="bypass-trouble">
      {effect}
      {ClusterProblem && <Note>{capitalised(ClusterProblem)}</Note>}
    </Alert>
  );
}

function Blocked({ node: { Name, ThisHost, Address } }: { node: Node }): ReactNode {
  const title = ThisHost ? "Other nodes get no answer from this host" : `Node ${Name} is alive but does not answer`;
  return (
    <Alert variant="danger" isInline title={title} className="bypass-trouble">
      Let TCP to {Address} through {ThisHost ? "this host's" : "its"} firewall.
    </Alert>
  );
}

function state(node: Node, networks: Network[]): [string, "blue" | "green" | "red" | "grey"] {
  const { ThisHost, Alive, Unreachable, NetworkId } = node;
  if (ThisHost) return ["This host", "blue"];
  if (!Alive) return ["Dead", "red"];
  if (Unreachable) return ["Unreachable", "red"];
  const isCurrent = networks.some(({ Id, ConsulReachable }) => Id === NetworkId && ConsulReachable);
  return isCurrent ? ["Alive", "green"] : ["Last seen alive", "grey"];
}

/** Sorts this host and dead nodes first, so that a large cluster shows them without a search. */
const rank = ({ ThisHost, Alive, Unreachable }: Node): number => (ThisHost ? 0 : Alive && !Unreachable ? 2 : 1);

function List({ networks, nodes }: { networks: Network[]; nodes: Node[] }): ReactNode {
  return (
    <Table aria-label="Nodes" variant="compact">
      <Head texts={["Name", "State", "Network", "Address", "Subnets"]} numbers={["Endpoints"]} />
      <Tbody>
        {nodes.map((node) => {
          const [text, color] = state(node, networks);
          return (
            <Tr key={node.path} aria-label={node.Name}>
              <Td dataLabel="Name" className="bypass-name">
                {node.Name}
              </Td>
              <Td dataLabel="State">
                <div>
                  <Label color={color}>{text}</Label>
                </div>
              </Td>
              <Td dataLabel="Network">{node.Network}</Td>
              <Td dataLabel="Address" className="bypass-address">
                {node.Address}
              </Td>
              <Td dataLabel="Subnets">
                <Lines lines={node.Subnets} />
              </Td>
              <Td dataLabel="Endpoints" className="bypass-number">
                {formatCount(node.Endpoints)}
              </Td>
            </Tr>
          );
        })}
      </Tbody>
    </Table>
  );
}

export function Nodes({ networks, nodes }: { networks: Network[]; nodes: Node[] }): ReactNode {
  const [filter, setFilter] = useState("");
  const wanted = filter.trim().toLowerCase();
  const texts = (node: Node): string[] => [
    node.Name,
    state(node, networks)[0],
    node.Network,
    node.Address,
    ...node.Subnets,
  ];
  const found = nodes.filter((node) => texts(node).join(" ").toLowerCase().includes(wanted));
  const blocked = nodes.find((node) => node.Unreachable);
  return (
    <Section title="Nodes" actions={<Filter of="nodes" text={filter} onChange={setFilter} />}>
      {networks.map((network) => (
        <Trouble key={network.path} network={network} />
      ))}
      {blocked && <Blocked node={blocked} />}
      {found.length > 0 ? (
        <List networks={networks} nodes={found.sort((a, b) => rank(a) - rank(b)).slice(0, MAX_ROWS)} />
      ) : wanted ? (
        <Nothing title="No matching nodes">Change or clear the filter.</Nothing>
      ) : (
        <Nothing title="No nodes">They appear once Consul has answered.</Nothing>
      )}
      {found.length > MAX_ROWS && (
        <Note>
          These are {MAX_ROWS} of {formatCount(found.length)} nodes. Use the filter to find others.
        </Note>
      )}
    </Section>
  );
}
