import { type ReactNode, useState } from "react";

import { AllowButton } from "./AllowButton";
import type { Peer } from "./bus";
import { capitalised, formatCount } from "./format";
import type { LogRecord, Network } from "./model";
import { Alert, EmptyState, Spinner, Table, Tbody, Td, Tr } from "./patternfly";
import { Filter, Head, MAX_ROWS, Note, Nothing, Section } from "./Section";
import { type Arguments, usePoll } from "./usePoll";

const TEXTS = ["Time", "Container", "Event", "Local", "Peer", "Path"];
const CLASSES = [undefined, "bypass-name", undefined, "bypass-address", "bypass-address"];
const NUMBERS = ["Sent", "Received", "Duration"];
/** The filter searches this many of the newest records. */
const NEWEST = 500;
const QUESTION: Arguments = ["ssu", "", "", NEWEST];
const EVENTS: Record<string, string> = {
  open: "Opened",
  close: "Closed",
  refused: "Refused",
  audit: "Would be refused",
};

const joined = (...parts: (string | undefined)[]): string => parts.filter(Boolean).join(", ") || "–";

function texts(record: LogRecord): string[] {
  const {
    time_usec,
    container,
    program,
    event = "",
    direction,
    protocol,
    local,
    name,
    peer,
    path,
    reason,
    rule,
  } = record;
  const what = record.left_out ? `${formatCount(Number(record.left_out))} left out in a flood` : EVENTS[event];
  return [
    new Date(Number(time_usec) / 1000).toLocaleString(),
    program ? `${container} (${program})` : joined(container),
    joined(what, direction, protocol === "tcp" ? undefined : protocol?.toUpperCase()),
    joined(local),
    joined(name, peer),
    capitalised(joined(path, reason, rule)),
  ];
}

function numbers({ bytes_sent, bytes_received, duration_usec }: LogRecord): string[] {
  const bytes = [bytes_sent, bytes_received].map((count) => (count ? cockpit.format_bytes(Number(count)) : "–"));
  return [...bytes, duration_usec ? `${(Number(duration_usec) / 1e6).toFixed(3)} s` : "–"];
}

interface Context {
  daemon: Peer;
  networks: Network[];
}

function Cure({ daemon, networks, record }: Context & { record: LogRecord }): ReactNode {
  const [network, rule] = [networks.find(({ Name }) => Name === record.network), record.suggestion];
  const inbound = record.direction === "in";
  return network && rule && <AllowButton daemon={daemon} network={network} rule={rule} inbound={inbound} />;
}

function List({ records, filter, ...context }: Context & { records: LogRecord[]; filter: string }): ReactNode {
  const wanted = filter.trim().toLowerCase();
  const found = records.filter((record) => texts(record).join(" ").toLowerCase().includes(wanted)).reverse();
  if (records.length === 0) {
    return <Nothing title="No records">A network logs only refusals, unless it has the option log=all.</Nothing>;
  }
  if (found.length === 0) return <Nothing title="No matching records">Change or clear the filter.</Nothing>;
  return (
    <>
      <Table aria-label="Log" variant="compact" gridBreakPoint="grid-xl">
        <Head texts={TEXTS} numbers={NUMBERS} />
        <Tbody>
          {found.slice(0, MAX_ROWS).map((record) => (
            <Tr key={Object.values(record).join()}>
              {texts(record).map((text, column) => (
                <Td key={column} dataLabel={TEXTS[column]} className={CLASSES[column]}>
                  <div>
                    {text}
                    {TEXTS[column] === "Path" && <Cure {...context} record={record} />}
                  </div>
                </Td>
              ))}
              {numbers(record).map((text, column) => (
                <Td key={column} dataLabel={NUMBERS[column]} className="bypass-number">
                  {text}
                </Td>
              ))}
            </Tr>
          ))}
        </Tbody>
      </Table>
      {(found.length > MAX_ROWS || records.length === NEWEST) && (
        <Note>
          These are the newest. The filter searches the last {NEWEST} records, and <code>bypassctl log</code> prints
          all.
        </Note>
      )}
    </>
  );
}

export function Log(context: Context): ReactNode {
  const [reply, setReply] = useState<[LogRecord[]]>();
  const [filter, setFilter] = useState("");
  const problem = usePoll(context.daemon, "ReadLog", setReply, QUESTION);
  return (
    <Section title="Log" actions={<Filter of="log" text={filter} onChange={setFilter} />}>
      {problem && <Alert variant="warning" isInline isPlain title={`This list is not current: ${problem}`} />}
      {reply ? (
        <List {...context} records={reply[0]} filter={filter} />
      ) : (
        !problem && <EmptyState icon={Spinner} variant="xs" />
      )}
    </Section>
  );
}
