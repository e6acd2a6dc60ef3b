import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { capitalised, formatCount, formatMicroseconds } from "./format";
import type { Connection } from "./model";
import { Alert, EmptyState, Spinner, Table, Tbody, Td, Tr } from "./patternfly";
import { Filter, Head, MAX_ROWS, Note, Nothing, Section } from "./Section";
import { usePoll } from "./usePoll";

const TEXTS = ["Container", "Path", "Local", "Peer", "State"];
const CLASSES = ["bypass-name", "bypass-word", "bypass-address", "bypass-address"];
const NUMBERS = ["Sent", "Received", "Round trip"];

/** By a connection's ID: the address that the server sees, where that is not the peer's. */
type ShownAddresses = Record<number, string>;

function texts(
  [id, , container, direction, local, peer, state, , , , , way]: Connection,
  as: ShownAddresses,
): string[] {
  const path = way === "udp" ? "UDP" : capitalised(way);
  const client = as[id] ? `${peer}, seen as ${as[id]}` : peer;
  return [container, `${path}, ${direction}`, local, client, capitalised(state.toLowerCase())];
}

function numbers([, , , , , , , sent, received, roundTrip, pid]: Connection): string[] {
  return [cockpit.format_bytes(sent), cockpit.format_bytes(received), pid ? formatMicroseconds(roundTrip) : "–"];
}

const bytes = ([, , , , , , , sent, received]: Connection): number => sent + received;

/** An IPv6 address that must break does so before its port. */
function Breakable({ text }: { text: string }): ReactNode {
  const [address, port] = text.split(/(?=:\d+$)/);
  return (
    <>
      {address}
      <wbr />
      {port}
    </>
  );
}

function List(props: { connections: Connection[]; shownAs: ShownAddresses; filter: string }): ReactNode {
  const { connections, shownAs, filter } = props;
  const wanted = filter.trim().toLowerCase();
  const found = connections.filter((connection) => texts(connection, shownAs).join(" ").toLowerCase().includes(wanted));
  if (connections.length === 0) {
    return <Nothing title="No switched or relayed connections">Those that stay on the bridge are not listed.</Nothing>;
  }
  if (found.length === 0) return <Nothing title="No matching connections">Change or clear the filter.</Nothing>;

  const shown = found.sort((a, b) => bytes(b) - bytes(a) || a[0] - b[0]).slice(0, MAX_ROWS);
  return (
    <>
      <Table aria-label="Connections" variant="compact" gridBreakPoint="grid-lg">
        <Head texts={TEXTS} numbers={NUMBERS} />
        <Tbody>
          {shown.map((connection) => (
            <Tr key={connection[0]}>
              {texts(connection, shownAs).map((text, column) => (
                <Td key={column} dataLabel={TEXTS[column]} className={CLASSES[column]}>
                  <Breakable text={text} />
                </Td>
              ))}
              {numbers(connection).map((text, column) => (
                <Td key={column} dataLabel={NUMBERS[column]} className="bypass-number">
                  {text}
                </Td>
              ))}
            </Tr>
          ))}
        </Tbody>
      </Table>
      {found.length > shown.length && (
        <Note>
          These {shown.length} of {formatCount(found.length)} connections have carried the most.
        </Note>
      )}
    </>
  );
}

export function Connections({ daemon }: { daemon: Peer }): ReactNode {
  const [reply, setReply] = useState<[Connection[]]>();
  const [[shownAs], setShownAs] = useState<[ShownAddresses]>([{}]);
  const [filter, setFilter] = useState("");
  const problem = usePoll(daemon, "ListConnections", setReply);
  usePoll(daemon, "ListShownAddresses", setShownAs);
  return (
    <Section title="Connections" actions={<Filter of="connections" text={filter} onChange={setFilter} />}>
      {problem && <Alert variant="warning" isInline isPlain title={`This list is not current: ${problem}`} />}
      {reply ? (
        <List connections={reply[0]} shownAs={shownAs} filter={filter} />
      ) : (
        !problem && <EmptyState icon={Spinner} variant="xs" />
      )}
    </Section>
  );
}
