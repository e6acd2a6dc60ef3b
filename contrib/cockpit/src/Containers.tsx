import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { ContainerState } from "./ContainerState";
import { Details } from "./Details";
import { formatCount } from "./format";
import type { Container, Model } from "./model";
import { Table, Tbody, Td, Tr } from "./patternfly";
import { Head, Lines, Nothing, Section } from "./Section";

const TEXTS = ["Name", "State", "Networks"];
const NUMBERS = ["Switched out", "Switched in", "Not switched"];

function notSwitched({ Left, Relayed, Refused }: Container, usual: string[]): number {
  const all = [Left, Relayed, Refused].flatMap(Object.entries<number>);
  return all.reduce((sum, [reason, count]) => sum + (usual.includes(reason) ? 0 : count), 0);
}

function Row(props: { daemon: Peer; container: Container; model: Model; index: number }): ReactNode {
  const { daemon, container, model, index } = props;
  const [open, setOpen] = useState(false);
  const counts = [container.SwitchedOut, container.SwitchedIn, notSwitched(container, model.manager.UsualReasons)];
  return (
    <Tbody isExpanded={open} aria-label={container.Name}>
      <Tr isContentExpanded={open}>
        <Td expand={{ rowIndex: index, isExpanded: open, onToggle: () => setOpen(!open) }} />
        {/* PatternFly names the expander after the element with this ID. */}
        <Td id={`simple-node${index}`} dataLabel="Name" className="bypass-name">
          {container.Name}
        </Td>
        <Td dataLabel="State">
          <ContainerState daemon={daemon} container={container} manager={model.manager} />
        </Td>
        <Td dataLabel="Networks" className="bypass-address">
          <Lines lines={container.Networks} />
        </Td>
        {counts.map((count, column) => (
          <Td key={column} dataLabel={NUMBERS[column]} className="bypass-number">
            {count || container.Supervised ? formatCount(count) : "–"}
          </Td>
        ))}
      </Tr>
      {open && (
        <Tr isExpanded>
          <Td />
          <Td colSpan={TEXTS.length + NUMBERS.length}>
            <Details {...props} />
          </Td>
        </Tr>
      )}
    </Tbody>
  );
}

export function Containers({ daemon, model }: { daemon: Peer; model: Model }): ReactNode {
  const { containers, networks } = model;
  return (
    <Section title="Containers">
      {containers.length === 0 ? (
        <Nothing title="No running containers">
          Start one with <code>podman run --network {networks[0]?.Name} IMAGE</code>
        </Nothing>
      ) : (
        <Table aria-label="Containers" variant="compact" isExpandable>
          <Head texts={TEXTS} numbers={NUMBERS} expandable />
          {containers.map((container, index) => (
            <Row key={container.path} daemon={daemon} container={container} model={model} index={index} />
          ))}
        </Table>
      )}
    </Section>
  );
}
