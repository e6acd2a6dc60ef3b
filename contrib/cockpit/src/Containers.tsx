import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { Details } from "./Details";
import { capitalised, formatCount } from "./format";
import type { Container, Counts, Model } from "./model";
import { Label, Table, Tbody, Td, Tr } from "./patternfly";
import { Head, Lines, Note, Nothing, Section } from "./Section";

const TEXTS = ["Name", "State", "Networks"];
const NUMBERS = ["Switched out", "Switched in", "Not switched"];

const sum = (...all: Counts[]): number => all.flatMap(Object.values<number>).reduce((a, b) => a + b, 0);

function State({ container: { Supervised, Mode, ReasonText, Notice } }: { container: Container }): ReactNode {
  const note = Notice || ReasonText;
  return (
    <div>
      {!Supervised ? (
        <Label color="orange">Unsupervised</Label>
      ) : Mode === "off" ? (
        <Label>Off</Label>
      ) : (
        <Label color="green">{Mode === "egress" ? "Switching outbound" : "Switching"}</Label>
      )}
      {note && <Note>{capitalised(note)}</Note>}
    </div>
  );
}

function Row(props: { daemon: Peer; container: Container; model: Model; index: number }): ReactNode {
  const { container, index } = props;
  const [open, setOpen] = useState(false);
  const counts = [
    container.SwitchedOut,
    container.SwitchedIn,
    sum(container.Left, container.Relayed, container.Refused),
  ];
  return (
    <Tbody isExpanded={open} aria-label={container.Name}>
      <Tr isContentExpanded={open}>
        <Td expand={{ rowIndex: index, isExpanded: open, onToggle: () => setOpen(!open) }} />
        <Td dataLabel="Name" className="bypass-name">
          {container.Name}
        </Td>
        <Td dataLabel="State">
          <State container={container} />
        </Td>
        <Td dataLabel="Networks">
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
