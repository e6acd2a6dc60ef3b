import { type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { capitalised, formatCount } from "./format";
import type { LogRecord } from "./model";
import { Alert, EmptyState, Spinner, Table, Tbody, Td, Tr } from "./patternfly";
import { Filter, Head, MAX_ROWS, Note, Nothing, Section } from "./Section";
import { type Arguments, usePoll } from "./usePoll";

const TEXTS = ["Time", "Container", "Event", "Local", "Peer", "Path"];
const CLASSES = [undefined, "bypass-name", undefined, "bypass-address", "bypass-address"];
const NUMBERS = ["Sent", "Received", "Duration"];
/** The filter searches this many of the newest records. */
const NEWEST = 500;
const QUESTION: Arguments = ["ssu", "", "", NEWEST];
const EVENTS: Record<string, string> = { open: "Opened", close: "Closed", refused: "Refused" };

const joined = (...parts: (string | undefined)[]): string => parts.filter(Boolean).join(", ") || "–";

function texts(record: LogRecord): string[] {
  const { time_usec, container, program, event = "", direction, protocol, local, peer, path, reason } = record;
  const what = record.left_out ? `${formatCount(Number(record.left_out))} left out in a flood` : EVENTS[event];
  return [
    new Date(Number(time_usec) / 1000).toLocaleString(),
    program ? `${container} (${program})` : joined(container),
    joined(what, direction, protocol === "udp" ? "UDP" : undefined),
    joined(local),
    joined(peer),
    capitalised(joined(path, reason)),
  ];
}

function numbers({ bytes_sent, bytes_received, duration_usec }: LogRecord): string[] {
  const bytes = [bytes_sent, bytes_received].map((count) => (count ? cockpit.format_bytes(Number(count)) : "–"));
  return [...bytes, duration_usec ? `${(Number(duration_usec) / 1e6).toFixed(3)} s` : "–"];
}

function List({ records, filter }: { records: LogRecord[]; filter: string }): ReactNode {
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
                  {text}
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
          These are the newest. The filter searches the last {NEWEST} records, and <code>bypassctl log</code> prints all.
        </Note>
      )}
    </>
  );
}

export function Log({ daemon }: { daemon: Peer }): ReactNode {
  const [reply, setReply] = useState<[LogRecord[]]>();
  const [filter, setFilter] = useState("");
  const problem = usePoll(daemon, "ReadLog", setReply, QUESTION);
  return (
    <Section title="Log" actions={<Filter of="log" text={filter} onChange={setFilter} />}>
      {problem && <Alert variant="warning" isInline isPlain title={`This list is not current: ${problem}`} />}
      {reply ? <List records={reply[0]} filter={filter} /> : !problem && <EmptyState icon={Spinner} variant="xs" />}
    </Section>
  );
}
